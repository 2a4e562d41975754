"""The recurrence of a Scan node. A shard is some channels, for every token in turn.

A sequence's state is kept block by block, as [block, state, 32 channels]. Position 0 starts it
afresh.
"""

from typing import NamedTuple

from cflow.kernels.step import F32, Step, share, store_block, token_at
from cflow.simd.maths import SILU, activate, exp, softplus
from cflow.simd.system import floats, read
from cflow.simd.vector import F32x32, fma, load, minimum, splat, store

_BLOCK_BYTES = 32 * F32


class Channels(NamedTuple):
    """The operands of `recur`."""

    step: int
    inner: int
    state: int
    rank: int
    expanded: int  # u before its convolution, then z
    expanded_stride: int
    selected: int  # r, then B, then C
    selected_stride: int
    u: int
    out: int
    out_stride: int  # of u too
    quantise: int
    states: int
    sequence_bytes: int
    step_weights: int
    step_bias: int
    rate: int
    skip: int


def recur(address: int, shard: int, shards: int, upcoming: int) -> int:
    """state = exp(-Δ * |rate|) * state + Δ * u * B;  out = (Σ C * state + skip * u) * silu(z)"""
    task = read(Channels, address)
    blocks, table_row = task.inner // 32, F32 * task.inner
    first, last = share(0, blocks, shard, shards)
    for index in range(read(Step, task.step).tokens):
        token = token_at(task.step, index)
        selected = floats(task.selected + index * task.selected_stride)
        for block in range(first, last):
            at = _BLOCK_BYTES * block
            states = task.states + token.slot * task.sequence_bytes + at * task.state
            delta = load(F32x32, task.step_bias + at)
            for r in range(task.rank):
                delta = fma(
                    load(F32x32, task.step_weights + r * table_row + at), selected[r], delta
                )
            delta = softplus(delta)
            u = load(F32x32, task.u + index * task.out_stride + at)
            drive, y = delta * u, load(F32x32, task.skip + at) * u
            for n in range(task.state):
                rate = load(F32x32, task.rate + n * table_row + at)
                kept = (
                    load(F32x32, states + _BLOCK_BYTES * n)
                    if token.position
                    else splat(F32x32, 0.0)
                )
                state = fma(
                    exp(delta * minimum(rate, rate * -1.0)), kept, drive * selected[task.rank + n]
                )
                store(states + _BLOCK_BYTES * n, state)
                y = fma(state, selected[task.rank + task.state + n], y)
            z = load(F32x32, task.expanded + index * task.expanded_stride + table_row + at)
            store_block(
                task.out + index * task.out_stride,
                blocks,
                block,
                y * activate(SILU, z),
                task.quantise,
            )
    return 0
