"""The embedding: each token's row of a table, as floats. A tied head reads the same table, so it
is stored like any other matrix."""

import functools
from typing import NamedTuple

from cflow.kernels.arithmetic import panel_sizes
from cflow.kernels.levels import level_reader
from cflow.kernels.product import Tiling, tile_offset
from cflow.kernels.scalings import scaling_of
from cflow.kernels.step import F32, shard_tokens, token_at
from cflow.quants.base import Quant
from cflow.quants.formats import BLOCK, QUANTS
from cflow.simd.jit import Kernel, named
from cflow.simd.system import floats, octets, read, scratch, words
from cflow.simd.vector import (
    I8x32,
    I16x1,
    first_lane,
    helper,
    load,
    store,
    to_floats,
)
from cflow.weights.tiles import PANEL


class Embed(NamedTuple):
    """The operands of a task that looks up one row for each token."""

    step: int
    table: int
    by_position: int  # only a table of floats can be one of learned positions
    tiling: Tiling
    panel_rows: int  # 8 in tiles, 1 in row-major
    out: int
    out_stride: int


@helper
def embedding_block(task: Embed, token: int, block: int) -> int:
    """Where the panel that holds `token`'s row keeps one quant block. With super-blocks, that is
    exact for the first of each, and points at its factors."""
    within = block % task.tiling.tile_blocks
    panel = tile_offset(task.tiling, token - token % task.panel_rows, block - within)
    return task.table + panel + within * task.panel_rows * task.tiling.panel_block_bytes // PANEL


def _float_kernel(quant: Quant) -> Kernel:
    """The kernel for a table of floats. It gathers a row's lanes, and widens them as row-major
    weights are widened."""
    widen, lane_bytes, code_bytes = quant.row_major["f32"], quant.lane_bytes, quant.code_bytes

    def embed(address: int, shard: int, shards: int, upcoming: int) -> int:
        task = read(Embed, address)
        first, last = shard_tokens(task.step, 0, shard, shards)
        gathered, stride = scratch(), lane_bytes * task.panel_rows
        for index in range(first, last):
            token, out = token_at(task.step, index), task.out + index * task.out_stride
            row = token.position if task.by_position else token.id
            for block in range(task.tiling.blocks):
                at = embedding_block(task, row, block) + lane_bytes * (row % task.panel_rows)
                for byte in range(0, code_bytes, 2):
                    place = byte // lane_bytes * stride + byte % lane_bytes
                    store(gathered + byte, load(I16x1, at + place))
                store(out + F32 * BLOCK * block, widen((gathered, gathered, gathered, gathered))[0])
        return 0

    return named(embed, quant.name)


@helper
def _copy_to_lane_0(
    task: Embed, token: int, at: int, panel: int, scale_bytes: int, code_bytes: int
) -> None:
    """Make `token`'s row of the quant block at `at` the first row of `panel`, whatever the table's
    layout."""
    lane = token % task.panel_rows
    for byte in range(scale_bytes):
        octets(panel)[byte] = octets(at)[scale_bytes * lane + byte]
    source, target = words(at + scale_bytes * task.panel_rows), words(panel + scale_bytes * PANEL)
    for word in range(code_bytes // 4):
        target[word * PANEL] = source[word * task.panel_rows + lane]


@functools.cache
def embed_kernel(name: str) -> Kernel:
    """The kernel for a table in this format. It keeps one of the 16 rows that `unpack` gives."""
    quant = QUANTS[name]
    if quant.is_float:
        return _float_kernel(quant)
    unpack, zero_point, row_scaled = quant.unpack, quant.zero_point, bool(quant.row_scale_bytes)
    scale_bytes, code_bytes, span = quant.scale_bytes, quant.code_bytes, quant.span
    block_bytes, factor_bytes = panel_sizes(quant)
    scaling, to_levels = scaling_of(quant), level_reader(quant)
    rescale, scaled = scaling.read, scaling.weights

    def embed(address: int, shard: int, shards: int, upcoming: int) -> int:
        task = read(Embed, address)
        first, last = shard_tokens(task.step, 0, shard, shards)
        panel, row_codes = scratch(), scratch()
        rows, blocks, _, _, panel_block_bytes = task.tiling
        row_scales = floats(task.table + rows * blocks * panel_block_bytes // PANEL)
        for index in range(first, last):
            token, out = token_at(task.step, index).id, task.out + index * task.out_stride
            for block in range(task.tiling.blocks):
                start = embedding_block(task, token, block - block % span)
                at = start + factor_bytes + block % span * block_bytes
                _copy_to_lane_0(task, token, at, panel, scale_bytes, code_bytes)
                stored, codes = unpack(panel, panel)
                levels = to_levels(codes)
                for word in range(8):
                    words(row_codes)[word] = first_lane(levels[word])
                factors = start + 2 * (token % PANEL)  # so that the row's own come first
                integers = to_floats(load(I8x32, row_codes)) - zero_point
                values = scaled(integers, rescale(stored, factors, factors))
                store(
                    out + F32 * BLOCK * block, values * row_scales[token] if row_scaled else values
                )
        return 0

    return named(embed, name)
