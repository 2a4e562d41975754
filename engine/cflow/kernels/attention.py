"""Attention over the KV cache: `attend`, with an online softmax, and a `merge` of its pieces.

`attend` reads a head's chunks front to back, once for all of its query heads. So that a few KV
heads can keep many workers busy, the chunks are split into segments, and each gives a piece. The
split depends only on the position, never on the workers, so it cannot change a logit.
"""

import functools
import math

from cflow.kernels.kv_cache import (
    CHUNK,
    STATE_BYTES,
    Heads,
    Strided,
    chunk_parts,
    piece_address,
    query_address,
    visible_chunks,
)
from cflow.kernels.panels import Kernel, named
from cflow.kernels.step import F32, Step, StepToken, shard_tokens, share, store_block, token_at
from cflow.simd.jit import target_features
from cflow.simd.maths import exp
from cflow.simd.system import floats, prefetch, read, scratch
from cflow.simd.vector import (
    F32x16,
    F32x32,
    F32x64,
    I16x16,
    I16x32,
    Vec,
    fma,
    from_halves,
    helper,
    keep_lanes,
    lane_max,
    lane_sum,
    load,
    splat,
    store,
)

_NO_SCORE = -1e30
# Only AVX-512 has the registers for 32 running sums of more than two queries.
_QUERIES_AT_32_LANES = 4 if "avx512f" in target_features() else 2


@helper
def _add_weighted(
    totals: Strided,
    factors: Strided,
    cached: Strided,
    span: tuple[int, int],
    shape: tuple[int, int],
    ahead: int,
) -> None:
    """totals[q] += Σ factors[q][i] * cached[i], over i in span, for 32 lanes and a few queries q.

    Both of attention's products have this form. For scores, the factors are a query and the rows
    are dimensions of keys. For the output, they are the softmax's weights and rows of values.
    `shape` is a compile-time constant, so the branches on it vanish.
    """
    value_bytes, queries = shape
    if queries <= _QUERIES_AT_32_LANES:
        _add_lanes(F32x32, I16x32, totals, factors, cached, span, shape, ahead)
        return
    for lane in range(0, 32, 16):
        part = totals[0] + lane * F32, totals[1]
        rows = cached[0] + lane * value_bytes, cached[1]
        _add_lanes(F32x16, I16x16, part, factors, rows, span, shape, ahead)


@helper
def _add_lanes(
    sums: Vec,
    halves: Vec,
    totals: Strided,
    factors: Strided,
    cached: Strided,
    span: tuple[int, int],
    shape: tuple[int, int],
    ahead: int,
) -> None:
    """`sums` and `halves` are the types of a vector of floats, and of as many cached fp16."""
    value_bytes, queries = shape
    total_at, total_stride = totals
    factor_at, factor_stride = factors
    a = b = c = d = load(sums, total_at)
    b = load(sums, total_at + total_stride) if queries > 1 else b
    c = load(sums, total_at + 2 * total_stride) if queries > 2 else c
    d = load(sums, total_at + 3 * total_stride) if queries > 3 else d
    for i in range(span[0], span[1]):
        at = cached[0] + i * cached[1]
        prefetch(at + ahead, 32 * value_bytes)
        row = load(sums, at) if value_bytes == F32 else from_halves(load(halves, at))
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


@helper
def _softmax_step(
    task: Heads, piece: int, scores_at: int, span: tuple[int, int], first: bool
) -> None:
    """Turn a chunk's scores into weights. A new largest score shrinks all that came before."""
    state, scores = floats(piece), load(F32x64, scores_at)
    best = lane_max(keep_lanes(scores, span[0], span[1], _NO_SCORE))
    if first or best > state[0]:
        shrink = 0.0 if first else math.exp(state[0] - best)
        for at in range(piece + STATE_BYTES, piece + STATE_BYTES + F32 * task.padded_dim, 32 * F32):
            store(at, splat(F32x32, 0.0) if first else load(F32x32, at) * shrink)
        state[0], state[1] = best, 0.0 if first else state[1] * shrink
    weights = keep_lanes(exp(scores - state[0]), span[0], span[1], 0.0)
    store(scores_at, weights)
    state[1] += lane_sum(weights)


@helper
def _attend_segment(
    task: Heads, index: int, token: StepToken, head: int, segment: int, shape: tuple[int, int]
) -> None:
    (value_bytes, queries), scores, dim = shape, scratch(), task.padded_dim
    first, last, segments = visible_chunks(task, token.position)
    begin, end = share(first, last, segment, segments)
    piece_stride = piece_address(task, 0, 1, 0) - task.pieces
    for chunk in range(begin, end):
        keys, values = chunk_parts(task, token.sequence, head, chunk)
        following = (head, chunk + 1) if chunk + 1 < last else (head + 1, first)
        ahead = chunk_parts(task, token.sequence, following[0], following[1])[0][0] - keys[0]
        seen = token.position + 1 - chunk * CHUNK
        span = max(seen - task.window, 0), min(seen, CHUNK)
        for member in range(0, task.group, queries):
            query = query_address(task, index, head, member), F32 * dim
            piece = piece_address(task, index, head * task.group + member, segment)
            for q in range(queries):
                store(scores + q * CHUNK * F32, splat(F32x64, 0.0))
            for lane in range(0, span[1], 32):
                cached = keys[0] + lane * value_bytes, keys[1]
                _add_weighted(
                    (scores + lane * F32, CHUNK * F32),
                    query,
                    cached,
                    (0, task.head_dim),
                    shape,
                    ahead,
                )
            for q in range(queries):
                _softmax_step(
                    task, piece + q * piece_stride, scores + q * CHUNK * F32, span, chunk == begin
                )
            for lane in range(0, dim, 32):
                totals = piece + STATE_BYTES + lane * F32, piece_stride
                cached = values[0] + lane * value_bytes, values[1]
                _add_weighted(totals, (scores, CHUNK * F32), cached, span, shape, ahead)


@helper
def shard_units(
    task: Heads, position: int, tokens: int, shard: int, shards: int
) -> tuple[int, int, int]:
    """(segments, first unit, last unit) of one token, where a unit is a head's segment. With enough
    tokens to go round, a shard takes whole tokens instead, in turn, since later tokens see more."""
    segments = visible_chunks(task, position)[2]
    low, high = task.first_head * segments, task.last_head * segments
    if tokens < shards:
        low, high = share(low, high, shard, shards)
    return segments, low, high


def attend_kernel(value_bytes: int, group: int) -> Kernel:
    """Up to four query heads share each load of a key or a value."""
    return _attend_kernel(value_bytes, next(count for count in (4, 3, 2, 1) if group % count == 0))


@functools.cache
def _attend_kernel(value_bytes: int, queries: int) -> Kernel:
    def attend(address: int, shard: int, shards: int, upcoming: int) -> int:
        task = read(Heads, address)
        tokens = read(Step, task.step).tokens
        for index in range(
            shard if tokens >= shards else 0, tokens, shards if tokens >= shards else 1
        ):
            token = token_at(task.step, index)
            segments, low, high = shard_units(task, token.position, tokens, shard, shards)
            for unit in range(low, high):
                _attend_segment(
                    task, index, token, unit // segments, unit % segments, (value_bytes, queries)
                )
        return 0

    return named(attend, str(value_bytes), str(queries))


def merge(address: int, shard: int, shards: int, upcoming: int) -> int:
    """Put each head's pieces on one scale, add them, and store the output projection's input."""
    task = read(Heads, address)
    first, last = shard_tokens(task.step, 0, shard, shards)
    factors, dim = floats(scratch()), task.head_dim
    for index in range(first, last):
        _, _, segments = visible_chunks(task, token_at(task.step, index).position)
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
            first_value = task.first_head * task.group * dim
            last_value = task.last_head * task.group * dim
            for block in range(first_value // 32, (last_value + 31) // 32):
                store_block(
                    out, task.out_blocks, block, load(F32x32, out + 128 * block), task.quantise
                )
    return 0
