"""The integer dot product, and a table lookup: what each instruction set does its own way.

Both operands are tuples of vectors of 16 words. Lane r of the result is the sum, over the tuple,
of the four products of the bytes in word r. It is exact, so every path gives the same integers.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from cflow.host.jit import instruction_set
from cflow.kernels.vector import (
    I8,
    I16,
    I32,
    I64,
    Emitted,
    I32x16,
    broadcast,
    call_llvm,
    constant,
    operation,
    shuffle,
)

# VNNI multiplies unsigned bytes by signed ones, so `dot_bytes` raises each weight by this much.
BYTE_BIAS = 128 if instruction_set().endswith("vnni") else 0
Pairs = list[tuple[Any, Any]]  # (weights, activations), each as wide as one register


@operation
def splat_words(address: Any) -> Emitted:
    """The 32 bytes at `address` as eight vectors, each with one word in every lane."""

    def emit(b: Any, at: Any) -> Any:
        pointers = (b.inttoptr(b.add(at, I64(4 * j)), I32.as_pointer()) for j in range(8))
        return cgutils.pack_array(b, [broadcast(b, b.load(p, align=1), 16) for p in pointers])

    return types.UniTuple(I32x16, 8), emit


@operation
def dot_nibbles(weights: Any, activations: Any) -> Emitted:
    """For weights from 0 to 15, and at most eight vectors."""
    return I32x16, lambda b, w, x: _dot(b, w, x, signed=False)


@operation
def dot_bytes(weights: Any, activations: Any) -> Emitted:
    """For signed weights. The result is that of weights + BYTE_BIAS."""
    return I32x16, lambda b, w, x: _dot(b, w, x, signed=True)


@operation
def dot_by_lookup(codes: Any, tables: Any) -> Emitted:
    """Ternary weights without a multiply: each half of a byte is two weights, and picks its sum
    of two activations from a table of 16. `codes` is two vectors, and `tables` is the address of
    [half, byte, 16] int8 sums."""

    def emit(b: Any, packed: Any, at: Any) -> Any:
        shorts = ir.VectorType(I16, 64)
        total = ir.VectorType(I16, 64)([0] * 64)
        for word, vector in enumerate(cgutils.unpack_tuple(b, packed)):
            # One table serves 16 bytes, so gather the same byte of all 16 rows.
            by_column = shuffle(
                b,
                _viewed(b, vector, I8),
                [4 * row + byte for byte in range(4) for row in range(16)],
            )
            for half in range(2):
                indices = b.and_(
                    b.lshr(by_column, constant(by_column, 4 * half)), constant(by_column, 15)
                )
                table = b.load(
                    b.inttoptr(b.add(at, I64(128 * half + 64 * word)), by_column.type.as_pointer()),
                    align=1,
                )
                total = b.add(total, b.sext(_look_up(b, table, indices), shorts))
        quarters = [shuffle(b, total, range(start, start + 16)) for start in range(0, 64, 16)]
        return b.sext(reduce(b.add, quarters), I32x16.llvm)

    return I32x16, emit


def _look_up(b: Any, tables: Any, indices: Any) -> Any:
    """A byte shuffle: each index picks from the 16 bytes of `tables` that lie beside it."""
    width, name = _SHUFFLES.get(instruction_set(), (16, ""))
    pieces = []
    for start in range(0, 64, width):
        table, index = (shuffle(b, side, range(start, start + width)) for side in (tables, indices))
        picked = call_llvm(b, name, table.type, table, index) if name else table
        for lane in map(I32, range(0 if name else width)):
            picked = b.insert_element(
                picked, b.extract_element(table, b.extract_element(index, lane)), lane
            )
        pieces.append(picked)
    return _joined(b, pieces)


def _dot(b: Any, weights: Any, activations: Any, *, signed: bool) -> Any:
    lanes, path = _PATHS[instruction_set()]
    pairs = list(
        zip(*(cgutils.unpack_tuple(b, side) for side in (weights, activations)), strict=True)
    )
    pieces = []
    for start in range(0, 16, lanes):
        span = range(start, start + lanes)
        pieces.append(
            path(b, [(shuffle(b, w, span), shuffle(b, x, span)) for w, x in pairs], signed)
        )
    return _joined(b, pieces)


def _joined(b: Any, pieces: list[Any]) -> Any:
    while len(pieces) > 1:
        both = range(2 * pieces[0].type.count)
        pieces = [shuffle(b, pieces[i], both, pieces[i + 1]) for i in range(0, len(pieces), 2)]
    return pieces[0]


def _viewed(b: Any, vector: Any, element: Any) -> Any:
    lanes = vector.type.count * vector.type.element.width // element.width
    return b.bitcast(vector, ir.VectorType(element, lanes))


def _vnni(b: Any, pairs: Pairs, signed: bool) -> Any:
    zero = constant(pairs[0][0], 0)
    name = f"llvm.x86.avx512.vpdpbusd.{32 * zero.type.count}"
    chains = [zero, zero]
    for index, (w, x) in enumerate(pairs):
        unsigned = b.xor(w, constant(w, -0x7F7F7F80)) if signed else w  # flips each sign bit
        chain = index // 4  # two short chains finish sooner than one long one
        chains[chain] = call_llvm(b, name, zero.type, chains[chain], unsigned, x)
    return b.add(*chains)


def _avx2(b: Any, pairs: Pairs, signed: bool) -> Any:
    words, shorts = ir.VectorType(I32, 8), ir.VectorType(I16, 16)
    products = []
    for pair in pairs:
        w, x = (_viewed(b, side, I8) for side in pair)
        if signed:  # one side has to be unsigned, so the weight's sign moves to the activation
            w, x = (call_llvm(b, "llvm.x86.avx2.psign.b", w.type, side, w) for side in (w, x))
        products.append(call_llvm(b, "llvm.x86.avx2.pmadd.ub.sw", shorts, w, x))
    if not signed:  # at most 16 * 15 * 127, so these can be added before they are widened
        products = [reduce(b.add, products)]
    ones = shorts([1] * 16)
    return reduce(b.add, [call_llvm(b, "llvm.x86.avx2.pmadd.wd", words, p, ones) for p in products])


def _neon(b: Any, pairs: Pairs, signed: bool) -> Any:
    total = constant(pairs[0][0], 0)
    for pair in pairs:
        w, x = (_viewed(b, side, I8) for side in pair)
        total = call_llvm(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, w, x)
    return total


def _portable(b: Any, pairs: Pairs, signed: bool) -> Any:
    """Shifts and 16-bit multiplies, which every vector unit has."""

    def split(vector: Any, bits: int) -> tuple[Any, Any]:
        amount = constant(vector, bits)
        return b.ashr(b.shl(vector, amount), amount), b.ashr(vector, amount)

    sums = []
    for pair in pairs:
        (w_low, w_high), (x_low, x_high) = (split(_viewed(b, side, I16), 8) for side in pair)
        sums.append(b.add(b.mul(w_low, x_low), b.mul(w_high, x_high)))
    if not signed:
        sums = [reduce(b.add, sums)]
    return reduce(b.add, [b.add(*split(_viewed(b, total, I32), 16)) for total in sums])


# instruction set -> (words in a register, its dot product)
_PATHS: dict[str, tuple[int, Callable[[Any, Pairs, bool], Any]]] = {
    "avx512_vnni": (16, _vnni),
    "avx_vnni": (8, _vnni),
    "avx2": (8, _avx2),
    "neon_dot": (4, _neon),
    "portable": (4, _portable),
}
_SHUFFLES = {
    "avx512_vnni": (64, "llvm.x86.avx512.pshuf.b.512"),
    "avx_vnni": (32, "llvm.x86.avx2.pshuf.b"),
    "avx2": (32, "llvm.x86.avx2.pshuf.b"),
    "neon_dot": (16, "llvm.aarch64.neon.tbl1.v16i8"),
}
