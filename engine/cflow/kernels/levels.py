"""Dot products for formats whose 4-bit codes stand for unevenly spaced levels, such as MXFP4.

A byte shuffle turns a whole vector of codes into their levels in one instruction, since a table of
16 bytes fits a register.
"""

from collections.abc import Callable
from typing import NamedTuple

from cflow.quants.base import Quant
from cflow.simd.dot import dot_products, table_lookup
from cflow.simd.jit import instruction_set
from cflow.simd.vector import Vec, helper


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


def level_dots(quant: Quant) -> Dots:
    """The table holds each level raised until none is negative, because x86 multiplies unsigned
    bytes by signed ones. Other CPUs take levels of a whole byte as they are."""
    if not quant.needs_small_pairs:
        raised, bits = -min(quant.levels), (max(quant.levels) - min(quant.levels)).bit_length()
        dot, dot_by_tokens = dot_products(bits)
    else:
        is_unsigned = instruction_set().startswith("avx")
        raised, (dot, dot_by_tokens) = 128 * is_unsigned, dot_products(8, unsigned=is_unsigned)
    look_up = table_lookup(tuple(level + raised for level in quant.levels))

    @helper
    def one(codes: Vec, xs: Vec) -> Vec:
        return dot(look_up(codes), xs)

    @helper
    def by_tokens(codes: Vec, xs: Vec) -> Vec:
        return dot_by_tokens(look_up(codes), xs)

    return Dots(one, by_tokens, raised)
