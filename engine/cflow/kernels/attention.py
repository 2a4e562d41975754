"""Attention in three tasks: place the new key and value, scan the cache, merge the pieces.

Each KV head's cache is a run of chunks of 64 positions. A chunk holds its keys as [dimension,
position], so that one vector is 64 scores, and then its values as [position, dimension]. The
scan reads it front to back with an online softmax, and a chunk serves all of its query heads
while it is in L1.

So that a few KV heads can keep many workers busy, a head's chunks are split into segments. The
split depends only on the position, never on the workers, so it cannot change a logit.
"""

import functools
import math
from typing import Any, NamedTuple

from cflow.kernels.maths import exp
from cflow.kernels.panels import Kernel, named
from cflow.kernels.rows import F32, Row, Step, row_at, shard_rows, share, store_block
from cflow.kernels.system import floats, prefetch, read, scratch
from cflow.kernels.vector import (
    F32x32,
    F32x64,
    I16x32,
    I16x64,
    Vec,
    fma,
    from_halves,
    helper,
    keep_lanes,
    lane_max,
    lane_sum,
    load,
    scatter,
    splat,
    store,
    to_halves,
)

CHUNK = 64
STATE_BYTES = 64  # a piece is its largest score and its sum of weights, then its weighted values
_NO_SCORE = -1e30


class Heads(NamedTuple):
    """The operands of all three tasks."""

    step: int
    first_head: int  # the KV heads that this task covers
    last_head: int
    kv_heads: int
    group: int  # query heads for each KV head
    head_dim: int
    padded_dim: int  # a whole number of blocks
    qkv: int  # for each KV head: its queries, its key, its value
    qkv_stride: int
    qkv_head_bytes: int
    query_gain: int  # or 0
    key_gain: int
    norm_all_heads: int
    eps: float
    rope: int  # for each position: cosines, then sines
    rope_pairs: int
    queries: int  # [row, KV head, group + 2, padded_dim]: rotated queries, key and value
    cache: int
    value_bytes: int
    head_bytes: int  # of one KV head's cache, for one sequence
    window: int
    segments: int  # at most
    pieces: int  # [row, query head, segment]
    out: int
    out_stride: int
    out_blocks: int
    quantise: int


@helper
def chunk_address(task: Heads, sequence: int, head: int, chunk: int) -> int:
    chunk_bytes = 2 * CHUNK * task.padded_dim * task.value_bytes
    return task.cache + (sequence * task.kv_heads + head) * task.head_bytes + chunk * chunk_bytes


@helper
def visible_chunks(task: Heads, position: int) -> tuple[int, int, int]:
    """(first chunk, last chunk, segments that they are split into)"""
    first, last = max(position + 1 - task.window, 0) // CHUNK, position // CHUNK + 1
    return first, last, min(task.segments, last - first)


@helper
def query_address(task: Heads, index: int, head: int, member: int) -> int:
    slot = (index * task.kv_heads + head) * (task.group + 2) + member
    return task.queries + slot * task.padded_dim * F32


@helper
def piece_address(task: Heads, index: int, query_head: int, segment: int) -> int:
    slot = (index * task.kv_heads * task.group + query_head) * task.segments + segment
    return task.pieces + slot * (STATE_BYTES + task.padded_dim * F32)


@helper
def _squares(task: Heads, qkv: int, heads: tuple[int, int], members: tuple[int, int]) -> float:
    """The mean square over some members (queries, then the key) of some KV heads."""
    total, count = splat(F32x32, 0.0), (members[1] - members[0]) * task.head_dim
    for head in range(heads[0], heads[1]):
        at = qkv + head * task.qkv_head_bytes + members[0] * task.head_dim * F32
        for start in range(0, count, 32):
            values = keep_lanes(load(F32x32, at + F32 * start), 0, count - start, 0.0)
            total = fma(values, values, total)
    return lane_sum(total) / (count * (heads[1] - heads[0]))


@helper
def _prepare_head(task: Heads, index: int, head: int, member: int, norm: float) -> None:
    """Copy one query, key or value out of qkv: scaled, with its gain, and padded with zeros."""
    dim = task.head_dim
    source = task.qkv + index * task.qkv_stride + head * task.qkv_head_bytes + member * dim * F32
    gain = task.query_gain if member < task.group else task.key_gain if member == task.group else 0
    if gain and task.norm_all_heads:
        gain += (head * task.group + member if member < task.group else head) * dim * F32
    scale = norm / math.sqrt(dim) if member < task.group else norm
    for start in range(0, dim, 32):
        values = load(F32x32, source + F32 * start) * scale
        if gain:
            values = values * load(F32x32, gain + F32 * start)
        target = query_address(task, index, head, member) + F32 * start
        store(target, keep_lanes(values, 0, dim - start, 0.0))


@helper
def _rotate(task: Heads, at: int, position: int) -> None:
    pairs = task.rope_pairs
    x, turn = floats(at), floats(task.rope + 2 * pairs * position * F32)
    whole = pairs // 32 * 32
    for i in range(0, F32 * whole, 32 * F32):
        angles, other = task.rope + 2 * pairs * position * F32 + i, F32 * pairs
        cos, sin = load(F32x32, angles), load(F32x32, angles + other)
        a, b = load(F32x32, at + i), load(F32x32, at + other + i)
        store(at + i, a * cos - b * sin)
        store(at + other + i, b * cos + a * sin)
    for i in range(whole, pairs):
        first, second = x[i], x[pairs + i]
        x[i] = first * turn[i] - second * turn[pairs + i]
        x[pairs + i] = second * turn[i] + first * turn[pairs + i]


@helper
def _remember(task: Heads, index: int, head: int, row: Row) -> None:
    chunk = chunk_address(task, row.sequence, head, row.position // CHUNK)
    size, within = task.value_bytes, row.position % CHUNK
    for start in range(0, task.padded_dim, 32):
        key = load(F32x32, query_address(task, index, head, task.group) + F32 * start)
        value = load(F32x32, query_address(task, index, head, task.group + 1) + F32 * start)
        key_at = chunk + (start * CHUNK + within) * size
        value_at = chunk + ((CHUNK + within) * task.padded_dim + start) * size
        if size == F32:
            scatter(key_at, CHUNK * size, key)
            store(value_at, value)
        else:
            scatter(key_at, CHUNK * size, to_halves(key))
            store(value_at, to_halves(value))


def place(address: int, shard: int, shards: int, upcoming: int) -> int:
    """Norm and rotate the queries and the key, and add the key and the value to the cache."""
    task = read(Heads, address)
    first, last = shard_rows(task.step, 0, shard, shards)
    group = task.group
    for index in range(first, last):
        row, qkv = row_at(task.step, index), task.qkv + index * task.qkv_stride
        queries = keys = 0.0
        if task.norm_all_heads:
            queries = _squares(task, qkv, (0, task.kv_heads), (0, group))
            keys = _squares(task, qkv, (0, task.kv_heads), (group, group + 1))
        for head in range(task.first_head, task.last_head):
            for member in range(group + 2):
                norm = 1.0
                if task.query_gain and member <= group:
                    squares = queries if member < group else keys
                    if not task.norm_all_heads:
                        squares = _squares(task, qkv, (head, head + 1), (member, member + 1))
                    norm = 1 / math.sqrt(squares + task.eps)
                _prepare_head(task, index, head, member, norm)
                if member <= group:
                    _rotate(task, query_address(task, index, head, member), row.position)
            _remember(task, index, head, row)
    return 0


@helper
def _f16x64(at: int) -> Vec:
    return from_halves(load(I16x64, at))


@helper
def _f16x32(at: int) -> Vec:
    return from_halves(load(I16x32, at))


@helper
def _f32x64(at: int) -> Vec:
    return load(F32x64, at)


@helper
def _f32x32(at: int) -> Vec:
    return load(F32x32, at)


@helper
def _softmax_step(piece: int, scores: Vec, start: int, stop: int, weights: int) -> float:
    """Store this chunk's weights, and return the factor by which all earlier ones shrink."""
    state = floats(piece)
    best = max(state[0], lane_max(keep_lanes(scores, start, stop, _NO_SCORE)))
    values = keep_lanes(exp(scores - best), start, stop, 0.0)
    store(weights, values)
    shrink = math.exp(state[0] - best) if best > state[0] else 1.0
    state[0], state[1] = best, state[1] * shrink + lane_sum(values)
    return shrink


@functools.cache
def scan_kernel(value_bytes: int) -> Kernel:
    wide: Any = _f32x64 if value_bytes == F32 else _f16x64
    narrow: Any = _f32x32 if value_bytes == F32 else _f16x32

    def scan(address: int, shard: int, shards: int, upcoming: int) -> int:
        task = read(Heads, address)
        rows, weights, dim = read(Step, task.step).rows, scratch(), task.padded_dim
        half_bytes = CHUNK * dim * value_bytes  # the keys of a chunk, or its values
        by_rows = rows >= shards  # later rows see more, so rows are dealt out in turn
        for index in range(shard if by_rows else 0, rows, shards if by_rows else 1):
            row = row_at(task.step, index)
            first, last, segments = visible_chunks(task, row.position)
            low, high = task.first_head * segments, task.last_head * segments
            if not by_rows:
                low, high = share(low, high, shard, shards)
            for unit in range(low, high):
                head, segment = unit // segments, unit % segments
                begin, end = share(first, last, segment, segments)
                for chunk in range(begin, end):
                    keys = chunk_address(task, row.sequence, head, chunk)
                    start = max(row.position + 1 - task.window - chunk * CHUNK, 0)
                    stop = min(row.position + 1 - chunk * CHUNK, CHUNK)
                    for member in range(task.group):
                        piece = piece_address(task, index, head * task.group + member, segment)
                        if chunk == begin:
                            floats(piece)[0], floats(piece)[1] = _NO_SCORE, 0
                            for at in range(STATE_BYTES, STATE_BYTES + dim * F32, 32 * F32):
                                store(piece + at, splat(F32x32, 0.0))
                        # The next chunk is asked for a little at a time, all through this one.
                        pace = 2 * CHUNK * value_bytes // task.group
                        ahead = keys + half_bytes + half_bytes * (task.group > 1) + member * pace * dim
                        query = floats(query_address(task, index, head, member))
                        scores = splat(F32x64, 0.0)
                        for d in range(task.head_dim):
                            prefetch(ahead + d * pace // 2)
                            prefetch(ahead + d * pace // 2 + 64)
                            scores = fma(wide(keys + d * CHUNK * value_bytes), query[d], scores)
                        shrink = _softmax_step(piece, scores, start, stop, weights)
                        ahead += dim * pace // 2
                        for d in range(0, dim, 64):
                            values, out = keys + half_bytes + d * value_bytes, piece + STATE_BYTES + d * F32
                            if d + 64 <= dim:
                                total = load(F32x64, out) * shrink
                                for p in range(start, stop):
                                    prefetch(ahead + (d + p) * pace // 2)
                                    prefetch(ahead + (d + p) * pace // 2 + 64)
                                    total = fma(wide(values + p * dim * value_bytes), floats(weights)[p], total)
                                store(out, total)
                            else:
                                rest = load(F32x32, out) * shrink
                                for p in range(start, stop):
                                    rest = fma(narrow(values + p * dim * value_bytes), floats(weights)[p], rest)
                                store(out, rest)
        return 0

    return named(scan, str(value_bytes))


def merge(address: int, shard: int, shards: int, upcoming: int) -> int:
    """Put each head's pieces on one scale, add them, and store the output projection's input."""
    task = read(Heads, address)
    first, last = shard_rows(task.step, 0, shard, shards)
    factors, dim = floats(scratch()), task.head_dim
    for index in range(first, last):
        _, _, segments = visible_chunks(task, row_at(task.step, index).position)
        out = task.out + index * task.out_stride
        for head in range(task.first_head * task.group, task.last_head * task.group):
            best, total = _NO_SCORE, 0.0
            for segment in range(segments):
                best = max(best, floats(piece_address(task, index, head, segment))[0])
            for segment in range(segments):
                state = floats(piece_address(task, index, head, segment))
                factors[segment] = math.exp(state[0] - best) if state[0] < best else 1.0
                total += factors[segment] * state[1]
            for start in range(0, dim, 32):
                values = splat(F32x32, 0.0)
                for segment in range(segments):
                    piece = piece_address(task, index, head, segment) + STATE_BYTES
                    values = fma(load(F32x32, piece + F32 * start), factors[segment], values)
                # Lanes past head_dim are zeros, and the next head overwrites them.
                store(out + F32 * (head * dim + start), values * (1 / total))
        if task.quantise:
            first_value, last_value = task.first_head * task.group * dim, task.last_head * task.group * dim
            for block in range(first_value // 32, (last_value + 31) // 32):
                store_block(out, task.out_blocks, block, load(F32x32, out + 128 * block), 1)
    return 0
