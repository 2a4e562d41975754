"""The arithmetic of a matrix product for one quant block of 16 rows, in each weight format.

The plain inner loop knows only `Arithmetic.add_block`. With int8 activations, it has three parts:

    scales, codes = read_block(...)     with the format's own `unpack`, from quants/
    dots = dot(codes, x)                integer dot products, from simd/dot.py
    total = add(total, dots, ...)       total + scales * x's scale * (dots - zero_point * Σ x)

The last part has a few forms, which are in `scalings.py`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cflow.kernels.floats import MOST_FLOAT_TOKENS, float_dots
from cflow.kernels.levels import Dots, level_dots, level_reader
from cflow.kernels.product import TileJob
from cflow.kernels.scalings import scaling_of
from cflow.kernels.step import activation_parts
from cflow.quants.base import SUPER_BLOCK, Quant
from cflow.quants.formats import QUANTS
from cflow.simd.dot import bias_of, dot_products, splat_words
from cflow.simd.tuples import each
from cflow.simd.vector import Vec, helper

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
    scaling = scaling_of(quant)
    read_block = _block_reader(quant, scaling.read_for_dots or scaling.read)
    (dot, dot_by_tokens, zero_point), add = _dots(quant), scaling.add_dots

    @helper
    def add_block(total: Vec, a: int, b: int, block: int, x: int, job: TileJob) -> Vec:
        scales, codes = read_block(a, b, block)
        blocks, at = job.matrix_blocks, job.first_block + block
        dots = dot(codes, splat_words(int8_codes(x, blocks, at)))
        return add(total, dots, x, scales, zero_point, blocks, at)

    by_tokens = GroupParts(read_block, int8_codes, dot_by_tokens, add, zero_point)
    return Arithmetic(f"{quant.name}_int8", quant, add_block, by_tokens)


def _with_floats(quant: Quant) -> Arithmetic:
    scaling, to_levels, zero_point = scaling_of(quant), level_reader(quant), quant.zero_point
    read_block, add = _block_reader(quant, scaling.read), scaling.add_products

    @helper
    def add_block(total: Vec, a: int, b: int, block: int, x: int, job: TileJob) -> Vec:
        scales, codes = read_block(a, b, block)
        return add(total, to_levels(codes), x + 128 * (job.first_block + block), scales, zero_point)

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


def _block_reader(quant: Quant, rescale: Callable[..., Vec]) -> Callable[..., Vec]:
    unpack, (block_bytes, factor_bytes) = quant.unpack, panel_sizes(quant)

    @helper
    def read_block(a: int, b: int, block: int) -> Vec:
        """The scales and the codes of a quant block, in the panels that start at a and b."""
        earlier = block // SUPER_BLOCK
        factors = earlier * (SUPER_BLOCK * block_bytes + factor_bytes)
        here = block * block_bytes + (earlier + 1) * factor_bytes
        stored, codes = unpack(a + here, b + here)
        return rescale(stored, a + factors, b + factors), codes

    return read_block


# Codes times int8 activations.


@helper
def int8_codes(x: int, blocks: int, block: int) -> int:
    return x + activation_parts(blocks)[0] + 32 * block


def _dots(quant: Quant) -> Dots:
    if quant.levels:
        return level_dots(quant)
    dot, dot_by_tokens = dot_products(quant.bits)
    zero_point = quant.zero_point + bias_of(quant.bits)
    if not quant.has_half_scales:
        return Dots(dot, dot_by_tokens, zero_point)

    @helper
    def halves(codes: Vec, xs: Vec) -> Vec:
        """A dot product for each half of the quant block, since each has its own scale."""
        return dot(codes[:4], xs[:4]), dot(codes[4:], xs[4:])

    @helper
    def halves_by_tokens(codes: Vec, xs: Group) -> Vec:
        left = dot_by_tokens(codes[:4], xs)
        right = dot_by_tokens(codes[4:], each(_further, (xs,), (16,)))
        return each(_pair, (left, right), ())

    return Dots(halves, halves_by_tokens, zero_point)


@helper
def _further(address: int, offset: int) -> int:
    return address + offset


@helper
def _pair(left: Vec, right: Vec) -> Vec:
    return left, right


# Float weights, whose dot products are in floats.py.


@helper
def _float_inputs(x: int, blocks: int, block: int) -> int:
    return x + 128 * block


@helper
def _add_float_dots(
    total: Vec, dots: Vec, x: int, scales: Vec, zero_point: int, blocks: int, block: int
) -> Vec:
    return total + dots
