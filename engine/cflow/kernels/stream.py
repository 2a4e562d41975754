"""The small kernels on the residual stream: the embedding, and sums fused with norms."""

import math
from typing import NamedTuple

from cflow.kernels.matvec import tile_offset
from cflow.kernels.rows import F32, row_at, shard_rows, store_block
from cflow.simd.system import floats, octets, read
from cflow.simd.vector import (
    F32x32,
    I16x1,
    fma,
    from_halves,
    helper,
    keep_lanes,
    lane_sum,
    load,
    splat,
    store,
)

BLOCK_BYTES = 32 * F32


class Embed(NamedTuple):
    step: int
    table: int
    matrix_rows: int
    blocks: int
    block_bytes: int
    tile_rows: int
    tile_blocks: int
    panel_rows: int  # 8 in tiles, 1 in row-major
    out: int
    out_stride: int


@helper
def embedding_block(task: Embed, token: int, block: int) -> int:
    """Where the panel that holds `token`'s row keeps one block."""
    within = block % task.tile_blocks
    panel = tile_offset(task, token - token % task.panel_rows, block - within)
    return task.table + panel + within * task.panel_rows * task.block_bytes


def embed(address: int, shard: int, shards: int, upcoming: int) -> int:
    """Dequantise one row of the table, which a tied head reads as tiles."""
    task = read(Embed, address)
    first, last = shard_rows(task.step, 0, shard, shards)
    word_stride = 4 * task.panel_rows
    for index in range(first, last):
        token = row_at(task.step, index).token
        lane = token % task.panel_rows
        for block in range(task.blocks):
            at = embedding_block(task, token, block)
            out = floats(task.out + index * task.out_stride + BLOCK_BYTES * block)
            if task.block_bytes == BLOCK_BYTES:
                for j in range(32):
                    out[j] = floats(at + j * word_stride)[lane]
                continue
            scale = lane_sum(from_halves(load(I16x1, at + 2 * lane)))
            codes = octets(at + 2 * task.panel_rows + 4 * lane)
            for j in range(task.block_bytes - 2):
                code = codes[j // 4 * word_stride + j % 4]
                if task.block_bytes == 18:
                    out[j], out[j + 16] = scale * ((code & 15) - 8), scale * ((code >> 4 & 15) - 8)
                else:
                    out[j] = scale * code
    return 0


class AddNorm(NamedTuple):
    """total = scale * (a + b + c), if there is a `total`; out = norm(total), if there is an
    `out`."""

    step: int
    outputs_only: int
    width: int
    stride: int  # of a, b, c and total
    a: int
    b: int  # or 0
    c: int  # or 0
    scale: float
    total: int
    gain: int
    bias: int  # a layer norm has one; an RMS norm has 0
    eps: float
    out: int
    out_stride: int
    quantise: int


@helper
def _normalise(task: AddNorm, x: int, out: int) -> None:
    """(x - mean) / sqrt(variance + eps) * gain + bias. An RMS norm takes the mean to be 0."""
    blocks, mean = (task.width + 31) // 32, 0.0
    if task.bias:
        total = splat(F32x32, 0.0)
        for block in range(blocks):
            total = total + load(F32x32, x + BLOCK_BYTES * block)
        mean = lane_sum(total) / task.width
    squares = splat(F32x32, 0.0)
    for block in range(blocks):
        centred = load(F32x32, x + BLOCK_BYTES * block) - mean
        centred = keep_lanes(centred, 0, task.width - 32 * block, 0.0)
        squares = fma(centred, centred, squares)
    scale = 1 / math.sqrt(lane_sum(squares) / task.width + task.eps)
    for block in range(blocks):
        at = BLOCK_BYTES * block
        values = (load(F32x32, x + at) - mean) * scale * load(F32x32, task.gain + at)
        if task.bias:
            values = values + load(F32x32, task.bias + at)
        store(out + at, values)  # a router reads these, whatever the other matrices read
        if task.quantise:
            store_block(out, blocks, block, values, task.quantise)


def add_norm(address: int, shard: int, shards: int, upcoming: int) -> int:
    task = read(AddNorm, address)
    first, last = shard_rows(task.step, task.outputs_only, shard, shards)
    for index in range(first, last):
        row = index * task.stride
        if task.total:
            for at in range(row, row + F32 * task.width, BLOCK_BYTES):
                total = load(F32x32, task.a + at)
                if task.b:
                    total = total + load(F32x32, task.b + at)
                if task.c:
                    total = total + load(F32x32, task.c + at)
                store(task.total + at, total * task.scale)
        if task.out:
            _normalise(task, (task.total or task.a) + row, task.out + index * task.out_stride)
    return 0
