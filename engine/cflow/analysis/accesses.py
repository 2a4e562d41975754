"""The memory that each shard of a plan touches, in order.

Addresses come from the task's own operands, through the very functions that the kernels use.
The matrix product, which all blocks share, is here. Each other task is in its block's file.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cflow.analysis.lru import Longs
from cflow.blocks.operators import Shard, operator_of
from cflow.kernels import twins
from cflow.kernels.product import (
    Matvec,
    band_end,
    out_row,
    rows_in_matrix,
    shard_units,
    tile_offset,
)
from cflow.kernels.step import F32
from cflow.plan.plan import Plan, Task
from cflow.plan.runs import ACTIVATIONS, WEIGHTS, WRITE, Moment, activation_runs, run
from cflow.weights.tiles import PANEL


def shard_traces(plan: Plan, task: Task, shard: int, moment: Moment) -> Iterator[Longs]:
    if isinstance(task.operands, Matvec):
        yield from _matvec(plan, task, shard, moment)
    elif not task.fetch:  # asking for a read from the disk touches no data
        runs = operator_of(task).accesses(task.operands, Shard(shard, task.shards, moment))
        yield np.array(list(runs), np.int64).reshape(-1, 6)


def _matvec(plan: Plan, task: Task, shard: int, moment: Moment) -> Iterator[Longs]:
    op: Matvec = task.operands
    records, hidden = moment.records[task.node] if op.assignments else [0], op.hidden
    units, first, last = shard_units(op.rows, len(records), shard, task.shards)
    for index in range(first // units, -(-last // units)):
        top, bottom = rows_in_matrix(op.rows, index, units, first, last)
        # Experts share the first input.
        x = op.x.address + (0 if hidden.function else index * op.x.stride)
        out = op.out.address + index * op.out.stride
        yield from _bands(plan, op, top, bottom, records[index] + op.weights, x, out)
        if hidden.function:
            span = 64 if hidden.gated else 32
            vector = hidden.address + index * hidden.stride
            written = activation_runs(
                vector, hidden.blocks, top // span, (bottom - top) // span, hidden.quantise, WRITE
            )
            yield np.array([run(out + F32 * top, F32 * (bottom - top), ACTIVATIONS), *written])


def walk(op: Matvec, top: int, bottom: int) -> Iterator[tuple[range, int]]:
    """The bands of rows [top, bottom) in the kernel's order, each with how many rows further down
    its twin starts, or with 0."""
    half = twins.twin_rows(op.tiling, top, bottom) if op.loops.twins else 0
    for row, stop, twin_rows in ((top, top + half, half), (top + 2 * half, bottom, 0)):
        while row < stop:
            band = range(row, min(band_end(op.tiling, row), stop))
            yield band, twin_rows
            row = band.stop


def _bands(
    plan: Plan, op: Matvec, top: int, bottom: int, weights: int, x: int, out: int
) -> Iterator[Longs]:
    """The kernel's walk. From one whole band to the next like it, every address moves by the same
    amount as it did before, so only the first two have to be worked out."""
    alike: list[Longs] = []
    previous = None
    for rows, twin_rows in walk(op, top, bottom):
        shape = (len(rows), twin_rows)
        regular = shape == previous and len(rows) == op.tiling.tile_rows and not op.out.skipped_rows
        alike = alike[-2:] if regular else []
        if len(alike) == 2:
            alike.append(2 * alike[1] - alike[0])
        else:
            alike.append(_band(plan, op, rows, twin_rows, weights, x, out))
        yield alike[-1]
        previous = shape


def _band(
    plan: Plan, op: Matvec, rows: range, twin_rows: int, weights: int, x: int, out: int
) -> Longs:
    """One band, and its twin if it has one. For each tile, and each pair of panels or single row in
    it: the weights, woven with the activations that they meet."""
    _, blocks, _, tile_blocks, panel_block_bytes = op.tiling
    tiled = not isinstance(plan.layout.tile, str)
    height, at_once = (2 * PANEL, 1) if tiled else (1, 4)  # rows and blocks in one turn of the loop
    if twin_rows:  # the pair's second panel comes from the twin
        height = PANEL
    starts = [rows.start, rows.start + twin_rows] if twin_rows else [rows.start]
    bands = [out_row(op.out, start) - rows.start for start in starts]  # from `rows` to `out`
    lefts = np.arange(0, blocks, tile_blocks)[:, None]  # [tile, 1]
    tops = np.arange(rows.start, rows.stop, height)[None, :]  # [1, group of rows]
    widths = np.minimum(tile_blocks, blocks - lefts)
    tiles = np.array([[tile_offset(op.tiling, rows.start, int(left))] for left in lefts[:, 0]])
    first = int(weights) + tiles + (tops - rows.start) * widths * panel_block_bytes // PANEL
    step = panel_block_bytes * (PANEL if tiled else at_once) // PANEL
    woven = [(first, step, WEIGHTS)]
    if twin_rows:
        woven.append((first + twin_rows // PANEL * blocks * panel_block_bytes, step, WEIGHTS))
    elif tiled:
        woven.append((first + (tops + PANEL < rows.stop) * widths * step, step, WEIGHTS))
    for address, size, *_ in activation_runs(x, blocks, 0, 1, op.x.quantised, ACTIVATIONS):
        woven.append((address + size * lefts, size * at_once, ACTIVATIONS))
    total_bytes = F32 * np.minimum(height, rows.stop - tops)
    turns = -(-widths // at_once)
    runs: list[Any] = [
        *((int(out) + F32 * (tops + band), total_bytes, 1, 0, ACTIVATIONS, 1) for band in bands),
        *((at, size, turns, size, cause, len(woven)) for at, size, cause in woven),
    ]
    trace = np.empty((len(lefts), tops.size, len(runs), 6), np.int64)
    for index, columns in enumerate(runs):
        for column, values in enumerate(columns):
            trace[:, :, index, column] = values
    record = weights - op.weights  # an expert's, or 0
    vectors = (op.bias and record + op.bias, op.row_scales and weights + op.row_scales)
    per_row = [*((vector, WEIGHTS) for vector in vectors if vector), (out, WRITE)]
    start = [
        run(vector + F32 * (rows.start + band), F32 * len(rows), cause)
        for vector, cause in per_row
        for band in bands
    ]
    return np.concatenate([np.array(start, np.int64), trace.reshape(-1, 6)])
