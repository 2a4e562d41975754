"""The causal convolution of any mixer that has one. A shard is some channels, token by token."""

from typing import NamedTuple

from cflow.kernels.step import F32, Step, share, store_block, token_at
from cflow.simd.maths import SILU, activate
from cflow.simd.system import read
from cflow.simd.vector import F32x32, fma, keep_lanes, load, splat, store


class Convolution(NamedTuple):
    """The operands of `convolve`."""

    step: int
    channels: int
    taps: int
    gated: int  # whether a token's input is B, then C, then u; and not just u
    x: int
    x_stride: int
    table: int  # [tap, channel]; the last tap weighs the newest position
    bias: int  # or 0
    ring: int  # the first sequence's, as [position % kept_positions, channel]
    sequence_bytes: int  # from one sequence's ring to the next one's
    kept_positions: int
    position_bytes: int
    out: int
    out_stride: int
    quantise: int


def convolve(address: int, shard: int, shards: int, upcoming: int) -> int:
    """out = silu(convolution(u)), or if it is gated, out = C * convolution(B * u), where

    convolution(u) = bias + Σ table[taps - 1 - ago] * u[position - ago]
    """
    task = read(Convolution, address)
    blocks, row_bytes = (task.channels + 31) // 32, F32 * task.channels
    ring_bytes = task.kept_positions * task.position_bytes
    first, last = share(0, blocks, shard, shards)
    for index in range(read(Step, task.step).tokens):
        token, x = token_at(task.step, index), task.x + index * task.x_stride
        ring, out = task.ring + token.slot * task.sequence_bytes, task.out + index * task.out_stride
        newest = token.position % task.kept_positions * task.position_bytes
        for block in range(first, last):
            at = 32 * F32 * block
            u = load(F32x32, x + at)
            store(ring + newest + at, u * load(F32x32, x + 2 * row_bytes + at) if task.gated else u)
            total = load(F32x32, task.bias + at) if task.bias else splat(F32x32, 0.0)
            place = newest
            for ago in range(min(task.taps, token.position + 1)):
                tap = load(F32x32, task.table + (task.taps - 1 - ago) * row_bytes + at)
                total = fma(load(F32x32, ring + place + at), tap, total)
                place = (place or ring_bytes) - task.position_bytes
            y = total * load(F32x32, x + row_bytes + at) if task.gated else activate(SILU, total)
            # The last block's loads may run past the channels, and the padding must be zeros.
            y = keep_lanes(y, 0, task.channels - 32 * block, 0.0)
            store(out + at, y)  # a recurrence reads these, whatever a matrix reads
            if task.quantise:
                store_block(out, blocks, block, y, task.quantise)
    return 0
