"""The loops for two read streams. A core gets more from RAM along two distant streams than one.

Each band in the first half of a shard is read together with its twin in the second half, a tile of
each at a time. The inner loops are those of `panels.py` and `groups.py`, but a panel is paired with
the same panel of the twin tile, and not with its neighbour. Each row's sum is the same as there.
"""

import functools
from typing import NamedTuple

from cflow.kernels.arithmetic import Arithmetic
from cflow.kernels.groups import begin_totals, end_totals, group_parts, output_of
from cflow.kernels.panels import input_of, load_totals, store_totals, weights_ahead
from cflow.kernels.product import (
    Assignment,
    Matvec,
    TileJob,
    Tiling,
    after_band,
    band_end,
    clear_rows,
    out_row,
    tile_and_next,
    tile_job,
)
from cflow.kernels.step import F32
from cflow.simd.jit import Kernel, named
from cflow.simd.system import call, prefetch, read, scratch, write
from cflow.simd.tuples import each
from cflow.simd.vector import helper


class TwinJob(NamedTuple):
    """The operands of an inner loop for a tile and its twin, which has the same shape."""

    tile: TileJob
    apart_bytes: int  # from the tile's weights to its twin's
    second_out: int  # the same distance, in bytes of `out`


@helper
def twin_rows(tiling: Tiling, top: int, bottom: int) -> int:
    """How far below each band its twin lies, in rows [top, bottom). Bands that are left over are
    read alone. A matrix's last band has another layout if it is short, so it is among those."""
    whole = min(bottom, tiling.rows // tiling.tile_rows * tiling.tile_rows) - top
    return max(whole, 0) // (2 * tiling.tile_rows) * tiling.tile_rows


@helper
def multiply_twins(task: Matvec, part: Assignment, top: int, bottom: int, upcoming: int) -> int:
    """out = W x, for those of rows [top, bottom) that have twins. Returns the first row that
    is left for the plain loop."""
    tiling, job = task.tiling, scratch()
    half = twin_rows(tiling, top, bottom)
    apart_bytes = half * tiling.blocks * tiling.panel_block_bytes // 8
    row, weights = top, part.record + task.weights
    while row < top + half:
        end = min(band_end(tiling, row), top + half)
        next_row = end if end < top + half else end + half
        after = after_band(tiling, weights, next_row, bottom, upcoming)
        second_out = F32 * (out_row(task.out, row + half) - out_row(task.out, row))
        clear_rows(task.out, part, row, end)
        clear_rows(task.out, part, row + half, end + half)
        for block in range(0, tiling.blocks, tiling.tile_blocks):
            places = tile_and_next(tiling, weights, row, block, after)
            tile = tile_job(task, part, row, end, block, part.first, places)
            write(job, TwinJob(tile, apart_bytes, second_out))
            call(task.loops.twins, (job,))
        row = end
    return top + 2 * half


@functools.cache
def twin_kernel(arithmetic: Arithmetic) -> Kernel:
    """The inner loop for twins and one token."""
    add_block, block_bytes = arithmetic.add_block, arithmetic.quant.panel_block_bytes

    def twin_tiles(address: int) -> int:
        job, apart_bytes, second_out = read(TwinJob, address)
        x, panel_bytes = input_of(0, job), job.blocks * block_bytes
        for panel in range(job.rows // 8):
            a, out = job.weights + panel * panel_bytes, job.out + 32 * panel
            b, total = a + apart_bytes, load_totals(out, second_out)
            for block in range(job.blocks):
                _prefetch_twins(job, apart_bytes, panel, block_bytes * block, block_bytes)
                total = add_block(total, a, b, block, x, job)
            store_totals(out, total, second_out)
        return 0

    return named(twin_tiles, arithmetic.name)


@functools.cache
def twin_group_kernel(arithmetic: Arithmetic, count: int) -> Kernel:
    """The inner loop for twins and `count` tokens."""
    read_block, inputs, dot, add_to = group_parts(arithmetic)
    block_bytes, tokens = arithmetic.quant.panel_block_bytes, tuple(range(count))

    def twin_group(address: int) -> int:
        job, apart_bytes, second_out = read(TwinJob, address)
        xs = each(input_of, (tokens,), (job,))
        panel_bytes, stack = job.blocks * block_bytes, scratch()
        for panel in range(job.rows // 8):
            a, outs = job.weights + panel * panel_bytes, each(output_of, (tokens,), (job, panel))
            b, totals = a + apart_bytes, each(begin_totals, (tokens, outs), (stack, second_out))
            for block in range(job.blocks):
                _prefetch_twins(job, apart_bytes, panel, block_bytes * block, block_bytes)
                scales, codes = read_block(a, b, block)
                blocks, at = job.matrix_blocks, job.first_block + block
                dots = dot(codes, each(inputs, (xs,), (blocks, at)))
                totals = each(add_to, (totals, dots, xs), (scales, blocks, at))
            each(end_totals, (outs, totals), (second_out,))
        return 0

    return named(twin_group, arithmetic.name, str(count))


@helper
def _prefetch_twins(
    job: TileJob, apart_bytes: int, panel: int, done_bytes: int, block_bytes: int
) -> None:
    if job.prefetch_bytes:
        panel_bytes = job.blocks * block_bytes
        ahead = weights_ahead(job, job.rows // 8 * panel_bytes, panel * panel_bytes + done_bytes)
        prefetch(ahead, block_bytes)
        prefetch(ahead + apart_bytes, block_bytes)
