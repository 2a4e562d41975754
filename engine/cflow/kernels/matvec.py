"""The kernel of a matrix product: a matrix times the activations of each token of a step.

This file walks over a shard's tiles, and `panels.py` multiplies each of them. The operands are
described in `product.py`.
"""

from cflow.blocks.dense.node import CLAMP, GATED_CLAMPED, GATED_TWICE, STEEPNESS
from cflow.kernels.groups import GROUP
from cflow.kernels.product import (
    Assignment,
    HiddenVectors,
    Matvec,
    OutputVectors,
    after_band,
    assignment_address,
    band_end,
    clear_rows,
    out_row,
    rows_in_matrix,
    shard_units,
    tile_and_next,
    tile_job,
)
from cflow.kernels.step import F32, shard_tokens, store_block
from cflow.kernels.twins import multiply_twins
from cflow.simd.maths import NONE, activate
from cflow.simd.system import call, longs, read, scratch, write
from cflow.simd.vector import F32x8, F32x32, helper, load, maximum, minimum, store


def matvec(address: int, shard: int, shards: int, upcoming: int) -> int:
    """Compute one shard: some rows of a matrix, or of each chosen expert's. `upcoming` is the
    address of this worker's next weights, or 0."""
    task = read(Matvec, address)
    table = task.assignments
    units, first, last = shard_units(task.rows, longs(table)[0] if table else 1, shard, shards)
    for index in range(first // units, (last + units - 1) // units):
        after = upcoming
        if table:
            part = read(Assignment, assignment_address(table, index))
            if (index + 1) * units < last:
                after = read(Assignment, assignment_address(table, index + 1)).record + task.weights
        else:
            start, stop = shard_tokens(task.step, task.outputs_only, 0, 1)
            if start == stop:  # the head, in a step whose tokens need no logits
                break
            part = Assignment(0, 0, start, stop)
        top, bottom = rows_in_matrix(task.rows, index, units, first, last)
        rest = multiply_twins(task, part, top, bottom, after) if task.loops.twins else top
        _multiply(task, part, rest, bottom, after)
        if task.row_scales or task.bias:
            _scale_and_add_bias(task, part, top, bottom)
        if task.hidden.function != NONE:
            _activate(task.out, task.hidden, part, top, bottom)
    return 0


@helper
def _multiply(task: Matvec, part: Assignment, top: int, bottom: int, upcoming: int) -> None:
    """The plain loop over tiles: out = W x, for rows [top, bottom) and each token.

    Bands are taken from top to bottom and their tiles from left to right, which is the order in
    which they are stored.
    """
    tiling, loops, job = task.tiling, longs(task.loops.by_tokens), scratch()
    row, weights = top, part.record + task.weights
    while row < bottom:
        end = min(band_end(tiling, row), bottom)
        after = after_band(tiling, weights, end, bottom, upcoming)
        clear_rows(task.out, part, row, end)
        for block in range(0, tiling.blocks, tiling.tile_blocks):
            places, token = tile_and_next(tiling, weights, row, block, after), part.first
            while token < part.last:
                count = min(part.last - token, GROUP)
                while not loops[count]:  # the most tokens that an inner loop serves at once
                    count -= 1
                write(job, tile_job(task, part, row, end, block, token, places))
                call(loops[count], (job,))  # out += tile @ x
                token += count
        row = end


@helper
def _scale_and_add_bias(task: Matvec, part: Assignment, top: int, bottom: int) -> None:
    """out = row_scales * out + bias, for rows [top, bottom), a panel of 8 at a time."""
    for row in range(top, bottom, 8):
        place = F32 * out_row(task.out, row)
        for token in range(part.first, part.last):
            at = task.out.address + token * task.out.stride + place
            totals = load(F32x8, at)
            if task.row_scales:
                scales = part.record + task.weights + task.row_scales
                totals = totals * load(F32x8, scales + F32 * row)
            if task.bias:
                totals = totals + load(F32x8, part.record + task.bias + place)
            store(at, totals)


@helper
def _activate(
    out: OutputVectors, hidden: HiddenVectors, part: Assignment, top: int, bottom: int
) -> None:
    """hidden = function(gate) * up, from rows [top, bottom) of `out`."""
    function, gated = hidden.function, hidden.gated
    span = 64 if gated else 32  # rows for one quant block: 32 of gate, then 32 of up
    for token in range(part.first, part.last):
        for block in range(top // span, bottom // span):
            at = out.address + token * out.stride + F32 * span * block
            first = load(F32x32, at)
            if gated == GATED_CLAMPED:
                first = minimum(first, CLAMP) * STEEPNESS
            values = activate(function, first)
            if gated:
                up = load(F32x32, at + 32 * F32)
                if gated == GATED_TWICE:
                    up = activate(function, up)
                elif gated == GATED_CLAMPED:
                    up = (minimum(maximum(up, -CLAMP), CLAMP) + 1.0) * (1 / STEEPNESS)
                values = values * up
            vector = hidden.address + token * hidden.stride
            store_block(vector, hidden.blocks, block, values, hidden.quantise)
