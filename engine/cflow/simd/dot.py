"""The integer dot product, and a table lookup: what each instruction set does its own way.

Both operands are tuples of vectors of 16 words. Lane r of the result is the sum, over the tuple,
of the four products of the bytes in word r. It is exact, so every path gives the same integers.
"""

from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from cflow.simd.jit import instruction_set, target_features
from cflow.simd.vector import (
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

_SIGNED = 8  # codes of this many bits are signed, and narrower ones are not
_UNSIGNED = 7  # stands for whole unsigned bytes, whose products are widened at once
Pairs = list[tuple[Any, Any]]  # (weights, activations), each as wide as one register


@operation
def splat_words(address: Any) -> Emitted:
    """The 32 bytes at `address` as eight vectors, each with one word in every lane."""
    return types.UniTuple(I32x16, 8), _splat_words


@cache
def dot_products(bits: int, *, unsigned: bool = False) -> tuple[Any, Any]:
    """`dot` and `dot_by_tokens` for weights of so many bits, in at most eight vectors. The narrower
    the weights, the more of their products can be added up in 16 bits.

    Weights of over 6 bits are signed. On x86 they may be `unsigned` instead, which is faster, if
    the caller makes sure that two neighbouring products fit 16 bits.
    """
    bits = 4 if bits <= 4 else bits if bits <= 6 else _UNSIGNED if unsigned else _SIGNED

    @operation
    def dot(weights: Any, activations: Any) -> Emitted:
        return I32x16, partial(_dot, bits=bits)

    @operation
    def dot_by_tokens(weights: Any, addresses: Any) -> Emitted:
        """`dot` with the activations at each of several addresses."""
        return types.UniTuple(I32x16, len(addresses)), partial(_dot_by_tokens, bits=bits)

    return dot, dot_by_tokens


def bias_of(bits: int) -> int:
    """What a dot product adds to each weight. VNNI multiplies unsigned bytes by signed ones, so
    there signed weights are raised by 128."""
    return 128 if bits > 6 and instruction_set().endswith("vnni") else 0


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


@cache
def table_lookup(table: tuple[int, ...]) -> Any:
    """The operation that replaces each byte of some vectors, from 0 to 15, by that entry."""

    def emit(b: Any, vectors: Any) -> Any:
        tables = ir.VectorType(I8, 64)(list(table) * 4)
        found = (_look_up(b, tables, _viewed(b, v, I8)) for v in cgutils.unpack_tuple(b, vectors))
        return cgutils.pack_array(b, [_viewed(b, vector, I32) for vector in found])

    @operation
    def look_up(vectors: Any) -> Emitted:
        return vectors, emit

    return look_up


@operation
def dot_of_pairs(first: Any, second: Any) -> Emitted:
    """For vectors of 32 int16 numbers, the sum of the products of each two neighbours."""

    def emit(b: Any, x: Any, y: Any) -> Any:
        if "avx512bw" in target_features():
            return call_llvm(b, "llvm.x86.avx512.pmaddw.d.512", I32x16.llvm, x, y)
        if "avx2" in target_features():
            spans = range(16), range(16, 32)
            return _joined(b, [_avx2_pairs(b, shuffle(b, x, s), shuffle(b, y, s)) for s in spans])
        products = b.mul(*(b.sext(side, ir.VectorType(I32, 32)) for side in (x, y)))
        return b.add(*(shuffle(b, products, range(start, 32, 2)) for start in (0, 1)))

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


def _dot(b: Any, weights: Any, activations: Any, *, bits: int) -> Any:
    lanes, path = _PATHS[instruction_set()]
    pairs = list(
        zip(*(cgutils.unpack_tuple(b, side) for side in (weights, activations)), strict=True)
    )
    pieces = []
    for start in range(0, 16, lanes):
        span = range(start, start + lanes)
        pieces.append(path(b, [(shuffle(b, w, span), shuffle(b, x, span)) for w, x in pairs], bits))
    return _joined(b, pieces)


def _dot_by_tokens(b: Any, weights: Any, addresses: Any, *, bits: int) -> Any:
    tokens, vectors = cgutils.unpack_tuple(b, addresses), cgutils.unpack_tuple(b, weights)
    if instruction_set() == "avx2":
        fours = (tokens[start : start + 4] for start in range(0, len(tokens), 4))
        dots = [dot for four in fours for dot in _avx2_by_tokens(b, vectors, four, bits)]
    else:
        dots = [_dot(b, weights, _splat_words(b, at, len(vectors)), bits=bits) for at in tokens]
    return cgutils.pack_array(b, dots)


def _runs(items: list[Any], bits: int) -> list[list[Any]]:
    """Runs of as many vectors' products as can be added up in 16 bits. Each lane holds two
    products, so that is eight vectors of nibbles: 8 * 2 * 15 * 127 is below 32,768."""
    length = 1 << max(7 - bits, 0)
    return [items[start : start + length] for start in range(0, len(items), length)]


def _splat_word(b: Any, address: Any, index: int, lanes: int) -> Any:
    pointer = b.inttoptr(b.add(address, I64(4 * index)), I32.as_pointer())
    return broadcast(b, b.load(pointer, align=1), lanes)


def _splat_words(b: Any, address: Any, count: int = 8) -> Any:
    return cgutils.pack_array(b, [_splat_word(b, address, index, 16) for index in range(count)])


def _joined(b: Any, pieces: list[Any]) -> Any:
    while len(pieces) > 1:
        both = range(2 * pieces[0].type.count)
        pieces = [shuffle(b, pieces[i], both, pieces[i + 1]) for i in range(0, len(pieces), 2)]
    return pieces[0]


def _viewed(b: Any, vector: Any, element: Any) -> Any:
    lanes = vector.type.count * vector.type.element.width // element.width
    return b.bitcast(vector, ir.VectorType(element, lanes))


def _vnni(b: Any, pairs: Pairs, bits: int) -> Any:
    zero = constant(pairs[0][0], 0)
    name = f"llvm.x86.avx512.vpdpbusd.{32 * zero.type.count}"
    chains = [zero, zero]
    for index, (w, x) in enumerate(pairs):
        unsigned = b.xor(w, constant(w, -0x7F7F7F80)) if bits == _SIGNED else w  # flips sign bits
        chain = index // 4  # two short chains finish sooner than one long one
        chains[chain] = call_llvm(b, name, zero.type, chains[chain], unsigned, x)
    return b.add(*chains)


def _avx2(b: Any, pairs: Pairs, bits: int) -> Any:
    products = [_avx2_product(b, w, x, bits) for w, x in pairs]
    return reduce(b.add, [_avx2_widen(b, reduce(b.add, run)) for run in _runs(products, bits)])


def _avx2_by_tokens(b: Any, weights: list[Any], addresses: list[Any], bits: int) -> list[Any]:
    """AVX2's 16 registers cannot hold an unpacked quant block. So each vector of weights meets
    up to four tokens at once, and only their running sums have to be kept."""
    # Vectors k and k + 4 are the two nibbles of a byte, taken while it is in a register.
    order = sorted(range(len(weights)), key=lambda index: index % 4)
    totals: dict[tuple[int, int], Any] = {}  # by token and panel
    for run in _runs(order, bits):
        shorts: dict[tuple[int, int], Any] = {}
        for index in run:
            panels = [shuffle(b, weights[index], range(start, start + 8)) for start in (0, 8)]
            for token, address in enumerate(addresses):
                x = _splat_word(b, address, index, 8)
                for panel, w in enumerate(panels):
                    _add_to(b, shorts, (token, panel), _avx2_product(b, w, x, bits))
                    if index == run[-1]:
                        _add_to(b, totals, (token, panel), _avx2_widen(b, shorts[token, panel]))
    return [_joined(b, [totals[token, 0], totals[token, 1]]) for token in range(len(addresses))]


def _add_to(b: Any, sums: dict[Any, Any], place: Any, vector: Any) -> None:
    sums[place] = _in_register(b, b.add(sums[place], vector) if place in sums else vector)


def _in_register(b: Any, vector: Any) -> Any:
    """The same vector, behind a barrier that is no instruction, but that LLVM cannot see through.
    Otherwise it would regroup a chain of additions into a tree, whose partial sums spill to the
    stack."""
    return b.asm(ir.FunctionType(vector.type, [vector.type]), "", "=x,0", [vector], False)


def _avx2_product(b: Any, weights: Any, activations: Any, bits: int) -> Any:
    """The sum of two products, in each 16-bit lane."""
    w, x = _viewed(b, weights, I8), _viewed(b, activations, I8)
    if bits == _SIGNED:  # one side has to be unsigned, so the weight's sign moves to the activation
        w, x = (call_llvm(b, "llvm.x86.avx2.psign.b", w.type, side, w) for side in (w, x))
    return call_llvm(b, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), w, x)


def _avx2_widen(b: Any, shorts: Any) -> Any:
    return _avx2_pairs(b, shorts, constant(shorts, 1))


def _avx2_pairs(b: Any, first: Any, second: Any) -> Any:
    return call_llvm(b, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), first, second)


def _neon(b: Any, pairs: Pairs, bits: int) -> Any:
    total = constant(pairs[0][0], 0)
    for pair in pairs:
        w, x = (_viewed(b, side, I8) for side in pair)
        total = call_llvm(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, w, x)
    return total


def _portable(b: Any, pairs: Pairs, bits: int) -> Any:
    """Shifts and 16-bit multiplies, which every vector unit has."""

    def split(vector: Any, half_bits: int) -> tuple[Any, Any]:
        amount = constant(vector, half_bits)
        return b.ashr(b.shl(vector, amount), amount), b.ashr(vector, amount)

    sums = []
    for pair in pairs:
        (w_low, w_high), (x_low, x_high) = (split(_viewed(b, side, I16), 8) for side in pair)
        sums.append(b.add(b.mul(w_low, x_low), b.mul(w_high, x_high)))
    sums = [reduce(b.add, run) for run in _runs(sums, bits)]
    return reduce(b.add, [b.add(*split(_viewed(b, total, I32), 16)) for total in sums])


# instruction set -> (words in a register, its dot product)
_PATHS: dict[str, tuple[int, Callable[[Any, Pairs, int], Any]]] = {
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
# Most CPUs that take the portable dot product have a byte shuffle all the same.
if "ssse3" in target_features():
    _SHUFFLES["portable"] = 16, "llvm.x86.ssse3.pshuf.b.128"
elif "neon" in target_features():
    _SHUFFLES["portable"] = _SHUFFLES["neon_dot"]
