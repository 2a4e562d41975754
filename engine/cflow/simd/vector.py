"""Vectors for Numba. This folder holds the engine's only LLVM IR.

LLVM does not turn a plain loop over 4-bit weights into good vector code, so kernels spell their
vectors out: `fma(load(F32x16, address), x, total)`. A vector may be wider than the CPU's
registers. LLVM then splits it, which gives several independent chains of work for free.
Addresses are plain integers, in bytes.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from cflow.simd.compiler import helper as helper
from cflow.simd.jit import target_features

Vec = Any  # in annotations: a vector, or a tuple of them, inside compiled code
Emitted = tuple[Any, Callable[..., Any]]  # an operation's result type, and what builds its IR
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
HALF, FLOAT = ir.HalfType(), ir.FloatType()


class Vector(types.Type):
    """Numba's type for a SIMD vector of so many lanes."""

    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        self.is_float = element == types.float32
        super().__init__(f"{element}x{lanes}")

    @property
    def llvm(self) -> Any:
        return ir.VectorType(
            FLOAT if self.is_float else ir.IntType(self.element.bitwidth), self.lanes
        )


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, kind.llvm)


F32x4, F32x8, F32x16, F32x32, F32x64 = (Vector(types.float32, n) for n in (4, 8, 16, 32, 64))
I32x2, I32x4, I32x8, I32x16, I32x32 = (Vector(types.int32, lanes) for lanes in (2, 4, 8, 16, 32))
I16x1, I16x8, I16x16, I16x32 = (Vector(types.int16, lanes) for lanes in (1, 8, 16, 32))
I8x8, I8x16, I8x32 = (Vector(types.int8, lanes) for lanes in (8, 16, 32))
I8x64 = Vector(types.int8, 64)
I16x64 = Vector(types.int16, 64)


def operation(define: Callable[..., Emitted]) -> Any:
    """Make a function of Numba types, which returns (type, emit), callable from compiled code.

    `emit(builder, *values)` gets addresses as 64-bit integers, and a vector type as None.
    """

    def typer(_: Any, *kinds: Any) -> Any:
        kinds = tuple(types.int64 if isinstance(k, types.Integer) else k for k in kinds)
        result, emit = define(*(getattr(kind, "instance_type", kind) for kind in kinds))

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result == types.void else value

        return result(*kinds), generate

    # Numba reads the number of arguments from the signature, so it has to be spelled out.
    arities: list[Callable[..., Any]] = [
        lambda context: typer(context),
        lambda context, a: typer(context, a),
        lambda context, a, b: typer(context, a, b),
        lambda context, a, b, c: typer(context, a, b, c),
        lambda context, a, b, c, d: typer(context, a, b, c, d),
    ]
    function = arities[define.__code__.co_argcount]
    function.__name__, function.__doc__ = define.__name__, define.__doc__
    return intrinsic(function)


def call_llvm(b: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)


def shuffle(b: Any, first: Any, lanes: Any, second: Any = None) -> Any:
    indices = ir.VectorType(I32, len(lanes))(list(lanes))
    return b.shuffle_vector(first, first if second is None else second, indices)


def broadcast(b: Any, value: Any, lanes: int) -> Any:
    single = b.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
    return shuffle(b, single, [0] * lanes)


def constant(like: Any, value: float) -> Any:
    return like.type([value] * like.type.count)


def _filled(b: Any, kind: Vector, value: Any) -> Any:
    """`value` as a vector of `kind`: as it is, or a scalar repeated in every lane."""
    if isinstance(value.type, ir.VectorType):
        return value
    element = kind.llvm.element
    if kind.is_float and isinstance(value.type, ir.IntType):
        value = b.sitofp(value, element)
    elif value.type != element:
        value = b.fptrunc(value, element) if kind.is_float else b.trunc(value, element)
    return broadcast(b, value, kind.lanes)


def _define_operator(symbol: Any, on_floats: str, on_integers: str) -> None:
    """vector ∘ vector and vector ∘ scalar, lane by lane. >> keeps the sign."""

    @type_callable(symbol)
    def typing(_: Any) -> Any:
        return lambda left, right: left if isinstance(left, Vector) else None

    def lowering(_: Any, b: Any, signature: Any, values: Any) -> Any:
        kind = signature.return_type
        instruction = getattr(b, on_floats if kind.is_float else on_integers)
        return instruction(values[0], _filled(b, kind, values[1]))

    for right in (Vector, types.Number):
        lower_builtin(symbol, Vector, right)(lowering)


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", "sdiv")
_define_operator(operator.and_, "", "and_")
_define_operator(operator.or_, "", "or_")
_define_operator(operator.xor, "", "xor")
_define_operator(operator.lshift, "", "shl")
_define_operator(operator.rshift, "", "ashr")


@operation
def load(kind: Vector, address: Any) -> Emitted:
    return kind, lambda b, _, at: b.load(b.inttoptr(at, kind.llvm.as_pointer()), align=1)


@operation
def store(address: Any, vector: Vector) -> Emitted:
    return types.void, lambda b, at, v: b.store(v, b.inttoptr(at, v.type.as_pointer()), align=1)


@operation
def scatter(address: Any, stride_bytes: Any, vector: Vector) -> Emitted:
    """Store each lane `stride_bytes` after the one before."""

    def emit(b: Any, at: Any, stride: Any, v: Any) -> None:
        for lane in range(vector.lanes):
            target = b.inttoptr(b.add(at, b.mul(stride, I64(lane))), v.type.element.as_pointer())
            b.store(b.extract_element(v, I32(lane)), target, align=1)

    return types.void, emit


@operation
def splat(kind: Vector, scalar: Any) -> Emitted:
    return kind, lambda b, _, value: _filled(b, kind, value)


@operation
def splat_like(vector: Vector, scalar: Any) -> Emitted:
    return vector, lambda b, _, value: _filled(b, vector, value)


@operation
def lane_numbers(kind: Vector) -> Emitted:
    return kind, lambda b, _: kind.llvm(list(range(kind.lanes)))


@operation
def join(first: Vector, second: Vector) -> Emitted:
    """The lanes of `first`, then those of `second`."""
    lanes = 2 * first.lanes
    return Vector(first.element, lanes), lambda b, x, y: shuffle(b, x, range(lanes), y)


@operation
def halves(vector: Vector) -> Emitted:
    """The inverse of `join`."""
    size = vector.lanes // 2
    return types.UniTuple(Vector(vector.element, size), 2), lambda b, v: cgutils.pack_array(
        b, [shuffle(b, v, range(start, start + size)) for start in (0, size)]
    )


@operation
def unzip(vector: Vector) -> Emitted:
    """The even lanes, and then the odd ones."""
    order = [*range(0, vector.lanes, 2), *range(1, vector.lanes, 2)]
    return vector, lambda b, v: shuffle(b, v, order)


@operation
def deal(vector: Vector) -> Emitted:
    """Two vectors, made of alternate runs of four lanes."""
    hands = [[lane for lane in range(vector.lanes) if lane // 4 % 2 == hand] for hand in (0, 1)]
    kind = types.UniTuple(Vector(vector.element, vector.lanes // 2), 2)
    return kind, lambda b, v: cgutils.pack_array(b, [shuffle(b, v, hand) for hand in hands])


@operation
def stretch(kind: Vector, vector: Vector) -> Emitted:
    """Repeat each lane in place until there are as many as `kind` has."""
    lanes = [lane * vector.lanes // kind.lanes for lane in range(kind.lanes)]
    return Vector(vector.element, kind.lanes), lambda b, _, v: shuffle(b, v, lanes)


@operation
def keep_lanes(vector: Vector, start: Any, stop: Any, fill: Any) -> Emitted:
    """Lanes outside [start, stop) become `fill`."""

    def emit(b: Any, v: Any, low: Any, high: Any, other: Any) -> Any:
        index = Vector(types.int32, vector.lanes)
        lane = index.llvm(list(range(vector.lanes)))
        after = b.icmp_signed(">=", lane, _filled(b, index, low))
        before = b.icmp_signed("<", lane, _filled(b, index, high))
        return b.select(b.and_(after, before), v, _filled(b, vector, other))

    return vector, emit


@operation
def fma(x: Vector, y: Any, z: Any) -> Emitted:
    """x * y + z, with one rounding where the CPU can."""
    name = f"llvm.fmuladd.v{x.lanes}f32"
    return x, lambda b, *values: call_llvm(b, name, x.llvm, *(_filled(b, x, v) for v in values))


def _pick(b: Any, kind: Vector, relation: str, x: Any, y: Any) -> Any:
    """y if `y relation x`, else x. So a NaN in x survives."""
    y = _filled(b, kind, y)
    return b.select((b.fcmp_ordered if kind.is_float else b.icmp_signed)(relation, y, x), y, x)


@operation
def maximum(x: Vector, y: Any) -> Emitted:
    return x, lambda b, left, right: _pick(b, x, ">", left, right)


@operation
def minimum(x: Vector, y: Any) -> Emitted:
    return x, lambda b, left, right: _pick(b, x, "<", left, right)


def _fold(b: Any, v: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine halves until one lane is left: the same order, so the same bits, on every CPU."""
    while (lanes := v.type.count) > 1:
        v = combine(shuffle(b, v, range(lanes // 2)), shuffle(b, v, range(lanes // 2, lanes)))
    return b.extract_element(v, I32(0))


@operation
def first_lane(vector: Vector) -> Emitted:
    return vector.element, lambda b, v: b.extract_element(v, I32(0))


@operation
def lane_sum(vector: Vector) -> Emitted:
    return vector.element, lambda b, v: _fold(b, v, b.fadd if vector.is_float else b.add)


@operation
def lane_max(vector: Vector) -> Emitted:
    return vector.element, lambda b, v: _fold(b, v, lambda x, y: _pick(b, vector, ">", x, y))


@operation
def to_floats(integers: Vector) -> Emitted:
    kind = Vector(types.float32, integers.lanes)
    return kind, lambda b, v: b.sitofp(v, kind.llvm)


@operation
def to_words(integers: Vector) -> Emitted:
    """Narrower integers as 32-bit ones, with their signs."""
    kind = Vector(types.int32, integers.lanes)
    return kind, lambda b, v: b.sext(v, kind.llvm)


@operation
def to_shorts(integers: Vector) -> Emitted:
    """Bytes as 16-bit integers, with their signs."""
    kind = Vector(types.int16, integers.lanes)
    return kind, lambda b, v: b.sext(v, kind.llvm)


@operation
def view(kind: Vector, vector: Vector) -> Emitted:
    """The same bytes, cut into the lanes of `kind`."""
    return kind, lambda b, _, v: b.bitcast(v, kind.llvm)


@operation
def to_bytes(integers: Vector) -> Emitted:
    """The lowest byte of each lane."""
    kind = Vector(types.int8, integers.lanes)
    return kind, lambda b, v: b.trunc(v, kind.llvm)


@operation
def reinterpret(vector: Vector) -> Emitted:
    """The same bits: floats as 32-bit integers, or the other way round."""
    kind = Vector(types.int32 if vector.is_float else types.float32, vector.lanes)
    return kind, lambda b, v: b.bitcast(v, kind.llvm)


def _converts_halves() -> bool:
    """Without the instruction LLVM calls a library function that Numba lacks, and aborts."""
    return bool(target_features() & {"f16c", "neon"})


@operation
def from_halves(bits: Vector) -> Emitted:
    """fp16, held in 16-bit integers, as floats."""
    kind = Vector(types.float32, bits.lanes)
    words = ir.VectorType(I32, bits.lanes)

    def emit(b: Any, v: Any) -> Any:
        if _converts_halves():
            return b.fpext(b.bitcast(v, ir.VectorType(HALF, bits.lanes)), kind.llvm)
        wide = b.sext(v, words)
        # Sign, exponent and fraction move into a float's places. Scaling corrects the bias.
        moved = b.and_(b.shl(wide, constant(wide, 13)), constant(wide, -0x70002000))
        value = b.bitcast(
            b.fmul(b.bitcast(moved, kind.llvm), kind.llvm([2.0**112] * kind.lanes)), words
        )
        exponent = b.and_(wide, constant(wide, 0x7C00))
        not_finite = b.icmp_signed("==", exponent, constant(wide, 0x7C00))
        return b.bitcast(
            b.select(not_finite, b.or_(moved, constant(wide, 0x7F800000)), value), kind.llvm
        )

    return kind, emit


@operation
def to_halves(floats: Vector) -> Emitted:
    """Floats rounded to fp16, held in 16-bit integers."""
    kind = Vector(types.int16, floats.lanes)
    words = ir.VectorType(I32, floats.lanes)

    def emit(b: Any, v: Any) -> Any:
        if _converts_halves():
            return b.bitcast(b.fptrunc(v, ir.VectorType(HALF, floats.lanes)), kind.llvm)
        bits = b.bitcast(v, words)

        def word(value: int) -> Any:
            return constant(bits, value)

        size = b.and_(bits, word(0x7FFFFFFF))
        # A normal number gets a new bias and loses 13 bits, with ties going to even.
        rounding = b.add(b.and_(b.lshr(size, word(13)), word(1)), word(0xFFF - (112 << 23)))
        half = b.lshr(b.add(size, rounding), word(13))
        # Adding 0.5 to a subnormal one leaves its rounded digits in the lowest bits.
        lifted = b.bitcast(b.fadd(b.bitcast(size, v.type), constant(v, 0.5)), words)
        half = b.select(
            b.icmp_signed("<", size, word(113 << 23)), b.sub(lifted, word(126 << 23)), half
        )
        half = b.select(b.icmp_signed(">=", size, word(143 << 23)), word(0x7C00), half)
        half = b.select(b.icmp_signed(">", size, word(255 << 23)), word(0x7E00), half)
        return b.trunc(b.or_(half, b.and_(b.lshr(bits, word(16)), word(0x8000))), kind.llvm)

    return kind, emit
