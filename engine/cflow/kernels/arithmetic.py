"""The arithmetic of a matrix product for one quant block of 16 rows, in each weight format.

The plain inner loop knows only `Arithmetic.add_block`. With int8 activations, it has three parts:

    scales, codes = read_block(...)     with the format's own `unpack`, from quants/
    dots = dot(codes, x)                integer dot products, from simd/dot.py
    total = add(total, dots, ...)       total + scales * x's scale * (dots - zero_point * Σ x)
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cflow.kernels.floats import MOST_FLOAT_TOKENS, float_dots
from cflow.kernels.product import TileJob
from cflow.kernels.step import activation_parts
from cflow.quants.base import SUPER_BLOCK, Quant, panel_scales
from cflow.quants.formats import QUANTS
from cflow.simd.dot import bias_of, dot_products, splat_words
from cflow.simd.system import floats, words
from cflow.simd.tuples import each
from cflow.simd.vector import (
    F32x32,
    I32x16,
    Vec,
    fma,
    helper,
    lane_sum,
    load,
    splat,
    to_floats,
)

Group = tuple[int, ...]  # where the codes of several tokens' activations are


class GroupParts(NamedTuple):
    """The three parts, with a `dot` that takes the activations of several tokens."""

    read_block: Callable[..., Vec]
    inputs: Callable[..., int]  # where a token's activations for one quant block are
    dot: Callable[..., Vec]
    add: Callable[..., Vec]
    zero_point: int
    most_tokens: int | None = None  # if the registers cannot serve a whole group


@dataclass(frozen=True, eq=False)
class Arithmetic:
    """How one weight format is multiplied by one kind of activations.

    `add_block(total, a, b, block, x, job)` returns `total` plus 16 rows' products with the
    activations at x. The weights are quant block `block` of the job's tile, in the two panels at
    the addresses a and b.
    """

    name: str
    quant: Quant
    add_block: Callable[..., Vec]
    by_tokens: GroupParts | None = None


@functools.cache
def arithmetic_of(name: str, activations: str) -> Arithmetic:
    """The arithmetic of a format with "int8" or "f32" activations."""
    quant = QUANTS[name]
    if quant.is_float:
        return _of_float_weights(quant)
    return _with_int8(quant) if quant.activations(activations) == "int8" else _with_floats(quant)


def _with_int8(quant: Quant) -> Arithmetic:
    read_block = _block_reader(quant)
    dot, dot_by_tokens = dot_products(quant.bits)
    if quant.has_half_scales:
        dot, dot_by_tokens = _halves, _halves_by_tokens
    add = (_add_dots, _add_half_dots, _add_dots_less_minimum)[quant.factors]
    zero_point = quant.zero_point + bias_of(quant.bits)

    @helper
    def add_block(total: Vec, a: int, b: int, block: int, x: int, job: TileJob) -> Vec:
        scales, codes = read_block(a, b, block)
        blocks, at = job.matrix_blocks, job.first_block + block
        dots = dot(codes, splat_words(int8_codes(x, blocks, at)))
        return add(total, dots, x, scales, zero_point, blocks, at)

    by_tokens = GroupParts(read_block, int8_codes, dot_by_tokens, add, zero_point)
    return Arithmetic(f"{quant.name}_int8", quant, add_block, by_tokens)


def _with_floats(quant: Quant) -> Arithmetic:
    read_block, zero_point = _block_reader(quant), quant.zero_point
    add = (_add_products, _add_half_products, _add_products_less_minimum)[quant.factors]

    @helper
    def add_block(total: Vec, a: int, b: int, block: int, x: int, job: TileJob) -> Vec:
        scales, codes = read_block(a, b, block)
        return add(total, codes, x + 128 * (job.first_block + block), scales, zero_point)

    return Arithmetic(f"{quant.name}_f32", quant, add_block)


def _of_float_weights(quant: Quant) -> Arithmetic:
    dots, block_bytes = float_dots(quant), quant.panel_block_bytes

    @helper
    def read_block(a: int, b: int, block: int) -> Vec:
        """Only the addresses: a quant block of floats is too large for the registers."""
        return 1.0, (a + block * block_bytes, b + block * block_bytes)

    @helper
    def add_block(total: Vec, a: int, b: int, block: int, x: int, job: TileJob) -> Vec:
        inputs = _float_inputs(x, job.matrix_blocks, job.first_block + block)
        return total + dots(read_block(a, b, block)[1], (inputs,))[0]

    by_tokens = GroupParts(read_block, _float_inputs, dots, _add_float_dots, 0, MOST_FLOAT_TOKENS)
    return Arithmetic(f"{quant.name}_f32", quant, add_block, by_tokens)


# Reading the weights.


def panel_sizes(quant: Quant) -> tuple[int, int]:
    """A panel's bytes: of one quant block, and of a super-block's factors."""
    return 8 * quant.block_bytes, 8 * 2 * quant.factors


def rescaler(quant: Quant) -> Callable[..., Vec]:
    """The helper that turns a quant block's stored scales into floats, given the addresses of its
    super-block's factors in two panels."""
    return (_as_stored, _half_scales, _scale_and_minimum)[quant.factors]


def _block_reader(quant: Quant) -> Callable[..., Vec]:
    unpack, rescale = quant.unpack, rescaler(quant)
    block_bytes, factor_bytes = panel_sizes(quant)

    @helper
    def read_block(a: int, b: int, block: int) -> Vec:
        """The scales and the codes of a quant block, in the panels that start at a and b."""
        earlier = block // SUPER_BLOCK
        factors = earlier * (SUPER_BLOCK * block_bytes + factor_bytes)
        here = block * block_bytes + (earlier + 1) * factor_bytes
        stored, codes = unpack(a + here, b + here)
        return rescale(stored, a + factors, b + factors), codes

    return read_block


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


_dot_6_bits, _dot_6_bits_by_tokens = dot_products(6)


@helper
def _halves(codes: Vec, xs: Vec) -> Vec:
    """A dot product for each half of the quant block, since each has its own scale."""
    return _dot_6_bits(codes[:4], xs[:4]), _dot_6_bits(codes[4:], xs[4:])


@helper
def _halves_by_tokens(codes: Vec, xs: Group) -> Vec:
    left = _dot_6_bits_by_tokens(codes[:4], xs)
    right = _dot_6_bits_by_tokens(codes[4:], each(_further, (xs,), (16,)))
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


# Float weights, whose dot products are in floats.py.


@helper
def _float_inputs(x: int, blocks: int, block: int) -> int:
    return x + 128 * block


@helper
def _add_float_dots(
    total: Vec, dots: Vec, x: int, scales: Vec, zero_point: int, blocks: int, block: int
) -> Vec:
    return total + dots
