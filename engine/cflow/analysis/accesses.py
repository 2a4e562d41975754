"""The memory that each shard of a plan touches, in order.

Addresses come from the task's own operands, through the very functions that the kernels use.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cflow.analysis.lru import ACTIVATIONS, KV_CACHE, WEIGHTS, WRITE, Longs
from cflow.kernels import attention, matvec
from cflow.kernels import kv_cache as kv
from cflow.kernels.experts import Mix, Route
from cflow.kernels.mamba import Channels
from cflow.kernels.rows import F32, activation_parts, share
from cflow.kernels.stream import AddNorm, Embed, embedding_block
from cflow.tasks.plan import Plan, Task
from cflow.weights.tiles import PANEL

Run = tuple[int, int, int, int, int, int]


@dataclass(frozen=True)
class Moment:
    """What one decoded token's addresses depend on, besides the plan."""

    token: int
    position: int
    records: Mapping[str, Sequence[int]]  # experts node -> the addresses of the chosen records


def run(address: int, size: int, cause: int, count: int = 1, stride: int = 0) -> Run:
    return int(address), size, count, stride, cause, 1


def shard_traces(plan: Plan, task: Task, shard: int, moment: Moment) -> Iterator[Longs]:
    operands = task.operands
    if isinstance(operands, matvec.Matvec):
        yield from _matvec(plan, task, shard, moment)
        return
    runs: Iterator[Run] = iter(())
    match operands:
        case Embed():
            runs = _embed(operands, moment)
        case AddNorm():
            runs = _add_norm(operands)
        case kv.Heads() if task.operator == "rope":
            runs = _place(operands, moment)
        case kv.Heads() if task.operator == "scan":
            runs = _scan(operands, shard, task.shards, moment)
        case kv.Heads():
            runs = _merge(operands, moment)
        case Channels():
            runs = _channels(operands, task.operator, shard, task.shards)
        case Route():
            runs = iter([run(operands.scores, F32 * operands.experts, ACTIVATIONS)])
        case Mix():
            size = F32 * operands.width
            results = run(operands.results, size, ACTIVATIONS, operands.top_k, operands.stride)
            runs = iter([results, run(operands.out, size, WRITE)])
    yield np.array(list(runs), np.int64).reshape(-1, 6)


def _stored(row: int, blocks: int, first: int, count: int, quantise: int, cause: int) -> list[Run]:
    """Some blocks of a row of activations: their floats, or their codes, scales and sums."""
    if not quantise:
        return [run(row + 128 * first, 128 * count, cause)]
    places = zip(activation_parts(blocks)[:3], (32, 4, 4), strict=True)
    return [run(row + at + size * first, size * count, cause) for at, size in places]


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
            written = _stored(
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
        alike = alike[-2:] if shape == previous and end - row == op.tile_rows else []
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
    quantised = int(plan.options.activations == "int8" and op.block_bytes != 128)
    tiled = not isinstance(plan.layout.tile, str)
    height, at_once = (2 * PANEL, 1) if tiled else (1, 4)  # rows and blocks in one turn of the loop
    if twin_rows:  # the pair's second panel comes from the twin
        height = PANEL
    bands = [0, twin_rows] if twin_rows else [0]
    lefts = np.arange(0, op.blocks, op.tile_blocks)[:, None]  # [tile, 1]
    tops = np.arange(rows.start, rows.stop, height)[None, :]  # [1, group of rows]
    widths = np.minimum(op.tile_blocks, op.blocks - lefts)
    tiles = np.array([[matvec.tile_offset(op, rows.start, int(left))] for left in lefts[:, 0]])
    first = int(weights) + tiles + (tops - rows.start) * widths * op.block_bytes
    step = op.block_bytes * (PANEL if tiled else at_once)
    woven = [(first, step, WEIGHTS)]
    if twin_rows:
        woven.append((first + twin_rows * op.blocks * op.block_bytes, step, WEIGHTS))
    elif tiled:
        woven.append((first + (tops + PANEL < rows.stop) * widths * step, step, WEIGHTS))
    for address, size, *_ in _stored(x, op.blocks, 0, 1, quantised, ACTIVATIONS):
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


def _embed(op: Embed, moment: Moment) -> Iterator[Run]:
    for block in range(op.blocks):
        yield run(embedding_block(op, moment.token, block), op.panel_rows * op.block_bytes, WEIGHTS)
    yield run(op.out, 128 * op.blocks, WRITE)


def _add_norm(op: AddNorm) -> Iterator[Run]:
    size = F32 * op.width
    blocks = -(-op.width // 32)
    terms = (op.a, op.b, op.c) if op.total else (op.a,)
    yield from (run(term, size, ACTIVATIONS) for term in terms if term)
    if op.total:
        yield run(op.total, size, WRITE)
    if op.out:
        yield from (run(vector, size, WEIGHTS) for vector in (op.gain, op.bias) if vector)
        for quantise in {0, op.quantise}:
            yield from _stored(op.out, blocks, 0, blocks, quantise, WRITE)


def _place(op: kv.Heads, moment: Moment) -> Iterator[Run]:
    angles = 2 * F32 * op.rope_pairs
    size = op.value_bytes
    yield run(op.rope + angles * moment.position, max(angles, 1), ACTIVATIONS)
    for head in range(op.first_head, op.last_head):
        yield run(op.qkv + head * op.qkv_head_bytes, op.qkv_head_bytes, ACTIVATIONS)
        yield run(kv.query_address(op, 0, head, 0), F32 * op.padded_dim * (op.group + 2), WRITE)
        chunk, within = divmod(moment.position, kv.CHUNK)
        keys, values = kv.chunk_parts(op, 0, head, chunk)
        yield run(keys[0] + within * size, size, WRITE, op.padded_dim, keys[1])
        yield run(values[0] + within * values[1], op.padded_dim * size, WRITE)


def _scan(op: kv.Heads, shard: int, shards: int, moment: Moment) -> Iterator[Run]:
    position, dim, size = moment.position, op.padded_dim, op.value_bytes
    first, last, _ = kv.visible_chunks(op, position)
    segments, low, high = attention.shard_units(op, position, 1, shard, shards)
    for head, segment in (divmod(unit, segments) for unit in range(low, high)):
        yield run(kv.query_address(op, 0, head, 0), F32 * dim * op.group, ACTIVATIONS)
        for chunk in range(*share(first, last, segment, segments)):
            keys, values = kv.chunk_parts(op, 0, head, chunk)
            seen = position + 1 - chunk * kv.CHUNK
            start = max(seen - op.window, 0)
            stop = min(seen, kv.CHUNK)
            yield run(keys[0], -(-stop // 32) * 32 * size, KV_CACHE, op.head_dim, keys[1])
            yield run(values[0] + start * values[1], dim * size, KV_CACHE, stop - start, values[1])
        for member in range(head * op.group, (head + 1) * op.group):
            yield run(kv.piece_address(op, 0, member, segment), kv.STATE_BYTES + F32 * dim, WRITE)


def _merge(op: kv.Heads, moment: Moment) -> Iterator[Run]:
    segments = kv.visible_chunks(op, moment.position)[2]
    heads = range(op.first_head * op.group, op.last_head * op.group)
    for head in heads:
        yield run(
            kv.piece_address(op, 0, head, 0),
            segments * (kv.STATE_BYTES + F32 * op.padded_dim),
            ACTIVATIONS,
        )
    first = heads.start * op.head_dim // 32
    count = -(-len(heads) * op.head_dim // 32)
    for quantise in {0, op.quantise}:
        yield from _stored(op.out, op.out_blocks, first, count, quantise, WRITE)


def _channels(op: Channels, operator: str, shard: int, shards: int) -> Iterator[Run]:
    first, last = share(0, op.inner // 32, shard, shards)
    at = 128 * first
    size = 128 * (last - first)
    row = F32 * op.inner
    if operator == "convolve":
        tables = [(op.convolution, op.taps), (op.convolution_bias, 1)]
        source = op.expanded
        memory = (op.history, op.taps)
        target = op.u
    else:
        yield run(op.selected, F32 * (op.rank + 2 * op.state), ACTIVATIONS)
        tables = [(op.step_weights, op.rank), (op.step_bias, 1), (op.rate, op.state), (op.skip, 1)]
        source = op.expanded + row
        memory = (op.states, op.state)
        target = op.out
    yield from (run(table + at, size, WEIGHTS, count, row) for table, count in tables)
    yield run(source + at, size, ACTIVATIONS)
    yield run(memory[0] + at * memory[1], size * memory[1], KV_CACHE)
    yield from _stored(target, op.inner // 32, first, last - first, op.quantise, WRITE)
