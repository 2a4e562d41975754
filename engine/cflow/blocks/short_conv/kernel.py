"""The element-wise part of a short convolution. A shard is some channels, token by token."""

from typing import NamedTuple

from cflow.kernels.step import F32, Step, StepToken, share, store_block, token_at
from cflow.simd.system import read
from cflow.simd.vector import F32x32, fma, helper, keep_lanes, load, splat, store


class GatedConvolution(NamedTuple):
    """The operands of `gate_and_convolve`."""

    step: int
    channels: int
    taps: int
    expanded: int  # for each token: B, then C, then u
    expanded_stride: int
    table: int  # [tap, channel]; the last tap weighs the newest position
    bias: int  # or 0
    rings: int  # [sequence, position % kept_positions, channel] of B * u
    kept_positions: int
    position_bytes: int
    out: int
    out_stride: int
    quantise: int


@helper
def ring_address(task: GatedConvolution, token: StepToken, ago: int) -> int:
    """Where B * u is kept for the position that is so many before the token's."""
    place = token.slot * task.kept_positions + (token.position - ago) % task.kept_positions
    return task.rings + place * task.position_bytes


def gate_and_convolve(address: int, shard: int, shards: int, upcoming: int) -> int:
    """out = C * (bias + Σ table[taps - 1 - ago] * (B * u)[position - ago])"""
    task = read(GatedConvolution, address)
    blocks, row_bytes = (task.channels + 31) // 32, F32 * task.channels
    first, last = share(0, blocks, shard, shards)
    for index in range(read(Step, task.step).tokens):
        token, b = token_at(task.step, index), task.expanded + index * task.expanded_stride
        c, u = b + row_bytes, b + 2 * row_bytes
        for block in range(first, last):
            at = 32 * F32 * block
            store(ring_address(task, token, 0) + at, load(F32x32, b + at) * load(F32x32, u + at))
            total = load(F32x32, task.bias + at) if task.bias else splat(F32x32, 0.0)
            for ago in range(min(task.taps, token.position + 1)):
                tap = load(F32x32, task.table + (task.taps - 1 - ago) * row_bytes + at)
                total = fma(load(F32x32, ring_address(task, token, ago) + at), tap, total)
            # The last block's loads may run past the channels, and the padding must be zeros.
            y = keep_lanes(total * load(F32x32, c + at), 0, task.channels - 32 * block, 0.0)
            store_block(task.out + index * task.out_stride, blocks, block, y, task.quantise)
    return 0
