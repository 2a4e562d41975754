"""The sum that updates the residual stream, fused with the norm that follows it."""

import math
from typing import NamedTuple

from cflow.kernels.step import F32, FLOATS, shard_tokens, store_block
from cflow.simd.system import floats, read
from cflow.simd.vector import F32x32, fma, helper, keep_lanes, lane_sum, load, splat, store

BLOCK_BYTES = 32 * F32


class AddNorm(NamedTuple):
    """total = scalar * scale * (a + b + c, each times its factor), if there is a `total`;
    out = out_scale * norm(total), if there is an `out`."""

    step: int
    outputs_only: int
    width: int
    stride: int  # of a, b, c and total
    a: int
    b: int  # or 0
    c: int  # or 0
    a_factor: float
    b_factor: float
    c_factor: float
    scale: float
    scalar: int  # the address of a learned factor, or 0
    total: int
    norm_width: int  # each run of so many values is normalised on its own
    gain: int = 0  # stays 0 for a block without a norm, whose input is only scaled and stored
    bias: int = 0  # a layer norm has one, and an RMS norm does not
    eps: float = 0.0
    out_scale: float = 0.0
    out: int = 0
    out_stride: int = 0
    quantise: int = FLOATS


@helper
def _normalise(task: AddNorm, x: int, out: int) -> None:
    """(x - mean) / sqrt(variance + eps) * gain + bias. An RMS norm takes the mean to be 0."""
    width = task.norm_width
    blocks, mean = (width + 31) // 32, 0.0
    if task.bias:
        total = splat(F32x32, 0.0)
        for block in range(blocks):
            total = total + load(F32x32, x + BLOCK_BYTES * block)
        mean = lane_sum(total) / width
    squares = splat(F32x32, 0.0)
    for block in range(blocks):
        centred = load(F32x32, x + BLOCK_BYTES * block) - mean
        centred = keep_lanes(centred, 0, width - 32 * block, 0.0)
        squares = fma(centred, centred, squares)
    scale = 1 / math.sqrt(lane_sum(squares) / width + task.eps)
    for block in range(blocks):
        at = BLOCK_BYTES * block
        values = load(F32x32, x + at)
        if task.gain:
            values = (values - mean) * scale * load(F32x32, task.gain + at)
        if task.bias:
            values = values + load(F32x32, task.bias + at)
        values = values * task.out_scale
        store(out + at, values)  # a router reads these, whatever the other matrices read
        if task.quantise:
            store_block(out, blocks, block, values, task.quantise)


def add_norm(address: int, shard: int, shards: int, upcoming: int) -> int:
    task = read(AddNorm, address)
    first, last = shard_tokens(task.step, task.outputs_only, shard, shards)
    scale = task.scale * floats(task.scalar)[0] if task.scalar else task.scale
    for index in range(first, last):
        offset = index * task.stride
        if task.total:
            for at in range(offset, offset + F32 * task.width, BLOCK_BYTES):
                total = load(F32x32, task.a + at) * task.a_factor
                if task.b:
                    total = fma(load(F32x32, task.b + at), task.b_factor, total)
                if task.c:
                    total = fma(load(F32x32, task.c + at), task.c_factor, total)
                store(task.total + at, total * scale)
        if task.out:
            # A run's last block may reach into the next run, which then overwrites it.
            x, out = (task.total or task.a) + offset, task.out + index * task.out_stride
            for at in range(0, F32 * task.width, F32 * task.norm_width):
                _normalise(task, x + at, out + at)
    return 0
