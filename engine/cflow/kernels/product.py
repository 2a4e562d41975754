"""The operands of a matrix product, and where its tiles and its results lie in memory.

`matvec.py` computes the product. The planner, the cache simulator and the disk tier find their
addresses with these same functions.
"""

from typing import NamedTuple

from cflow.kernels.step import F32, share
from cflow.simd.system import floats
from cflow.simd.vector import helper


class Tiling(NamedTuple):
    """The shape of a matrix and of its tiles. Widths are in quant blocks."""

    rows: int
    blocks: int
    tile_rows: int
    tile_blocks: int
    panel_block_bytes: int  # one quant block of each of 8 rows


class RowRange(NamedTuple):
    """The rows [first, last) that a task computes. A shard is a whole number of units of them."""

    first: int
    last: int
    unit: int


class InputVectors(NamedTuple):
    """The activations x, with one vector for each token."""

    address: int
    stride: int
    picks: int  # for each vector of the output, which of these it is made from
    quantised: int  # whether the inner loop reads their integer codes, or their floats


class OutputVectors(NamedTuple):
    """The results, as floats. Where a fused matrix is stored in sections, each section fills
    `run_rows` rows and then leaves `skipped_rows` to the others, again and again."""

    address: int
    stride: int
    run_rows: int
    skipped_rows: int


class HiddenVectors(NamedTuple):
    """An FFN's hidden activations: function(gate) * up, from the rows of the output."""

    function: int = 0  # an index into `maths.FUNCTIONS`. With 0, there are no hidden vectors
    gated: int = 0
    address: int = 0
    stride: int = 0
    blocks: int = 0
    quantise: int = 0  # how they are stored: see `step.store_block`


class InnerLoops(NamedTuple):
    """The addresses of the loops that multiply one tile. They depend on the weights' format."""

    by_tokens: int  # a table whose entry n serves n tokens at once, or is 0
    twins: int  # 0, or the loop for two read streams. It serves all of an assignment's tokens
    prefetch_bytes: int  # how far ahead they fetch the weights


class Matvec(NamedTuple):
    """The operands of `out = row_scales * (W x) + bias`, and of `hidden = function(out)`."""

    weights: int  # the address of W, or for experts its offset into each one's record
    tiling: Tiling
    rows: RowRange
    x: InputVectors
    out: OutputVectors
    row_scales: int  # 0, or where they start, counted from the weights
    bias: int  # 0, or its address, or for experts its offset into each one's record
    hidden: HiddenVectors
    loops: InnerLoops
    step: int  # its tokens are those of this step
    outputs_only: int  # or only those of them that need logits
    assignments: int  # or, if this is not 0, those in this table, which a router fills


class Assignment(NamedTuple):
    """One matrix, and the vectors [first, last) of the output that it computes.

    A router makes a table with one for each chosen expert, which starts with their number. Any
    other matrix is a single assignment, whose `record` is 0.
    """

    expert: int
    record: int  # where the expert's weights are: in the bank, or in a buffer that the reader fills
    first: int
    last: int


ASSIGNMENT_BYTES = 8 * len(Assignment._fields)


@helper
def assignment_address(table: int, index: int) -> int:
    return table + 8 + index * ASSIGNMENT_BYTES


# Which rows a shard has.


@helper
def shard_units(rows: RowRange, matrices: int, shard: int, shards: int) -> tuple[int, int, int]:
    """(units in one matrix, first unit, last unit), counting through all the matrices."""
    units = (rows.last - rows.first + rows.unit - 1) // rows.unit
    first, last = share(0, matrices * units, shard, shards)
    return units, first, last


@helper
def rows_in_matrix(
    rows: RowRange, index: int, units: int, first: int, last: int
) -> tuple[int, int]:
    """The rows [top, bottom) that those units cover in one of the matrices."""
    top = rows.first + max(first - index * units, 0) * rows.unit
    return top, min(rows.first + (last - index * units) * rows.unit, rows.last)


# Where the weights are.


@helper
def band_end(tiling: Tiling, row: int) -> int:
    """The end of the band that holds `row`. A band is a row of tiles."""
    return min((row // tiling.tile_rows + 1) * tiling.tile_rows, tiling.rows)


@helper
def tile_offset(tiling: Tiling, row: int, block: int) -> int:
    """Where `row` starts within the tile that starts at quant block `block`."""
    top = row // tiling.tile_rows * tiling.tile_rows
    height = band_end(tiling, row) - top
    width = min(tiling.tile_blocks, tiling.blocks - block)
    blocks_before = top * tiling.blocks + height * block + (row - top) * width
    return blocks_before * tiling.panel_block_bytes // 8


@helper
def after_band(tiling: Tiling, weights: int, next_row: int, bottom: int, upcoming: int) -> int:
    """The weights to prefetch as a band ends: the next band's, or at the `bottom` of a shard, those
    at `upcoming` if they are known."""
    if next_row >= bottom and upcoming:
        return upcoming
    return weights + tile_offset(tiling, next_row, 0)


@helper
def tile_and_next(
    tiling: Tiling, weights: int, row: int, block: int, after: int
) -> tuple[int, int]:
    """The address of a tile, and that of the weights which are read next: the tile to its right, or
    those at `after` if it is the last of its band."""
    right = block + tiling.tile_blocks
    following = weights + tile_offset(tiling, row, right) if right < tiling.blocks else after
    return weights + tile_offset(tiling, row, block), following


# Where the results are.


@helper
def out_row(out: OutputVectors, row: int) -> int:
    return row + row // out.run_rows * out.skipped_rows if out.skipped_rows else row


@helper
def clear_rows(out: OutputVectors, part: Assignment, top: int, bottom: int) -> None:
    """out = 0, for rows [top, bottom) of one band."""
    start = out.address + F32 * out_row(out, top)
    for token in range(part.first, part.last):
        totals = floats(start + token * out.stride)
        for row in range(bottom - top):
            totals[row] = 0


# What an inner loop is told.


class TileJob(NamedTuple):
    """The operands of an inner loop: out[t] += tile @ x[picks[t]], for each of its tokens t."""

    weights: int
    rows: int  # of the tile
    blocks: int  # the tile's width, in quant blocks
    first_block: int  # where the tile starts in the matrix
    matrix_blocks: int
    x: int
    x_stride: int
    picks: int
    out: int
    out_stride: int
    prefetch_bytes: int
    upcoming: int  # the weights that will be read after this tile


@helper
def tile_job(
    task: Matvec,
    part: Assignment,
    top: int,
    bottom: int,
    block: int,
    token: int,
    places: tuple[int, int],
) -> TileJob:
    """The job for rows [top, bottom) of the tile that starts at quant block `block`, and for the
    tokens from `token` on. `places` is what `tile_and_next` gave."""
    tiling = task.tiling
    return TileJob(
        weights=places[0],
        rows=bottom - top,
        blocks=min(tiling.tile_blocks, tiling.blocks - block),
        first_block=block,
        matrix_blocks=tiling.blocks,
        x=task.x.address,
        x_stride=task.x.stride,
        picks=task.x.picks + 8 * token,
        out=task.out.address + token * task.out.stride + F32 * out_row(task.out, top),
        out_stride=task.out.stride,
        # The first token brings the tile into the cache, and the others find it there.
        prefetch_bytes=task.loops.prefetch_bytes if token == part.first else 0,
        upcoming=places[1],
    )
