"""A matrix times the activations of each token of a step.

`reference.matvec` is the arithmetic, and `panels.py` does it for one tile. This file walks over
the tiles, and then applies the bias and the activation function. Start reading at `matvec`, at the
end, and go on to `_multiply`.
"""

from typing import NamedTuple

from cflow.blocks.dense.node import GATED_TWICE
from cflow.kernels.panels import GROUP, TileJob
from cflow.kernels.step import F32, shard_tokens, share, store_block
from cflow.simd.maths import NONE, activate
from cflow.simd.system import call, floats, longs, read, scratch, write
from cflow.simd.vector import F32x32, helper, load


class Matvec(NamedTuple):
    step: int
    outputs_only: int  # whether only the tokens that need logits are processed
    weights: int  # with slots, an offset into each expert's record
    slots: int  # 0, or the table of chosen experts that the router fills
    first_row: int
    last_row: int
    unit_rows: int  # shards are whole numbers of these
    matrix_rows: int
    blocks: int  # quant blocks in a row
    panel_block_bytes: int  # one quant block of each of 8 rows
    tile_rows: int
    tile_blocks: int
    kernels: int  # [1 + GROUP]: the inner loop that serves so many tokens at once, or 0 for none
    twin_kernel: int  # 0 unless bands are read two at a time. It serves all of a slot's tokens
    prefetch_bytes: int
    x: int
    x_stride: int
    x_quantised: int  # whether the inner loop reads integer codes of `x`, or its floats
    picks: int  # for each token of `out`, which token of `x` it is made from
    out: int
    out_stride: int
    # Where a fused matrix is stored in sections, this one fills `run_rows` rows of `out` and then
    # leaves `skipped_rows` to the others, again and again.
    run_rows: int
    skipped_rows: int
    row_scales: int  # 0, or where the scales of whole rows start, counted from the weights
    bias: int  # or 0
    # If `function` is not NONE, hidden = function(gate) * up is stored as activations.
    function: int
    gated: int
    hidden: int
    hidden_stride: int
    hidden_blocks: int
    quantise: int


class Slot(NamedTuple):
    """A chosen expert, and its tokens in `out`. The table starts with the number of slots."""

    expert: int
    record: int  # where its weights are: in the bank, or in a buffer that the reader fills
    first: int
    last: int


SLOT_BYTES = 8 * len(Slot._fields)


@helper
def slot_address(slots: int, index: int) -> int:
    return slots + 8 + index * SLOT_BYTES


@helper
def shard_units(task: Matvec, slots: int, shard: int, shards: int) -> tuple[int, int, int]:
    """(units in one matrix, first unit, last unit), counting through the slots' matrices."""
    units = (task.last_row - task.first_row + task.unit_rows - 1) // task.unit_rows
    first, last = share(0, slots * units, shard, shards)
    return units, first, last


@helper
def rows_in_slot(task: Matvec, slot: int, units: int, first: int, last: int) -> tuple[int, int]:
    top = task.first_row + max(first - slot * units, 0) * task.unit_rows
    return top, min(task.first_row + (last - slot * units) * task.unit_rows, task.last_row)


@helper
def band_end(task: Matvec, row: int) -> int:
    return min((row // task.tile_rows + 1) * task.tile_rows, task.matrix_rows)


@helper
def tile_offset(task: Matvec, row: int, block: int) -> int:
    """Where `row` starts within the tile that starts at quant block `block`."""
    top = row // task.tile_rows * task.tile_rows
    height = band_end(task, row) - top
    width = min(task.tile_blocks, task.blocks - block)
    return (top * task.blocks + height * block + (row - top) * width) * task.panel_block_bytes // 8


@helper
def out_row(task: Matvec, row: int) -> int:
    return row + row // task.run_rows * task.skipped_rows if task.skipped_rows else row


@helper
def band_at(task: Matvec, row: int, top: int, bottom: int) -> tuple[int, int, int]:
    """The band that starts at `row`, on a walk over rows [top, bottom). Returns the row where it
    ends, how many rows further down its twin starts (or 0), and the row where the walk goes on.

    With two read streams, each band in the first half of the range is read together with its twin
    in the second half. Bands that are left over are then read alone. A matrix's last band has
    another layout if it is short, so it is always among those.
    """
    whole = min(bottom, task.matrix_rows // task.tile_rows * task.tile_rows) - top
    half = max(whole, 0) // (2 * task.tile_rows) * task.tile_rows if task.twin_kernel else 0
    if row < top + half:
        end = min(band_end(task, row), top + half)
        return end, half, end if end < top + half else end + half
    end = min(band_end(task, row), bottom)
    return end, 0, end


class Band(NamedTuple):
    """Rows [top, end) of a matrix: one row of tiles, or the part of it that is in this shard."""

    top: int
    end: int
    twin_rows: int  # if not 0, the band that many rows further down is multiplied along with it


@helper
def _multiply(task: Matvec, slot: Slot, top: int, bottom: int, upcoming: int) -> None:
    """out = W x + bias, for rows [top, bottom) of one matrix and each of the slot's tokens.

    Bands are taken from top to bottom and their tiles from left to right, which is the order in
    which they are stored. `upcoming` is the address of this worker's next weights, or 0.
    """
    row = top
    while row < bottom:
        end, twin_rows, next_row = band_at(task, row, top, bottom)
        band = Band(row, end, twin_rows)
        is_last = next_row >= bottom
        after_band = upcoming if is_last and upcoming else _tile_address(task, slot, next_row, 0)
        _clear(task, slot, band)
        tile = _tile_address(task, slot, row, 0)
        for block in range(0, task.blocks, task.tile_blocks):
            right = block + task.tile_blocks
            next_tile = _tile_address(task, slot, row, right) if right < task.blocks else after_band
            _add_tile(task, slot, band, block, tile, next_tile)
            tile = next_tile
        _finish(task, slot, band)
        row = next_row


@helper
def _tile_address(task: Matvec, slot: Slot, row: int, block: int) -> int:
    return slot.record + task.weights + tile_offset(task, row, block)


@helper
def _add_tile(task: Matvec, slot: Slot, band: Band, block: int, tile: int, next_tile: int) -> None:
    """out += tile @ x, for the band's tile that starts at quant block `block`. The first token
    brings the tile into the cache, and the others find it there."""
    job_address, token, out_top = scratch(), slot.first, out_row(task, band.top)
    while token < slot.last:
        kernel, tokens_done = _inner_loop(task, band, slot.last - token)
        job = TileJob(
            weights=tile,
            rows=band.end - band.top,
            blocks=min(task.tile_blocks, task.blocks - block),
            first_block=block,
            matrix_blocks=task.blocks,
            x=task.x,
            x_stride=task.x_stride,
            picks=task.picks + 8 * token,
            out=task.out + token * task.out_stride + F32 * out_top,
            out_stride=task.out_stride,
            prefetch_bytes=task.prefetch_bytes if token == slot.first else 0,
            upcoming=next_tile,
            twin_bytes=band.twin_rows * task.blocks * task.panel_block_bytes // 8,
            twin_rows=out_row(task, band.top + band.twin_rows) - out_top,
        )
        write(job_address, job)
        call(kernel, (job_address,))
        token += tokens_done


@helper
def _inner_loop(task: Matvec, band: Band, tokens_left: int) -> tuple[int, int]:
    """Which loop of `panels.py` to call, and how many tokens one call serves."""
    if band.twin_rows:
        return task.twin_kernel, tokens_left
    count = min(tokens_left, GROUP)
    while not longs(task.kernels)[count]:
        count -= 1
    return longs(task.kernels)[count], count


@helper
def _clear(task: Matvec, slot: Slot, band: Band) -> None:
    _clear_rows(task, slot, band.top, band.end)
    if band.twin_rows:
        _clear_rows(task, slot, band.top + band.twin_rows, band.end + band.twin_rows)


@helper
def _clear_rows(task: Matvec, slot: Slot, top: int, bottom: int) -> None:
    for token in range(slot.first, slot.last):
        out = floats(task.out + token * task.out_stride + F32 * out_row(task, top))
        for row in range(bottom - top):
            out[row] = 0


@helper
def _finish(task: Matvec, slot: Slot, band: Band) -> None:
    _finish_rows(task, slot, band.top, band.end)
    if band.twin_rows:
        _finish_rows(task, slot, band.top + band.twin_rows, band.end + band.twin_rows)


@helper
def _finish_rows(task: Matvec, slot: Slot, top: int, bottom: int) -> None:
    """Multiply by the rows' scales and add the bias, where the matrix has them."""
    scales, start = floats(slot.record + task.weights + task.row_scales), F32 * out_row(task, top)
    for token in range(slot.first, slot.last):
        out = floats(task.out + token * task.out_stride + start)
        if task.row_scales:
            for row in range(bottom - top):
                out[row] *= scales[top + row]
        if task.bias:
            for row in range(bottom - top):
                out[row] += floats(task.bias + start)[row]


@helper
def _activate(task: Matvec, slot: Slot, top: int, bottom: int) -> None:
    span = 64 if task.gated else 32  # rows for one quant block: 32 of gate, then 32 of up
    for token in range(slot.first, slot.last):
        for block in range(top // span, bottom // span):
            at = task.out + token * task.out_stride + F32 * span * block
            values = activate(task.function, load(F32x32, at))
            if task.gated:
                up = load(F32x32, at + 32 * F32)
                values = values * (activate(task.function, up) if task.gated == GATED_TWICE else up)
            hidden = task.hidden + token * task.hidden_stride
            store_block(hidden, task.hidden_blocks, block, values, task.quantise)


def matvec(address: int, shard: int, shards: int, upcoming: int) -> int:
    """One shard. Experts have a Slot for each that was chosen; any other matrix is a single Slot
    that serves all the step's tokens."""
    task = read(Matvec, address)
    units, first, last = shard_units(task, longs(task.slots)[0] if task.slots else 1, shard, shards)
    for index in range(first // units, (last + units - 1) // units):
        after = upcoming
        if task.slots:
            slot = read(Slot, slot_address(task.slots, index))
            if (index + 1) * units < last:
                after = read(Slot, slot_address(task.slots, index + 1)).record + task.weights
        else:
            start, stop = shard_tokens(task.step, task.outputs_only, 0, 1)
            slot = Slot(0, 0, start, stop)
        top, bottom = rows_in_slot(task, index, units, first, last)
        _multiply(task, slot, top, bottom, after)
        if task.function != NONE:
            _activate(task, slot, top, bottom)
    return 0
