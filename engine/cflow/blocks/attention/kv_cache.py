"""The KV cache and attention's other buffers: where everything is, and how a token gets in.

Each KV head's cache is a run of chunks of 64 positions. A chunk holds its keys as [dimension,
position], so that a vector of keys gives a vector of scores, and then its values as [position,
dimension]. In an 8-bit cache, each key and each value is int8 codes and one scale, and the 64
scales follow the codes. `kv_int8.py` says how they are chosen. With a window, the chunks form a
ring, and the place of a position is its number modulo the ring's length.

For comparison there is the usual strided layout too, in which heads take turns at each position.
"""

import functools
import math
from typing import NamedTuple

from cflow.blocks.attention import node
from cflow.blocks.attention.kv_int8 import largest_bits, scale_key, scale_value, to_codes
from cflow.kernels.step import F32, OVERFLOWED, shard_tokens, share, token_at
from cflow.simd.hadamard import hadamard
from cflow.simd.jit import Kernel, named
from cflow.simd.system import doubles, floats, longs, read
from cflow.simd.vector import (
    F32x32,
    Vec,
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
CHUNK = node.CHUNK
vector_bytes = helper(node.vector_bytes)
INT8_BYTES = 1
# A table of RoPE's angles for a whole long context would take hundreds of MB. Past this position,
# computing a row costs next to nothing beside attending.
TABLE_POSITIONS = 4096
_HALF_OVERFLOW_BITS = 0x477FF000  # of 65,520, the least float that float16 rounds to infinity
_INFINITY_BITS = 0x7F800000
STATE_BYTES = 64  # a piece is its largest score and its sum of weights, then its weighted values


class Heads(NamedTuple):
    """The operands of attention's three tasks: rope, attend and merge."""

    step: int
    outputs_only: int
    first_head: int  # the KV heads that this task covers
    last_head: int
    by_tokens: int  # whether its shards share out the tokens, and not the heads
    kv_heads: int
    group: int  # query heads for each KV head
    head_dim: int
    padded_dim: int  # a whole number of blocks
    qkv: int  # for each KV head: its queries, its key, its value
    qkv_stride: int
    qkv_head_bytes: int
    projected: int  # how many of those two it has: 2, or 1 if the key is the value too, or 0
    gate: int  # each KV head's output gates, with the strides of qkv; or 0
    sinks: int  # or 0
    query_gain: int  # or 0
    key_gain: int
    norm_all_heads: int
    value_norm: int
    eps: float
    query_growth: float
    query_growth_positions: int
    score_divisor: float  # usually sqrt(head_dim). The queries are divided by it
    rope: int  # for each of the first TABLE_POSITIONS: cosines, then sines
    late_rope: int  # [token, KV head]: room for such a row at a later position
    frequencies: int  # in float64, from which that row is computed
    rope_gain: float
    rope_pairs: int
    queries: int  # [token, KV head, group + 2, padded_dim]: rotated queries, key and value
    cache: int
    value_bytes: int
    head_bytes: int  # of one KV head's cache, for one sequence
    chunks: int  # in that cache
    strided: int
    window: int
    segments: int  # at most
    pieces: int  # [token, query head, segment]
    merge_kernel: int  # which `attend` calls on its own tokens; or 0, if merging is a task
    out: int
    out_stride: int
    out_blocks: int
    quantise: int


@helper
def chunk_parts(
    task: Heads, sequence: int, head: int, chunk: int
) -> tuple[Strided, Strided, tuple[int, int]]:
    """Where a chunk's keys start and the stride of a dimension; its values, and that of a
    position; and in an 8-bit cache, where the scales of the keys and of the values are."""
    key_row, value_row = CHUNK * task.value_bytes, task.padded_dim * task.value_bytes
    woven, turn = (task.kv_heads, head) if task.strided else (1, 0)
    half_bytes = woven * CHUNK * vector_bytes(task.padded_dim, task.value_bytes)
    first_head = sequence * task.kv_heads + head - turn
    start = task.cache + first_head * task.head_bytes + 2 * (chunk % task.chunks) * half_bytes
    keys = start + turn * key_row, woven * key_row
    values = start + half_bytes + turn * value_row, woven * value_row
    scales = start + CHUNK * (woven * value_row + turn * F32)
    return keys, values, (scales, scales + half_bytes)


@helper
def visible_chunks(task: Heads, position: int) -> tuple[int, int, int]:
    """(first chunk, last chunk, segments that they are split into)"""
    first = max(position + 1 - task.window, 0) // CHUNK
    last = position // CHUNK + 1
    return first, last, min(task.segments, last - first)


@helper
def unread_keys(unseen: int, lanes: int, value_bytes: int) -> int:
    """How many of a chunk's first keys `attend` passes over, if so many lie before the window. It
    takes `lanes` at a time, and an 8-bit chunk's first key is the anchor of the others."""
    return 0 if value_bytes == INT8_BYTES else unseen // lanes * lanes


@helper
def shard_part(task: Heads, each: int, shard: int, shards: int) -> tuple[int, int]:
    """The shard's part of the task's heads, where each KV head is cut into `each` units."""
    low, high = task.first_head * each, task.last_head * each
    return (low, high) if task.by_tokens else share(low, high, shard, shards)


@helper
def own_tokens(task: Heads, shard: int, shards: int) -> tuple[int, int]:
    first, last = shard_tokens(task.step, task.outputs_only, 0, 1)
    return share(first, last, shard, shards) if task.by_tokens else (first, last)


@helper
def query_address(task: Heads, index: int, head: int, member: int) -> int:
    vector = (index * task.kv_heads + head) * (task.group + 2) + member
    return task.queries + vector * task.padded_dim * F32


@helper
def piece_address(task: Heads, index: int, query_head: int, segment: int) -> int:
    vector = (index * task.kv_heads * task.group + query_head) * task.segments + segment
    return task.pieces + vector * (STATE_BYTES + task.padded_dim * F32)


@helper
def _squares(task: Heads, qkv: int, heads: tuple[int, int], members: tuple[int, int]) -> float:
    """The mean square over some members (queries, the key, the value) of some KV heads."""
    total = splat(F32x32, 0.0)
    count = (members[1] - members[0]) * task.head_dim
    for head in range(heads[0], heads[1]):
        at = qkv + head * task.qkv_head_bytes + members[0] * task.head_dim * F32
        for start in range(0, count, 32):
            values = keep_lanes(load(F32x32, at + F32 * start), 0, count - start, 0.0)
            total = fma(values, values, total)
    return lane_sum(total) / (count * (heads[1] - heads[0]))


@helper
def _gain(task: Heads, head: int, member: int) -> int:
    """Where the gain of a query's or a key's norm is."""
    is_query = member < task.group
    skipped = (head * task.group + member if is_query else head) * task.norm_all_heads
    return (task.query_gain if is_query else task.key_gain) + skipped * task.head_dim * F32


@helper
def _copy_scaled(source: int, target: int, dim: int, scale: float, gain: int) -> None:
    """Copy one query, key or value out of qkv, and pad it with zeros."""
    for start in range(0, dim, 32):
        values = load(F32x32, source + F32 * start) * scale
        if gain:
            values = values * load(F32x32, gain + F32 * start)
        store(target + F32 * start, keep_lanes(values, 0, dim - start, 0.0))


@helper
def angles_address(task: Heads, index: int, head: int, position: int) -> int:
    row_bytes = 2 * F32 * task.rope_pairs
    if position < TABLE_POSITIONS:
        return task.rope + position * row_bytes
    return task.late_rope + (index * task.kv_heads + head) * row_bytes


@helper
def _compute_angles(task: Heads, position: int, row: int) -> None:
    """One row of `Attention.rope_table`."""
    for pair in range(task.rope_pairs):
        angle = position * doubles(task.frequencies)[pair]
        floats(row)[pair] = task.rope_gain * math.cos(angle)
        floats(row)[task.rope_pairs + pair] = task.rope_gain * math.sin(angle)


@helper
def _rotate(at: int, angles: int, pairs: int) -> None:
    """Turn each pair (x[i], x[pairs + i]) by its angle."""
    other, whole = F32 * pairs, pairs // 32 * 32
    for i in range(0, F32 * whole, 32 * F32):
        cos, sin = load(F32x32, angles + i), load(F32x32, angles + other + i)
        a, b = load(F32x32, at + i), load(F32x32, at + other + i)
        store(at + i, a * cos - b * sin)
        store(at + other + i, b * cos + a * sin)
    x, turn = floats(at), floats(angles)
    for i in range(whole, pairs):
        first, second = x[i], x[pairs + i]
        x[i] = first * turn[i] - second * turn[pairs + i]
        x[pairs + i] = second * turn[i] + first * turn[pairs + i]


@helper
def unchanged(values: Vec) -> Vec:
    return values


@functools.cache
def place_kernel(value_bytes: int, normed: bool) -> Kernel:
    """The kernel of the rope task. `normed` says whether queries, keys or values have a norm."""
    narrow = {F32: unchanged, 2: to_halves, INT8_BYTES: to_codes}[value_bytes]

    @helper
    def remember(task: Heads, index: int, head: int) -> None:
        token, dim = token_at(task.step, index), task.padded_dim
        keys, values, scales = chunk_parts(task, token.slot, head, token.position // CHUNK)
        key, within = query_address(task, index, head, task.group), token.position % CHUNK
        value = key + F32 * dim
        if value_bytes == INT8_BYTES:
            scale_key(key, dim, scales[0] + F32 * within, within, keys)
            scale_value(value, dim, scales[1] + F32 * within)
        # An infinite key need not show in the logits: a score of -inf only hides its position.
        if value_bytes == 2 and _HALF_OVERFLOW_BITS <= largest_bits(key, 2 * dim) < _INFINITY_BITS:
            longs(task.step)[OVERFLOWED] = 1
        for start in range(0, dim, 32):
            key_at = keys[0] + start * keys[1] + within * value_bytes
            value_at = values[0] + within * values[1] + start * value_bytes
            scatter(key_at, keys[1], narrow(load(F32x32, key + F32 * start)))
            store(value_at, narrow(load(F32x32, value + F32 * start)))

    def place(address: int, shard: int, shards: int, upcoming: int) -> int:
        """Norm and rotate the queries and the key, and add the key and the value to the cache."""
        task = read(Heads, address)
        first, last = own_tokens(task, shard, shards)
        first_head, last_head = shard_part(task, 1, shard, shards)
        group, dim = task.group, task.head_dim
        for index in range(first, last):
            qkv = task.qkv + index * task.qkv_stride
            position, growth = token_at(task.step, index).position, 1.0
            angles = angles_address(task, index, first_head, position)
            if position >= TABLE_POSITIONS:
                _compute_angles(task, position, angles)
            if task.query_growth:
                growth += task.query_growth * math.log(1 + position // task.query_growth_positions)
            queries = keys = 0.0
            if normed and task.norm_all_heads:
                queries = _squares(task, qkv, (0, task.kv_heads), (0, group))
                if task.projected:
                    keys = _squares(task, qkv, (0, task.kv_heads), (group, group + 1))
            for head in range(first_head, last_head):
                for member in range(group + 2 if task.projected else group):
                    norm, gain, given = 1.0, 0, min(member, group + task.projected - 1)
                    if normed and (task.value_norm if member > group else task.query_gain):
                        squares = queries if member < group else keys
                        if member > group or not task.norm_all_heads:
                            squares = _squares(task, qkv, (head, head + 1), (given, given + 1))
                        norm = 1 / math.sqrt(squares + task.eps)
                        gain = _gain(task, head, member) if member <= group else 0
                    scale = norm / task.score_divisor * growth if member < group else norm
                    source = qkv + head * task.qkv_head_bytes + given * dim * F32
                    target = query_address(task, index, head, member)
                    _copy_scaled(source, target, dim, scale, gain)
                    if member <= group:
                        _rotate(target, angles, task.rope_pairs)
                    if value_bytes == INT8_BYTES:
                        hadamard(target, dim)
                if task.projected:
                    remember(task, index, head)
        return 0

    return named(place, str(value_bytes), "normed" if normed else "plain")
