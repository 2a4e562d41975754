"""The memory that each shard of a plan touches, in order.

Addresses come from the task's own operands, through the very functions that the kernels use.
The matrix product, which all blocks share, is here. Each other task is in its block's file.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cflow.analysis.lru import Longs
from cflow.blocks.operators import Shard, operator_of
from cflow.kernels import matvec
from cflow.kernels.step import F32
from cflow.plan.plan import Plan, Task
from cflow.plan.runs import ACTIVATIONS, WEIGHTS, WRITE, Moment, activation_runs, run
from cflow.weights.tiles import PANEL


def shard_traces(plan: Plan, task: Task, shard: int, moment: Moment) -> Iterator[Longs]:
    if isinstance(task.operands, matvec.Matvec):
        yield from _matvec(plan, task, shard, moment)
    elif not task.fetch:  # asking for a read from the disk touches no data
        runs = operator_of(task).accesses(task.operands, Shard(shard, task.shards, moment))
        yield np.array(list(runs), np.int64).reshape(-1, 6)


def _matvec(plan: Plan, task: Task, shard: int, moment: Moment) -> Iterator[Longs]:
    op: matvec.Matvec = task.operands
    records = moment.records[task.node] if op.slots else [0]
    units, first, last = matvec.shard_units(op, len(records), shard, task.shards)
    for slot in range(first // units, -(-last // units)):
        top, bottom = matvec.rows_in_slot(op, slot, units, first, last)
        x = op.x + (0 if op.function else slot * op.x_stride)  # experts share the first input
        out = op.out + slot * op.out_stride
        yield from _bands(plan, op, top, bottom, records[slot] + op.weights, x, out)
        if op.function:
            span = 64 if op.gated else 32
            hidden = op.hidden + slot * op.hidden_stride
            written = activation_runs(
                hidden, op.hidden_blocks, top // span, (bottom - top) // span, op.quantise, WRITE
            )
            yield np.array([run(out + F32 * top, F32 * (bottom - top), ACTIVATIONS), *written])


def _bands(
    plan: Plan, op: matvec.Matvec, top: int, bottom: int, weights: int, x: int, out: int
) -> Iterator[Longs]:
    """The kernel's walk. From one whole band to the next like it, every address moves by the same
    amount as it did before, so only the first two have to be worked out."""
    alike: list[Longs] = []
    row, previous = top, None
    while row < bottom:
        end, twin_rows, next_row = matvec.band_at(op, row, top, bottom)
        shape = (end - row, twin_rows)
        regular = shape == previous and end - row == op.tile_rows and not op.skipped_rows
        alike = alike[-2:] if regular else []
        if len(alike) == 2:
            alike.append(2 * alike[1] - alike[0])
        else:
            alike.append(_band(plan, op, range(row, end), twin_rows, weights, x, out))
        yield alike[-1]
        row, previous = next_row, shape


def _band(
    plan: Plan, op: matvec.Matvec, rows: range, twin_rows: int, weights: int, x: int, out: int
) -> Longs:
    """One band, and its twin if it has one. For each tile, and each pair of panels or single row in
    it: the weights, woven with the activations that they meet."""
    tiled = not isinstance(plan.layout.tile, str)
    height, at_once = (2 * PANEL, 1) if tiled else (1, 4)  # rows and blocks in one turn of the loop
    if twin_rows:  # the pair's second panel comes from the twin
        height = PANEL
    starts = [rows.start, rows.start + twin_rows] if twin_rows else [rows.start]
    bands = [matvec.out_row(op, start) - rows.start for start in starts]  # from `rows` to `out`
    lefts = np.arange(0, op.blocks, op.tile_blocks)[:, None]  # [tile, 1]
    tops = np.arange(rows.start, rows.stop, height)[None, :]  # [1, group of rows]
    widths = np.minimum(op.tile_blocks, op.blocks - lefts)
    tiles = np.array([[matvec.tile_offset(op, rows.start, int(left))] for left in lefts[:, 0]])
    first = int(weights) + tiles + (tops - rows.start) * widths * op.panel_block_bytes // PANEL
    step = op.panel_block_bytes * (PANEL if tiled else at_once) // PANEL
    woven = [(first, step, WEIGHTS)]
    if twin_rows:
        woven.append((first + twin_rows // PANEL * op.blocks * op.panel_block_bytes, step, WEIGHTS))
    elif tiled:
        woven.append((first + (tops + PANEL < rows.stop) * widths * step, step, WEIGHTS))
    for address, size, *_ in activation_runs(x, op.blocks, 0, 1, op.x_quantised, ACTIVATIONS):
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
    vectors = (op.bias, op.row_scales and weights + op.row_scales)
    per_row = [*((vector, WEIGHTS) for vector in vectors if vector), (out, WRITE)]
    start = [
        run(vector + F32 * (rows.start + band), F32 * len(rows), cause)
        for vector, cause in per_row
        for band in bands
    ]
    return np.concatenate([np.array(start, np.int64), trace.reshape(-1, 6)])
