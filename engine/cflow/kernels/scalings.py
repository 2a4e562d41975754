"""How a format's scales and minimums turn its integers into weights, and its dot products into
sums. The formats share a few ways of doing that, which `scaling_of` lists."""

from collections.abc import Callable
from typing import NamedTuple

from cflow.kernels.step import activation_parts
from cflow.quants.base import Quant, panel_scales
from cflow.simd.dot import dot_of_pairs
from cflow.simd.system import floats, words
from cflow.simd.vector import (
    F32x16,
    F32x32,
    I8x32,
    I16x32,
    I32x16,
    Vec,
    first_lane,
    fma,
    halves,
    helper,
    join,
    lane_sum,
    load,
    splat,
    to_floats,
    to_shorts,
    to_words,
    view,
)


class Scaling(NamedTuple):
    """The helpers for one way of scaling."""

    # (what `unpack` gave, the addresses of the super-block's factors in two panels) -> floats
    read: Callable[..., Vec]
    weights: Callable[..., Vec]  # one row's 32 integers, scaled by the first lane of those floats
    add_products: Callable[..., Vec]  # adds a quant block times f32 activations to the total
    add_dots: Callable[..., Vec]  # adds its integer dot products
    read_for_dots: Callable[..., Vec] | None = None  # if `add_dots` takes the scales as integers


def scaling_of(quant: Quant) -> Scaling:
    whole = _scaled, _add_products, _add_dots
    by_halves = _half_scales, _scaled_by_halves, _add_half_products
    less_minimum = _scaled_less_minimum, _add_products_less_minimum, _add_dots_less_minimum
    if quant.has_offsets:  # Q5_1
        return Scaling(_as_stored, *less_minimum)
    if not quant.factors:
        return Scaling(_as_stored, *whole)
    if quant.factors == 1 and not quant.has_half_scales:  # IQ4_XS
        return Scaling(_times_factor, *whole)
    if quant.factors == 1 and quant.bits > 3:  # Q6_K
        return Scaling(*by_halves, _add_half_dots)
    if quant.factors == 1:  # Q3_K
        return Scaling(*by_halves, _add_short_dots, _integer_scales)
    if not quant.has_half_scales:  # Q4_K and Q5_K
        return Scaling(_scale_and_minimum, *less_minimum)
    in_floats = _half_terms, _scaled_less_half_minimums, _add_products_less_half_minimums  # Q2_K
    return Scaling(*in_floats, _add_short_dots_less_minimums, _integer_terms)


# Reading the scales.


@helper
def _as_stored(scales: Vec, a: int, b: int) -> Vec:
    return scales


@helper
def _times_factor(integers: Vec, a: int, b: int) -> Vec:
    return integers * panel_scales(a, b)


@helper
def _split(pairs: Vec) -> Vec:
    """The two signed bytes of each lane, as floats."""
    wide = to_words(pairs)
    return to_floats(wide << 24 >> 24), to_floats(wide >> 8)


@helper
def _scale_and_minimum(pairs: Vec, a: int, b: int) -> Vec:
    first, second = _split(pairs)
    return first * panel_scales(a, b), second * panel_scales(a + 16, b + 16)


@helper
def _half_scales(pairs: Vec, a: int, b: int) -> Vec:
    first, second = _split(pairs)
    factor = panel_scales(a, b)
    return first * factor, second * factor


@helper
def _half_terms(pairs: Vec, a: int, b: int) -> Vec:
    """The scales of the two halves, and then their minimums."""
    return _half_scales(pairs & 0x0F0F, a, b) + _half_scales(pairs >> 4 & 0x0F0F, a + 16, b + 16)


@helper
def _integer_scales(pairs: Vec, a: int, b: int) -> Vec:
    """Each row's two small integers as int16 neighbours, and its factor."""
    return to_shorts(view(I8x32, pairs)), panel_scales(a, b)


@helper
def _integer_terms(pairs: Vec, a: int, b: int) -> Vec:
    """The same for the scales, and then for the minimums."""
    nibbles = to_shorts(view(I8x32, pairs)) & 0xFF
    return nibbles & 15, panel_scales(a, b), nibbles >> 4, panel_scales(a + 16, b + 16)


# One row's weights, for the embedding.


@helper
def _scaled(integers: Vec, scales: Vec) -> Vec:
    return integers * first_lane(splat(F32x16, scales))


@helper
def _scaled_by_halves(integers: Vec, scales: Vec) -> Vec:
    left, right = halves(integers)
    return join(left * first_lane(scales[0]), right * first_lane(scales[1]))


@helper
def _scaled_less_minimum(integers: Vec, scales: Vec) -> Vec:
    return integers * first_lane(scales[0]) - first_lane(scales[1])


@helper
def _scaled_less_half_minimums(integers: Vec, scales: Vec) -> Vec:
    left, right = halves(_scaled_by_halves(integers, scales))
    return join(left - first_lane(scales[2]), right - first_lane(scales[3]))


# Dot products with int8 activations.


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
def _half_sums(x: int, blocks: int, block: int) -> Vec:
    """-8 * Σ x for each half of the quant block, as the two int16 halves of every lane."""
    return splat(I32x16, words(x + activation_parts(blocks)[3])[block])


@helper
def _add_half_dots(
    total: Vec, dots: Vec, x: int, scales: Vec, zero_point: int, blocks: int, block: int
) -> Vec:
    """`_add_dots` for each half of the quant block, whose zero point is a multiple of 8."""
    _, x_scales, sums, half_sums = activation_parts(blocks)
    minus_8_right = words(x + half_sums)[block] >> 16
    minus_8_left = words(x + sums)[block] - minus_8_right
    left = to_floats(dots[0] + minus_8_left * (zero_point // 8))
    right = to_floats(dots[1] + minus_8_right * (zero_point // 8))
    return fma(fma(left, scales[0], right * scales[1]), floats(x + x_scales)[block], total)


@helper
def _side_by_side(dots: Vec) -> Vec:
    """With codes of 3 bits or fewer, the dot product of half a quant block fits an int16. Once the
    two are neighbours, one instruction multiplies each by its small integer and adds them."""
    return view(I16x32, dots[0] & 0xFFFF | dots[1] << 16)


@helper
def _add_short_dots(
    total: Vec, dots: Vec, x: int, scales: Vec, zero_point: int, blocks: int, block: int
) -> Vec:
    """`_add_half_dots` in integers, for a zero point of 4."""
    integers, factor = scales
    centred = _side_by_side(dots) + (view(I16x32, _half_sums(x, blocks, block)) >> 1)
    x_scale = floats(x + activation_parts(blocks)[1])[block]
    return fma(to_floats(dot_of_pairs(centred, integers)), factor * x_scale, total)


@helper
def _add_short_dots_less_minimums(
    total: Vec, dots: Vec, x: int, scales: Vec, zero_point: int, blocks: int, block: int
) -> Vec:
    """`_add_dots_less_minimum` for each half, in integers."""
    integers, factor, minimums, minimum_factor = scales
    minus_sums = view(I16x32, _half_sums(x, blocks, block)) >> 3
    less = to_floats(dot_of_pairs(minus_sums, minimums)) * minimum_factor
    block_sum = fma(to_floats(dot_of_pairs(_side_by_side(dots), integers)), factor, less)
    return fma(block_sum, floats(x + activation_parts(blocks)[1])[block], total)


# Codes times f32 activations. Here x is the address of the 32 that the quant block meets.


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
def _products(codes: Vec, x: int, zero_point: int) -> Vec:
    """Σ (code - zero_point) * x, for each half of a quant block."""
    left = _half_times_floats(codes[:4], x, zero_point)
    return left, _half_times_floats(codes[4:], x + 64, zero_point)


@helper
def _add_products(total: Vec, codes: Vec, x: int, scales: Vec, zero_point: int) -> Vec:
    left, right = _products(codes, x, zero_point)
    return fma(left + right, scales, total)


@helper
def _add_products_less_minimum(total: Vec, codes: Vec, x: int, scales: Vec, zero_point: int) -> Vec:
    left, right = _products(codes, x, zero_point)
    total = fma(left + right, scales[0], total)
    return fma(scales[1], -lane_sum(load(F32x32, x)), total)


@helper
def _add_half_products(total: Vec, codes: Vec, x: int, scales: Vec, zero_point: int) -> Vec:
    left, right = _products(codes, x, zero_point)
    return fma(right, scales[1], fma(left, scales[0], total))


@helper
def _add_products_less_half_minimums(
    total: Vec, codes: Vec, x: int, scales: Vec, zero_point: int
) -> Vec:
    left, right = _products(codes, x, zero_point)
    left = fma(scales[2], -lane_sum(load(F32x16, x)), left * scales[0])
    right = fma(scales[3], -lane_sum(load(F32x16, x + 64)), right * scales[1])
    return total + (left + right)
