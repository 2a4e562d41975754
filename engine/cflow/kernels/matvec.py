"""A matrix times each row of a step: the walk over its tiles, and what follows it."""

from typing import NamedTuple

from cflow.kernels.panels import GROUP
from cflow.kernels.rows import F32, shard_rows, share, store_block
from cflow.model.nodes import GATED_TWICE
from cflow.simd.maths import NONE, activate
from cflow.simd.system import call, floats, longs, read, scratch, write
from cflow.simd.vector import F32x32, helper, load


class Matvec(NamedTuple):
    step: int
    outputs_only: int  # whether only the rows that need logits are processed
    weights: int  # with slots, an offset into each expert's record
    slots: int  # 0, or the table of chosen experts that the router fills
    first_row: int
    last_row: int
    unit_rows: int  # shards are whole numbers of these
    matrix_rows: int
    blocks: int
    block_bytes: int
    tile_rows: int
    tile_blocks: int
    tile_kernel: int
    group_kernel: int  # 0 if there is none
    twin_kernel: int  # 0 unless bands are read two at a time
    prefetch_bytes: int
    x: int
    x_stride: int
    picks: int  # for each row of `out`, which row of `x` it is made from
    out: int
    out_stride: int
    row_scales: int  # 0, or where a ternary matrix's scales start, counted from its weights
    bias: int  # or 0
    # If `function` is not NONE, hidden = function(gate) * up is stored as activations.
    function: int
    gated: int
    hidden: int
    hidden_stride: int
    hidden_blocks: int
    quantise: int


class Slot(NamedTuple):
    """A chosen expert, and its rows of `out`. The table starts with the number of slots."""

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
    """Where `row` starts within the tile that starts at column block `block`."""
    top = row // task.tile_rows * task.tile_rows
    height = band_end(task, row) - top
    width = min(task.tile_blocks, task.blocks - block)
    return (top * task.blocks + height * block + (row - top) * width) * task.block_bytes


@helper
def band_at(task: Matvec, row: int, top: int, bottom: int) -> tuple[int, int, int]:
    """One stop on the walk over rows [top, bottom): where the band at `row` ends, how many rows on
    its twin is (or 0), and the row of the next stop.

    With twins, the first half of the bands is read beside the second half, and then any that are
    left over. A matrix's last band is nobody's twin if it is short, for its tiles lie otherwise.
    """
    whole = min(bottom, task.matrix_rows // task.tile_rows * task.tile_rows) - top
    half = max(whole, 0) // (2 * task.tile_rows) * task.tile_rows if task.twin_kernel else 0
    if row < top + half:
        end = min(band_end(task, row), top + half)
        return end, half, end if end < top + half else end + half
    end = min(band_end(task, row), bottom)
    return end, 0, end


@helper
def _multiply(task: Matvec, slot: Slot, top: int, bottom: int, upcoming: int) -> None:
    """Rows [top, bottom) of one matrix. A tile serves every row of the step while it is in
    cache."""
    weights, job = slot.record + task.weights, scratch()
    row = top
    while row < bottom:
        end, twin_rows, next_row = band_at(task, row, top, bottom)
        twin = (twin_rows * task.blocks * task.block_bytes, twin_rows)
        single = task.twin_kernel if twin_rows else task.tile_kernel
        _clear_rows(task, slot, row, end)
        if twin_rows:
            _clear_rows(task, slot, row + twin_rows, end + twin_rows)
        for block in range(0, task.blocks, task.tile_blocks):
            width = min(task.tile_blocks, task.blocks - block)
            tile = weights + tile_offset(task, row, block)
            if block + width < task.blocks:
                following = weights + tile_offset(task, row, block + width)
            elif next_row < bottom or not upcoming:
                following = weights + tile_offset(task, next_row, 0)
            else:
                following = upcoming
            index = slot.first
            while index < slot.last:
                grouped = task.group_kernel != 0 and index + GROUP <= slot.last
                out_at = task.out + index * task.out_stride + F32 * row
                distance = task.prefetch_bytes if index == slot.first else 0
                shape = (tile, end - row, width, block, task.blocks)
                rows = (task.x, task.x_stride, task.picks + 8 * index, out_at, task.out_stride)
                write(job, (*shape, *rows, distance, following, *twin))  # the fields of a TileJob
                call(task.group_kernel if grouped else single, (job,))
                index += GROUP if grouped else 1
        _finish_rows(task, slot, row, end)
        if twin_rows:
            _finish_rows(task, slot, row + twin_rows, end + twin_rows)
        row = next_row


@helper
def _clear_rows(task: Matvec, slot: Slot, top: int, bottom: int) -> None:
    for index in range(slot.first, slot.last):
        out = floats(task.out + index * task.out_stride)
        for i in range(top, bottom):
            out[i] = 0


@helper
def _finish_rows(task: Matvec, slot: Slot, top: int, bottom: int) -> None:
    scales = floats(slot.record + task.weights + task.row_scales)
    for index in range(slot.first, slot.last):
        out = floats(task.out + index * task.out_stride)
        if task.row_scales:
            for i in range(top, bottom):
                out[i] *= scales[i]
        if task.bias:
            for i in range(top, bottom):
                out[i] += floats(task.bias)[i]


@helper
def _activate(task: Matvec, slot: Slot, top: int, bottom: int) -> None:
    span = 64 if task.gated else 32  # rows that make one block: 32 of gate, then 32 of up
    for index in range(slot.first, slot.last):
        for block in range(top // span, bottom // span):
            at = task.out + index * task.out_stride + F32 * span * block
            values = activate(task.function, load(F32x32, at))
            if task.gated:
                up = load(F32x32, at + 32 * F32)
                values = values * (activate(task.function, up) if task.gated == GATED_TWICE else up)
            row = task.hidden + index * task.hidden_stride
            store_block(row, task.hidden_blocks, block, values, task.quantise)


def matvec(address: int, shard: int, shards: int, upcoming: int) -> int:
    task = read(Matvec, address)
    units, first, last = shard_units(task, longs(task.slots)[0] if task.slots else 1, shard, shards)
    for index in range(first // units, (last + units - 1) // units):
        after = upcoming
        if task.slots:
            slot = read(Slot, slot_address(task.slots, index))
            if (index + 1) * units < last:
                after = read(Slot, slot_address(task.slots, index + 1)).record + task.weights
        else:
            start, stop = shard_rows(task.step, task.outputs_only, 0, 1)
            slot = Slot(0, 0, start, stop)
        top, bottom = rows_in_slot(task, index, units, first, last)
        _multiply(task, slot, top, bottom, after)
        if task.function != NONE:
            _activate(task, slot, top, bottom)
    return 0
