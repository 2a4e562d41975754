"""Attention over the KV cache: `attend`, with an online softmax, and a `merge` of its pieces.

`attend` reads a head's chunks front to back, once for all of its query heads and for all the
neighbouring tokens of a step. So that a few KV heads can keep many workers busy, the chunks are
split into segments, and each gives a piece. The split depends only on the position, never on the
workers or on the step's other tokens, so it cannot change a logit.
"""

import functools
import math
from collections.abc import Callable

from cflow.blocks.attention.kv_cache import (
    CHUNK,
    INT8_BYTES,
    STATE_BYTES,
    Heads,
    Strided,
    chunk_parts,
    own_tokens,
    piece_address,
    query_address,
    shard_part,
    unchanged,
    unread_keys,
    visible_chunks,
)
from cflow.blocks.attention.kv_int8 import key_scores
from cflow.kernels.step import F32, share, store_block, token_at
from cflow.simd.hadamard import hadamard
from cflow.simd.jit import Kernel, named, target_features
from cflow.simd.maths import exp
from cflow.simd.system import call, floats, prefetch, read, scratch
from cflow.simd.vector import (
    F32x16,
    F32x32,
    F32x64,
    I8x16,
    I8x32,
    I8x64,
    I16x16,
    I16x32,
    I16x64,
    Vec,
    first_lane,
    fma,
    from_halves,
    helper,
    keep_lanes,
    lane_max,
    lane_sum,
    load,
    splat,
    store,
    to_floats,
)

_NO_SCORE = -1e30
# How many running sums stay in registers, beside the values that are being multiplied.
_RUNNING_SUMS = 256 if "avx512f" in target_features() else 64
_VECTORS = {  # by the bytes of a value, and by the lanes
    F32: {16: F32x16, 32: F32x32, 64: F32x64},
    2: {16: I16x16, 32: I16x32, 64: I16x64},
    INT8_BYTES: {16: I8x16, 32: I8x32, 64: I8x64},
}


def _weighted_sum(value_bytes: int, queries: int, lanes: int) -> Callable[..., None]:
    sums, stored = _VECTORS[F32][lanes], _VECTORS[value_bytes][lanes]
    widen = {F32: unchanged, 2: from_halves, INT8_BYTES: to_floats}[value_bytes]

    @helper
    def add_weighted(
        totals: Strided,
        factors: Strided,
        cached: Strided,
        span: tuple[int, int],
        from_zero: bool,
        ahead: Strided,
    ) -> None:
        """totals[q] += Σ factors[q][i] * cached[i], over i in span, for a few queries q.

        Both of attention's products have this form. For scores, the factors are a query and the
        rows are dimensions of keys. For the output, they are the softmax's weights and rows of
        values. `queries` is a constant to the compiler, so the branches on it vanish.
        `ahead` is what to prefetch meanwhile.
        """
        total_at, total_stride = totals
        factor_at, factor_stride = factors
        a = b = c = d = splat(sums, 0.0)
        if not from_zero:
            a = load(sums, total_at)
            b = load(sums, total_at + total_stride) if queries > 1 else b
            c = load(sums, total_at + 2 * total_stride) if queries > 2 else c
            d = load(sums, total_at + 3 * total_stride) if queries > 3 else d
        for i in range(span[0], span[1]):
            prefetch(ahead[0] + i * ahead[1], lanes * value_bytes)
            row = widen(load(stored, cached[0] + i * cached[1]))
            a = fma(row, floats(factor_at)[i], a)
            b = fma(row, floats(factor_at + factor_stride)[i], b) if queries > 1 else b
            c = fma(row, floats(factor_at + 2 * factor_stride)[i], c) if queries > 2 else c
            d = fma(row, floats(factor_at + 3 * factor_stride)[i], d) if queries > 3 else d
        store(total_at, a)
        if queries > 1:
            store(total_at + total_stride, b)
        if queries > 2:
            store(total_at + 2 * total_stride, c)
        if queries > 3:
            store(total_at + 3 * total_stride, d)

    return add_weighted


@helper
def _softmax_step(piece: int, dim: int, scores: Vec, span: tuple[int, int], first: bool) -> Vec:
    """Turn a chunk's scores into weights. A new largest score shrinks all that came before.

    Where the largest stays, the factor is 1. That costs less than a mispredicted branch.
    """
    state = floats(piece)
    best = lane_max(keep_lanes(scores, span[0], span[1], _NO_SCORE))
    if not first:
        best = max(best, state[0])
    weights = keep_lanes(exp(scores - best), span[0], span[1], 0.0)
    total = lane_sum(weights)
    if not first:
        shrink = exp(splat(F32x32, state[0] - best))
        for block in range(dim // 32):
            at = piece + STATE_BYTES + 32 * F32 * block
            store(at, load(F32x32, at) * shrink)
        total += state[1] * first_lane(shrink)
    state[0], state[1] = best, total
    return weights


@helper
def _end_of_run(task: Heads, start: int, tokens: int) -> int:
    """A run is neighbouring tokens of a step that see the same chunks of the same sequence."""
    leader, stop = token_at(task.step, start), start + 1
    first, last, _ = visible_chunks(task, leader.position)
    while stop < tokens:
        token = token_at(task.step, stop)
        seen = visible_chunks(task, token.position)
        if token.slot != leader.slot or seen[0] != first or seen[1] != last:
            break
        stop += 1
    return stop


def queries_together(group: int) -> int:
    """Up to four query heads share each load of a key or a value."""
    return max(count for count in (1, 2, 3, 4) if group % count == 0)


def lanes_together(group: int, padded_dim: int) -> int:
    """The more independent sums, the better they hide the latency of a multiply-add."""
    most = _RUNNING_SUMS // queries_together(group)
    return max(lanes for lanes in (16, 32, 64) if lanes <= most and padded_dim % lanes == 0)


def attend_kernel(value_bytes: int, group: int, padded_dim: int) -> Kernel:
    return _attend_kernel(value_bytes, queries_together(group), lanes_together(group, padded_dim))


@functools.cache
def _attend_kernel(value_bytes: int, queries: int, lanes: int) -> Kernel:
    add_weighted = _weighted_sum(value_bytes, queries, lanes)

    @helper
    def attend_segment(task: Heads, indices: tuple[int, int], head: int, segment: int) -> None:
        """Attend over one segment, for tokens that take turns at each chunk while it is in L1."""
        scores, dim = scratch(), task.padded_dim  # the scores are [query, position in the chunk]
        leader = token_at(task.step, indices[0])
        first, last, segments = visible_chunks(task, leader.position)
        begin, end = share(first, last, segment, segments)
        piece_stride = piece_address(task, 0, 1, 0) - task.pieces
        sets = task.group // queries
        turns = sets * (indices[1] - indices[0])
        # The next chunk is prefetched front to back, at a pace that keeps memory busy through all
        # the turns. A strided chunk is not one run of bytes, so there each turn asks for all of it.
        pace = -(-lanes * value_bytes // turns)
        for chunk in range(begin, end):
            keys, values, scales = chunk_parts(task, leader.slot, head, chunk)
            following = (head, chunk + 1) if chunk + 1 < last else (head + 1, first)
            ahead = chunk_parts(task, leader.slot, following[0], following[1])[0][0] - keys[0]
            if value_bytes == INT8_BYTES:
                prefetch(scales[0] + ahead, F32 * CHUNK)
                prefetch(scales[1] + ahead, F32 * CHUNK)
            fetch = keys[0] + ahead
            for turn in range(turns):
                index, member = indices[0] + turn // sets, turn % sets * queries
                seen = token_at(task.step, index).position + 1 - chunk * CHUNK
                span = max(seen - task.window, 0), min(seen, CHUNK)
                query = query_address(task, index, head, member), F32 * dim
                piece = piece_address(task, index, head * task.group + member, segment)
                for lane in range(unread_keys(span[0], lanes, value_bytes), span[1], lanes):
                    at = keys[0] + lane * value_bytes
                    totals = scores + lane * F32, CHUNK * F32
                    coming = (at + ahead, keys[1]) if task.strided else (fetch, pace)
                    add_weighted(totals, query, (at, keys[1]), (0, task.head_dim), True, coming)
                    fetch += pace * dim
                for q in range(queries):
                    at = scores + q * CHUNK * F32
                    row = load(F32x64, at)
                    if value_bytes == INT8_BYTES:  # a key's scale moves out of its dot product
                        row = key_scores(row, load(F32x64, scales[0]))
                    row = _softmax_step(piece + q * piece_stride, dim, row, span, chunk == begin)
                    if value_bytes == INT8_BYTES:  # and a value's scale joins its weight
                        row = row * load(F32x64, scales[1])
                    store(at, row)
                for lane in range(0, dim, lanes):
                    at = values[0] + lane * value_bytes
                    totals = piece + STATE_BYTES + lane * F32, piece_stride
                    coming = (at + ahead, values[1]) if task.strided else (fetch, pace)
                    weights = scores, CHUNK * F32
                    add_weighted(totals, weights, (at, values[1]), span, chunk == begin, coming)
                    fetch += pace * CHUNK

    def attend(address: int, shard: int, shards: int, upcoming: int) -> int:
        """A unit is one segment of one head. Shards share out a run's (unit, token) pairs."""
        task = read(Heads, address)
        start, tokens = own_tokens(task, shard, shards)
        while start < tokens:
            count = _end_of_run(task, start, tokens) - start
            segments = visible_chunks(task, token_at(task.step, start).position)[2]
            # The shards take turns at the larger shares, which evens out a batch.
            low, high = shard_part(task, segments * count, (shard + start) % shards, shards)
            while low < high:
                unit, skipped = low // count, low % count
                taken = min(count - skipped, high - low)
                indices = start + skipped, start + skipped + taken
                attend_segment(task, indices, unit // segments, unit % segments)
                low += taken
            start += count
        if task.merge_kernel:  # while the pieces are still in this core's cache
            call(task.merge_kernel, (address, shard, shards, upcoming))
        return 0

    return named(attend, str(value_bytes), str(queries), str(lanes))


@helper
def _apply_gate(task: Heads, index: int, query_head: int, at: int) -> None:
    """Multiply one head's output by the sigmoid of its gates."""
    head, member = query_head // task.group, query_head % task.group
    gates = task.gate + index * task.qkv_stride + head * task.qkv_head_bytes
    gates += F32 * member * task.head_dim
    for offset in range(0, F32 * task.head_dim, F32 * 32):
        divisors = exp(load(F32x32, gates + offset) * -1.0) + 1.0
        store(at + offset, load(F32x32, at + offset) / divisors)


def merge(address: int, shard: int, shards: int, upcoming: int) -> int:
    """Put each head's pieces on one scale, add them, and store the output projection's input."""
    task = read(Heads, address)
    first, last = own_tokens(task, shard, shards)
    first_head, last_head = shard_part(task, task.group, shard, shards)  # of the queries
    factors, dim = floats(scratch()), task.head_dim
    for index in range(first, last):
        _, _, segments = visible_chunks(task, token_at(task.step, index).position)
        out = task.out + index * task.out_stride
        for head in range(first_head, last_head):
            best = sink = floats(task.sinks)[head] if task.sinks else _NO_SCORE
            for segment in range(segments):
                best = max(best, floats(piece_address(task, index, head, segment))[0])
            total = math.exp(sink - best) if task.sinks else 0.0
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
            if task.value_bytes == INT8_BYTES:  # whose values were rotated
                hadamard(out + F32 * head * dim, dim)
            if task.gate:
                _apply_gate(task, index, head, out + F32 * head * dim)
        if task.quantise:
            for block in range(first_head * dim // 32, (last_head * dim + 31) // 32):
                store_block(
                    out, task.out_blocks, block, load(F32x32, out + 128 * block), task.quantise
                )
    return 0
