"""The KV cache and attention's other buffers: where everything is, and how a token gets in.

Each KV head's cache is a run of chunks of 64 positions. A chunk holds its keys as [dimension,
position], so that a vector of keys gives a vector of scores, and then its values as [position,
dimension].

For comparison there is the usual strided layout too, in which heads take turns at each position.
"""

import math
from typing import NamedTuple

from cflow.kernels.step import F32, StepToken, shard_tokens, token_at
from cflow.simd.system import floats, read
from cflow.simd.vector import (
    F32x32,
    fma,
    helper,
    keep_lanes,
    lane_sum,
    load,
    scatter,
    splat,
    store,
    to_halves,
)

Strided = tuple[int, int]  # (address, bytes from one to the next)
CHUNK = 64
STATE_BYTES = 64  # a piece is its largest score and its sum of weights, then its weighted values


class Heads(NamedTuple):
    """The operands of attention's three tasks: place, attend and merge."""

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
    score_divisor: float  # usually sqrt(head_dim). The queries are divided by it
    rope: int  # for each position: cosines, then sines
    rope_pairs: int
    queries: int  # [token, KV head, group + 2, padded_dim]: rotated queries, key and value
    cache: int
    value_bytes: int
    head_bytes: int  # of one KV head's cache, for one sequence
    strided: int
    window: int
    segments: int  # at most
    pieces: int  # [token, query head, segment]
    out: int
    out_stride: int
    out_blocks: int
    quantise: int


@helper
def chunk_parts(task: Heads, sequence: int, head: int, chunk: int) -> tuple[Strided, Strided]:
    """Where a chunk's keys start and the stride of a dimension; its values, and that of a
    position."""
    key_row, value_row = CHUNK * task.value_bytes, task.padded_dim * task.value_bytes
    woven, turn = (task.kv_heads, head) if task.strided else (1, 0)
    half_bytes = woven * CHUNK * value_row
    first_head = sequence * task.kv_heads + head - turn
    start = task.cache + first_head * task.head_bytes + 2 * chunk * half_bytes
    keys = start + turn * key_row, woven * key_row
    values = start + half_bytes + turn * value_row, woven * value_row
    return keys, values


@helper
def visible_chunks(task: Heads, position: int) -> tuple[int, int, int]:
    """(first chunk, last chunk, segments that they are split into)"""
    first = max(position + 1 - task.window, 0) // CHUNK
    last = position // CHUNK + 1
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
    total = splat(F32x32, 0.0)
    count = (members[1] - members[0]) * task.head_dim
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
    gain = 0  # a value has none
    if member <= task.group:
        gain = task.query_gain if member < task.group else task.key_gain
    if gain and task.norm_all_heads:
        gain += (head * task.group + member if member < task.group else head) * dim * F32
    scale = norm / task.score_divisor if member < task.group else norm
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
def _remember(task: Heads, index: int, head: int, token: StepToken) -> None:
    keys, values = chunk_parts(task, token.sequence, head, token.position // CHUNK)
    size, within = task.value_bytes, token.position % CHUNK
    for start in range(0, task.padded_dim, 32):
        key = load(F32x32, query_address(task, index, head, task.group) + F32 * start)
        value = load(F32x32, query_address(task, index, head, task.group + 1) + F32 * start)
        key_at = keys[0] + start * keys[1] + within * size
        value_at = values[0] + within * values[1] + start * size
        if size == F32:
            scatter(key_at, keys[1], key)
            store(value_at, value)
        else:
            scatter(key_at, keys[1], to_halves(key))
            store(value_at, to_halves(value))


def place(address: int, shard: int, shards: int, upcoming: int) -> int:
    """Norm and rotate the queries and the key, and add the key and the value to the cache."""
    task = read(Heads, address)
    first, last = shard_tokens(task.step, 0, shard, shards)
    group = task.group
    for index in range(first, last):
        token, qkv = token_at(task.step, index), task.qkv + index * task.qkv_stride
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
                    _rotate(task, query_address(task, index, head, member), token.position)
            _remember(task, index, head, token)
    return 0
