"""What the loops of `panels.py` do with one quant block of 16 rows. For every format it is

    scales, codes = unpack(...)                  the format's own, in quants/
    scales = rescale(scales, ...)                by the super-block's factors, if it has any
    total = add(total, multiply(codes, x, ...), x, scales, ...)

`reference.matvec` has the equations. `Arithmetic.of`, at the end, picks the three functions.
"""

from collections.abc import Callable
from typing import NamedTuple

from cflow.kernels.step import activation_parts
from cflow.quants.base import SUPER_BLOCK, Quant, panel_scales, panel_words
from cflow.quants.formats import QUANTS
from cflow.simd.dot import (
    BYTE_BIAS,
    NIBBLE_BITS,
    dot_5_bits,
    dot_5_bits_by_tokens,
    dot_6_bits,
    dot_6_bits_by_tokens,
    dot_bytes,
    dot_bytes_by_tokens,
    dot_nibbles,
    dot_nibbles_by_tokens,
    splat_words,
)
from cflow.simd.system import floats, words
from cflow.simd.tuples import each
from cflow.simd.vector import (
    F32x16,
    F32x32,
    I32x16,
    Vec,
    fma,
    helper,
    lane_sum,
    load,
    reinterpret,
    splat,
    to_floats,
)

Group = tuple[int, ...]  # where the codes of several tokens' activations are


@helper
def block_places(block: int, block_bytes: int, factor_bytes: int) -> tuple[int, int]:
    """Where a quant block starts in its panel, and where the factors of its super-block do. Both
    sizes are those of all the panel's rows together."""
    earlier = block // SUPER_BLOCK
    factors = earlier * (SUPER_BLOCK * block_bytes + factor_bytes)
    return block * block_bytes + (earlier + 1) * factor_bytes, factors


# From a quant block's two small integers to floats.


@helper
def _as_stored(scales: Vec, a: int, b: int) -> Vec:
    return scales


@helper
def _scale_and_minimum(pair: Vec, a: int, b: int) -> Vec:
    return pair[0] * panel_scales(a, b), pair[1] * panel_scales(a + 16, b + 16)


@helper
def _half_scales(pair: Vec, a: int, b: int) -> Vec:
    factor = panel_scales(a, b)
    return pair[0] * factor, pair[1] * factor


# Codes times int8 activations.


@helper
def int8_codes(x: int, blocks: int, block: int) -> int:
    return x + activation_parts(blocks)[0] + 32 * block


@helper
def _nibbles(codes: Vec, x: int, zero_point: int, blocks: int, block: int) -> Vec:
    return dot_nibbles(codes, splat_words(int8_codes(x, blocks, block)))


@helper
def _nibbles_by_tokens(codes: Vec, xs: Group) -> Vec:
    return dot_nibbles_by_tokens(codes, xs)


@helper
def _five_bits(codes: Vec, x: int, zero_point: int, blocks: int, block: int) -> Vec:
    return dot_5_bits(codes, splat_words(int8_codes(x, blocks, block)))


@helper
def _five_bits_by_tokens(codes: Vec, xs: Group) -> Vec:
    return dot_5_bits_by_tokens(codes, xs)


@helper
def _bytes(codes: Vec, x: int, zero_point: int, blocks: int, block: int) -> Vec:
    return dot_bytes(codes, splat_words(int8_codes(x, blocks, block)))


@helper
def _bytes_by_tokens(codes: Vec, xs: Group) -> Vec:
    return dot_bytes_by_tokens(codes, xs)


@helper
def _halves(codes: Vec, x: int, zero_point: int, blocks: int, block: int) -> Vec:
    splats = splat_words(int8_codes(x, blocks, block))
    return dot_6_bits(codes[:4], splats[:4]), dot_6_bits(codes[4:], splats[4:])


@helper
def _halves_by_tokens(codes: Vec, xs: Group) -> Vec:
    left = dot_6_bits_by_tokens(codes[:4], xs)
    right = dot_6_bits_by_tokens(codes[4:], each(_further, (xs,), (16,)))
    return each(_pair, (left, right), ())


@helper
def _further(address: int, offset: int) -> int:
    return address + offset


@helper
def _pair(left: Vec, right: Vec) -> Vec:
    return left, right


@helper
def _add_dots(
    total: Vec, dots: Vec, x: int, scales: Vec, zero_point: int, blocks: int, block: int
) -> Vec:
    """Σ (code - zero_point) * x = Σ code * x - zero_point * Σ x, where `dots` is the first sum.

    The activations come with -8 * Σ x, so the commonest zero point costs only an addition.
    """
    _, x_scales, sums, _ = activation_parts(blocks)
    minus_8_sums = words(x + sums)[block]
    if zero_point % 8 == 0:
        dots = dots + minus_8_sums * (zero_point // 8)
    else:
        dots = dots + (minus_8_sums >> 3) * zero_point
    return fma(to_floats(dots), scales * floats(x + x_scales)[block], total)


@helper
def _add_dots_less_minimum(
    total: Vec, dots: Vec, x: int, scales: Vec, zero_point: int, blocks: int, block: int
) -> Vec:
    """Σ (scale * code - minimum) * x = scale * Σ code * x - minimum * Σ x"""
    _, x_scales, sums, _ = activation_parts(blocks)
    minus_sum = to_floats(splat(I32x16, words(x + sums)[block] >> 3))
    block_sum = fma(to_floats(dots), scales[0], scales[1] * minus_sum)
    return fma(block_sum, floats(x + x_scales)[block], total)


@helper
def _add_half_dots(
    total: Vec, dots: Vec, x: int, scales: Vec, zero_point: int, blocks: int, block: int
) -> Vec:
    """`_add_dots` for each half of the quant block, whose zero point is a multiple of 8."""
    _, x_scales, sums, half_sums = activation_parts(blocks)
    minus_8_left = words(x + half_sums)[block]
    minus_8_right = words(x + sums)[block] - minus_8_left
    left = to_floats(dots[0] + minus_8_left * (zero_point // 8))
    right = to_floats(dots[1] + minus_8_right * (zero_point // 8))
    return fma(fma(left, scales[0], right * scales[1]), floats(x + x_scales)[block], total)


# Codes times f32 activations.


@helper
def _word_times_floats(codes: Vec, x: int, zero_point: int) -> Vec:
    """Σ (byte j - zero_point) * x[j], over the four signed bytes of each lane."""
    total = to_floats((codes << 24 >> 24) - zero_point) * floats(x)[0]
    total = fma(to_floats((codes << 16 >> 24) - zero_point), floats(x)[1], total)
    total = fma(to_floats((codes << 8 >> 24) - zero_point), floats(x)[2], total)
    return fma(to_floats((codes >> 24) - zero_point), floats(x)[3], total)


@helper
def _words_times_floats(first: Vec, second: Vec, x: int, zero_point: int) -> Vec:
    return _word_times_floats(first, x, zero_point) + _word_times_floats(second, x + 16, zero_point)


@helper
def _half_times_floats(codes: Vec, x: int, zero_point: int) -> Vec:
    first = _words_times_floats(codes[0], codes[1], x, zero_point)
    return first + _words_times_floats(codes[2], codes[3], x + 32, zero_point)


@helper
def _products(codes: Vec, x: int, zero_point: int, blocks: int, block: int) -> Vec:
    """Σ (code - zero_point) * x, for each half of a quant block."""
    left = _half_times_floats(codes[:4], x + 128 * block, zero_point)
    return left, _half_times_floats(codes[4:], x + 128 * block + 64, zero_point)


@helper
def _add_products(
    total: Vec, products: Vec, x: int, scales: Vec, zero_point: int, blocks: int, block: int
) -> Vec:
    return fma(products[0] + products[1], scales, total)


@helper
def _add_products_less_minimum(
    total: Vec, products: Vec, x: int, scales: Vec, zero_point: int, blocks: int, block: int
) -> Vec:
    total = fma(products[0] + products[1], scales[0], total)
    return fma(scales[1], -lane_sum(load(F32x32, x + 128 * block)), total)


@helper
def _add_half_products(
    total: Vec, products: Vec, x: int, scales: Vec, zero_point: int, blocks: int, block: int
) -> Vec:
    return fma(products[1], scales[1], fma(products[0], scales[0], total))


# Float weights times f32 activations.


@helper
def _float_products(addresses: Vec, x: int, zero_point: int, blocks: int, block: int) -> Vec:
    a, b = addresses
    values = floats(x + 128 * block)
    even = odd = splat(F32x16, 0.0)  # two chains, so that one multiply need not wait for another
    for j in range(0, 32, 2):
        even = fma(reinterpret(panel_words(a, b, 32 * j)), values[j], even)
        odd = fma(reinterpret(panel_words(a, b, 32 * j + 32)), values[j + 1], odd)
    return even + odd


@helper
def _add_floats(
    total: Vec, products: Vec, x: int, scales: Vec, zero_point: int, blocks: int, block: int
) -> Vec:
    return total + products


class Arithmetic(NamedTuple):
    name: str
    quant: Quant
    unpack: Callable[..., Vec]
    multiply: Callable[..., Vec]
    add: Callable[..., Vec]
    zero_point: int
    rescale: Callable[..., Vec] = _as_stored
    multiply_group: Callable[..., Vec] | None = None  # for several tokens at once

    @classmethod
    def of(cls, name: str, activations: str) -> "Arithmetic":
        quant = QUANTS[name]
        zero_point, multiply_group = quant.zero_point, None
        rescale, add, add_products = _BY_FACTORS[quant.factors]
        if quant.is_float:
            multiply, add = _float_products, _add_floats
        elif activations == "f32":
            multiply, add = _products, add_products
        elif quant.has_half_scales:
            multiply, multiply_group = _halves, _halves_by_tokens
        elif quant.bits <= NIBBLE_BITS:
            multiply, multiply_group = _nibbles, _nibbles_by_tokens
        elif quant.bits == 5:
            multiply, multiply_group = _five_bits, _five_bits_by_tokens
        else:
            multiply, multiply_group, zero_point = _bytes, _bytes_by_tokens, zero_point + BYTE_BIAS
        return cls(
            activations, quant, quant.unpack, multiply, add, zero_point, rescale, multiply_group
        )


# A super-block's number of factors -> rescale, and add for int8 and for f32 activations.
_BY_FACTORS = {
    0: (_as_stored, _add_dots, _add_products),
    1: (_half_scales, _add_half_dots, _add_half_products),
    2: (_scale_and_minimum, _add_dots_less_minimum, _add_products_less_minimum),
}
