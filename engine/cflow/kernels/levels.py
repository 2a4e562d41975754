"""Dot products for formats whose 4-bit codes stand for unevenly spaced levels, such as MXFP4.

A byte shuffle turns a whole vector of codes into their levels in one instruction, since a table of
16 bytes fits a register. What follows depends on how large the levels are.
"""

from collections.abc import Callable
from typing import NamedTuple

from cflow.quants.base import Quant
from cflow.simd.dot import bias_of, dot_products, table_lookup
from cflow.simd.jit import instruction_set
from cflow.simd.tuples import each
from cflow.simd.vector import Vec, helper

_SLOPE = 16  # about the distance between neighbouring levels, if they span a whole byte


class Dots(NamedTuple):
    """The dot products of a quant block's codes with one token's activations, and with several
    tokens'. Both count each weight as `zero_point` more than it is."""

    one: Callable[..., Vec]
    by_tokens: Callable[..., Vec]
    zero_point: int


def level_reader(quant: Quant) -> Callable[..., Vec]:
    """The helper that turns vectors of codes into their levels, if the format has any."""
    return table_lookup(quant.levels) if quant.levels else _unchanged


@helper
def _unchanged(codes: Vec) -> Vec:
    return codes


def level_dots(levels: tuple[int, ...]) -> Dots:
    if max(levels) - min(levels) < 32:
        return _looked_up(levels, bits=5)
    bend = tuple(level - _SLOPE * code for code, level in enumerate(levels))
    if instruction_set() == "avx2" and max(bend) - min(bend) < 32:
        return _line_and_bend(bend)
    return _looked_up(levels, bits=8)


def _looked_up(levels: tuple[int, ...], bits: int) -> Dots:
    """Levels of fewer than 8 bits are raised until none is negative, as the dot product wants."""
    raised = -min(levels) if bits < 8 else 0
    look_up = table_lookup(tuple(level + raised for level in levels))
    dot, dot_by_tokens = dot_products(bits)

    @helper
    def one(codes: Vec, xs: Vec) -> Vec:
        return dot(look_up(codes), xs)

    @helper
    def by_tokens(codes: Vec, xs: Vec) -> Vec:
        return dot_by_tokens(look_up(codes), xs)

    return Dots(one, by_tokens, raised + bias_of(bits))


def _line_and_bend(bend: tuple[int, ...]) -> Dots:
    """level = 16 * code + bend[code], where both the code and the bend are small.

    AVX2 is slow with weights of a whole byte: it has to move their signs to the activations, and
    to widen every product at once. Two dot products of small numbers cost less than that one.
    """
    line_dot, line_dot_by_tokens = dot_products(4)
    bend_dot, bend_dot_by_tokens, zero_point = _looked_up(bend, bits=5)

    @helper
    def one(codes: Vec, xs: Vec) -> Vec:
        return _combined(line_dot(codes, xs), bend_dot(codes, xs))

    @helper
    def by_tokens(codes: Vec, xs: Vec) -> Vec:
        return each(_combined, (line_dot_by_tokens(codes, xs), bend_dot_by_tokens(codes, xs)), ())

    return Dots(one, by_tokens, zero_point)


@helper
def _combined(line: Vec, bend: Vec) -> Vec:
    return line * _SLOPE + bend
