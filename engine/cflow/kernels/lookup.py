"""Ternary weights without a multiply, for `ternary_kernel="lookup"`. Only one study uses it.

Half a byte holds two weights, so their two products can have only 16 sums. `step.store_block`
writes a table of those sums for each pair of columns, and the weights merely pick from it.
"""

import functools

from cflow.kernels.arithmetic import Arithmetic
from cflow.kernels.panels import Kernel, tile_loop
from cflow.kernels.step import TABLE_BYTES, activation_parts
from cflow.quants import ternary
from cflow.quants.base import panel_words
from cflow.simd.dot import dot_by_lookup
from cflow.simd.lazy import register_helpers
from cflow.simd.system import floats
from cflow.simd.vector import Vec, fma, helper, to_floats


def applies(quant: str, ternary_kernel: str) -> bool:
    return ternary_kernel == "lookup" and quant == ternary.QUANT.name


@helper
def _leave_packed(a: int, b: int) -> Vec:
    return 1.0, (panel_words(a, b, 0), panel_words(a, b, 32))


@helper
def _look_up(codes: Vec, x: int, zero_point: int, blocks: int, block: int) -> Vec:
    return dot_by_lookup(codes, x + activation_parts(blocks)[3] + TABLE_BYTES * block)


@helper
def _add(
    total: Vec, dots: Vec, x: int, scales: Vec, zero_point: int, blocks: int, block: int
) -> Vec:
    return fma(to_floats(dots), floats(x + activation_parts(blocks)[1])[block], total)


@functools.cache
def kernels() -> tuple[Kernel, Kernel]:
    """The loop for one tile, and the loop for twins."""
    register_helpers()
    arithmetic = Arithmetic("lookup", ternary.QUANT, _leave_packed, _look_up, _add, zero_point=0)
    return tile_loop(arithmetic, twins=False), tile_loop(arithmetic, twins=True)
