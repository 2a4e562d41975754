"""The delta rule. A shard is some heads, and a head takes all the step's tokens in turn, so that
its matrix S stays in cache.

Written plainly, each token would read and write all of S, and no token could be taken back. So S
is written only once in every 16 positions, which make a *round*. In between, each token only notes
its *update*: its k, its δ and its α. With S₀ the matrix at the start of the round,

    S   = w₀ * S₀ + Σ w[j] * outer(k[j], δ[j])    over the round's updates j so far
    x S = w₀ * x S₀ + Σ w[j] * (x · k[j]) * δ[j]

where w[j] is the product of the α that come after j, and w₀ is that of them all. A token takes the
second line for x = k and for x = q, in one pass that only reads S₀. The round's last token also
*folds* the updates in, by the first line, which gives the next round's S₀.

Even and odd rounds each have their own S₀ and updates. So the round before is still whole, and a
sequence can go back into it at no cost. What a token computes depends only on its position, and
never on the size of its step.
"""

import math
from typing import NamedTuple

from cflow.blocks.delta_net.node import FOLD_POSITIONS, LENGTH_EPS
from cflow.kernels.step import F32, Step, share, store_block, token_at
from cflow.simd.maths import SILU, activate, exp, softplus
from cflow.simd.system import floats, read, scratch
from cflow.simd.vector import (
    F32x4,
    F32x16,
    F32x32,
    Vec,
    first_lane,
    fma,
    helper,
    keep_lanes,
    lane_sum,
    load,
    splat,
    store,
)

_BLOCK_BYTES = 32 * F32
_FORGOTTEN = 1e-18  # a smaller w counts as 0, since subnormal numbers slow the CPU down


class DeltaHeads(NamedTuple):
    """The operands of `delta_rule`."""

    step: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    alternate: int
    mixed: int  # for each token: all the queries, then the keys, then the values
    mixed_stride: int
    gates: int
    gates_stride: int
    controls: int  # for each token: each head's strength, then each head's decay
    controls_stride: int
    step_bias: int
    rate: int
    gain: int
    eps: float
    # The first sequence's, as [head, round % 2]. Each is S₀, as [32 columns, row, column], and then
    # the round's updates.
    rounds: int
    sequence_bytes: int
    matrix_bytes: int
    update_bytes: int
    delta_at: int  # within an update, which begins with k
    alpha_at: int
    out: int
    out_stride: int
    quantise: int


@helper
def round_address(task: DeltaHeads, slot: int, head: int, position: int) -> int:
    """Where the S₀ and the updates of that position's round are."""
    round_bytes = task.matrix_bytes + FOLD_POSITIONS * task.update_bytes
    place = 2 * head + position // FOLD_POSITIONS % 2
    return task.rounds + slot * task.sequence_bytes + place * round_bytes


@helper
def vectors_of(task: DeltaHeads, index: int, head: int) -> tuple[int, int, int]:
    """Where the q, the k and the v of a value head are, for one of the step's tokens."""
    group, keys = task.value_heads // task.key_heads, task.key_heads * task.key_dim
    key_head = head % task.key_heads if task.alternate else head // group
    mixed = task.mixed + index * task.mixed_stride
    q = mixed + F32 * key_head * task.key_dim
    return q, q + F32 * keys, mixed + F32 * (2 * keys + head * task.value_dim)


def delta_rule(address: int, shard: int, shards: int, upcoming: int) -> int:
    """out = rms_norm(q S / sqrt(key_dim)) * silu(gate), where S includes the token's own update."""
    task = read(DeltaHeads, address)
    tokens = read(Step, task.step).tokens
    first, last = share(0, task.value_heads, shard, shards)
    for head in range(first, last):
        for index in range(tokens):
            token = token_at(task.step, index)
            here = round_address(task, token.slot, head, token.position)
            has_matrix = token.position >= FOLD_POSITIONS  # the first round's S₀ is 0
            earlier = token.position % FOLD_POSITIONS
            _one_token(task, index, head, here, task.key_dim if has_matrix else 0, earlier)
            if earlier == FOLD_POSITIONS - 1:
                following = round_address(task, token.slot, head, token.position + 1)
                _fold(task, here, has_matrix, following)
    if task.quantise:
        blocks = (task.value_heads * task.value_dim + 31) // 32
        for index in range(tokens):
            out = task.out + index * task.out_stride
            for block in range(first * task.value_dim // 32, (last * task.value_dim + 31) // 32):
                values = load(F32x32, out + _BLOCK_BYTES * block)
                store_block(out, blocks, block, values, task.quantise)
    return 0


@helper
def _one_token(task: DeltaHeads, index: int, head: int, here: int, rows: int, earlier: int) -> None:
    """Note a token's update after the `earlier` ones of its round, and write its output."""
    q, given_k, v = vectors_of(task, index, head)
    updates = here + task.matrix_bytes
    k = updates + earlier * task.update_bytes
    k_scale = 1 / math.sqrt(_squares(given_k, task.key_dim) + LENGTH_EPS)
    for at in range(0, task.key_dim, 32):
        store(k + F32 * at, _first(given_k + F32 * at, task.key_dim - at) * k_scale)
    alpha, beta = _alpha_and_beta(task, index, head)
    floats(k + task.alpha_at)[0] = alpha

    k_shares = scratch()  # of each earlier δ in k S: w[j] * (k · k[j])
    q_shares, w = k_shares + F32 * FOLD_POSITIONS, _faded(1.0, alpha)
    for j in range(earlier - 1, -1, -1):
        update = updates + j * task.update_bytes
        with_k, with_q = _dots(update, k, q, task.key_dim)
        floats(k_shares)[j], floats(q_shares)[j] = w * with_k, w * with_q
        w = _faded(w, floats(update + task.alpha_at)[0])
    own_share = _dots(k, k, q, task.key_dim)[1]

    out = task.out + index * task.out_stride + F32 * head * task.value_dim
    q_scale = 1 / math.sqrt((_squares(q, task.key_dim) + LENGTH_EPS) * task.key_dim)
    zero = squares = splat(F32x32, 0.0)
    for column in range(0, task.value_dim, 32):
        at, strip = F32 * column, here + column // 32 * _strip_bytes(task)
        ks, qs = _add_rows(zero, zero, k, q, strip, rows, _BLOCK_BYTES)
        deltas = updates + task.delta_at + at
        ks, qs = _add_rows(ks * w, qs * w, k_shares, q_shares, deltas, earlier, task.update_bytes)
        delta = (_first(v + at, task.value_dim - column) - ks) * beta
        store(k + task.delta_at + at, delta)
        y = fma(delta, own_share, qs) * q_scale
        store(out + at, y)
        squares = fma(y, y, squares)

    scale = 1 / math.sqrt(lane_sum(squares) / task.value_dim + task.eps)
    gates = task.gates + index * task.gates_stride + F32 * head * task.value_dim
    for at in range(0, F32 * task.value_dim, _BLOCK_BYTES):
        normed = load(F32x32, out + at) * scale * load(F32x32, task.gain + at)
        store(out + at, normed * activate(SILU, load(F32x32, gates + at)))


@helper
def _add_rows(
    ks: Vec, qs: Vec, k: int, q: int, first: int, rows: int, stride: int
) -> tuple[Vec, Vec]:
    """ks + Σ k[i] * row i, and qs + Σ q[i] * row i, for 32 columns. This is the inner loop."""
    for i in range(rows):
        row = load(F32x32, first + i * stride)
        ks, qs = fma(row, floats(k)[i], ks), fma(row, floats(q)[i], qs)
    return ks, qs


@helper
def _fold(task: DeltaHeads, here: int, has_matrix: bool, following: int) -> None:
    """Write the following round's S₀, in pieces of 4 rows and 16 columns that stay in registers."""
    updates, weighted, zero = here + task.matrix_bytes, scratch(), splat(F32x16, 0.0)
    for column in range(0, (task.value_dim + 31) // 32 * 32, 16):
        w = 1.0
        for j in range(FOLD_POSITIONS - 1, -1, -1):
            update = updates + j * task.update_bytes
            store(weighted + 16 * F32 * j, load(F32x16, update + task.delta_at + F32 * column) * w)
            w = _faded(w, floats(update + task.alpha_at)[0])
        for row in range(0, task.key_dim, 4):
            at = column // 32 * _strip_bytes(task) + row * _BLOCK_BYTES + F32 * (column % 32)
            a = b = c = d = zero
            if has_matrix:
                a = load(F32x16, here + at) * w
                b = load(F32x16, here + at + _BLOCK_BYTES) * w
                c = load(F32x16, here + at + 2 * _BLOCK_BYTES) * w
                d = load(F32x16, here + at + 3 * _BLOCK_BYTES) * w
            for j in range(FOLD_POSITIONS):
                delta = load(F32x16, weighted + 16 * F32 * j)
                k = floats(updates + j * task.update_bytes + F32 * row)
                a, b = fma(delta, k[0], a), fma(delta, k[1], b)
                c, d = fma(delta, k[2], c), fma(delta, k[3], d)
            store(following + at, a)
            store(following + at + _BLOCK_BYTES, b)
            store(following + at + 2 * _BLOCK_BYTES, c)
            store(following + at + 3 * _BLOCK_BYTES, d)


@helper
def _strip_bytes(task: DeltaHeads) -> int:
    """The size of 32 columns of S₀, whose rows are padded to a multiple of 4."""
    return (task.key_dim + 3) // 4 * 4 * _BLOCK_BYTES


@helper
def _alpha_and_beta(task: DeltaHeads, index: int, head: int) -> tuple[float, float]:
    controls = floats(task.controls + index * task.controls_stride)
    decay = controls[task.value_heads + head] + floats(task.step_bias)[head]
    alpha = exp(softplus(splat(F32x4, decay)) * -abs(floats(task.rate)[head]))
    return first_lane(alpha), 1 / (1 + first_lane(exp(splat(F32x4, -controls[head]))))


@helper
def _faded(w: float, alpha: float) -> float:
    return 0.0 if w * alpha < _FORGOTTEN else w * alpha


@helper
def _first(address: int, count: int) -> Vec:
    """32 floats, of which all but the first `count` are replaced by 0."""
    return keep_lanes(load(F32x32, address), 0, count, 0.0)


@helper
def _squares(x: int, count: int) -> float:
    total = splat(F32x32, 0.0)
    for at in range(0, count, 32):
        values = _first(x + F32 * at, count - at)
        total = fma(values, values, total)
    return float(lane_sum(total))


@helper
def _dots(padded: int, k: int, q: int, count: int) -> tuple[float, float]:
    """The dot products with k and with q of a vector that is padded with zeros."""
    with_k = with_q = splat(F32x32, 0.0)
    for at in range(0, F32 * count, _BLOCK_BYTES):
        values = load(F32x32, padded + at)
        with_k = fma(values, load(F32x32, k + at), with_k)
        with_q = fma(values, load(F32x32, q + at), with_q)
    return lane_sum(with_k), lane_sum(with_q)
