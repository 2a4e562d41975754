"""Ternary weights without a multiply, for `ternary_kernel="lookup"`. Only one study uses it.

Half a byte holds two weights, so their two products can have only 16 sums. `step.store_block`
writes a table of those sums for each pair of columns, and the weights merely pick from it.
"""

from cflow.kernels.arithmetic import Arithmetic
from cflow.kernels.product import TileJob
from cflow.kernels.step import TABLE_BYTES, activation_parts
from cflow.quants import ternary
from cflow.quants.base import panel_words
from cflow.simd.dot import dot_by_lookup
from cflow.simd.system import floats
from cflow.simd.vector import Vec, fma, helper, to_floats

_BLOCK_BYTES = ternary.QUANT.panel_block_bytes


def applies(quant: str, ternary_kernel: str) -> bool:
    return ternary_kernel == "lookup" and quant == ternary.QUANT.name


@helper
def _add_block(total: Vec, a: int, b: int, block: int, x: int, job: TileJob) -> Vec:
    a, b = a + block * _BLOCK_BYTES, b + block * _BLOCK_BYTES
    _, x_scales, _, tables = activation_parts(job.matrix_blocks)
    at = job.first_block + block
    codes = panel_words(a, b, 0), panel_words(a, b, 32)
    dots = dot_by_lookup(codes, x + tables + TABLE_BYTES * at)
    return fma(to_floats(dots), floats(x + x_scales)[at], total)


ARITHMETIC = Arithmetic("ternary_lookup", ternary.QUANT, _add_block)
