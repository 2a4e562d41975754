"""Ternary weights without a multiply, for `ternary_kernel="lookup"`. Only one study uses it.

Half a byte holds two weights, so their two products can have only 16 sums. `rows.store_block`
writes a table of those sums for each pair of columns, and the weights merely pick from it.
"""

import functools

from cflow.kernels.panels import Arithmetic, Kernel, tile_loop, twin_loop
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
    return panel_words(a, b, 0), panel_words(a, b, 32)


@helper
def _add(total: Vec, weights: Vec, zero_point: int, x: int, blocks: int, block: int) -> Vec:
    _, scales, _, tables = activation_parts(blocks)
    dots = dot_by_lookup(weights, x + tables + TABLE_BYTES * block)
    return fma(to_floats(dots), floats(x + scales)[block], total)


@functools.cache
def kernels() -> tuple[Kernel, Kernel]:
    """The loop for one tile, and the loop for twins."""
    register_helpers()
    arithmetic = Arithmetic("lookup", ternary.QUANT, _leave_packed, _add)
    return tile_loop(arithmetic), twin_loop(arithmetic)
