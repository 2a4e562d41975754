"""The kernel that turns a file's rows into tiles, in one pass and for any format.

For each unit of a panel, it first transposes the 8 rows' words, so that a vector holds the same
word of every row. Then it makes each of the panel's vectors by the moves of `bit_moves.py`.
"""

from typing import NamedTuple

from cflow.simd.system import longs, read, words
from cflow.simd.transpose import low_halves, transpose_fours
from cflow.simd.vector import I32x4, I32x8, Vec, helper, join, load, splat, store, to_bytes
from cflow.weights.bit_moves import VECTOR_BYTES
from cflow.weights.tiles import PANEL

_TABLE_ROW_BYTES = 16  # of `BitMoves.fields` and `BitMoves.moves`


class RetileJob(NamedTuple):
    """Some panels of one matrix. Widths are counted in units, and heights in panels."""

    panels: int  # the address of a table of their numbers
    panel_count: int
    height: int
    width: int
    tile_height: int
    tile_width: int
    unit_bytes: int
    panel_unit_bytes: int
    windows: int  # this table's address, as are `fields` and `moves`
    window_count: int
    fields: int
    field_count: int
    moves: int


def retile(job_address: int, row_offsets: int, source: int, target: int, scratch: int) -> int:
    """Write the job's panels into the matrix at `target`. The table at `row_offsets` says where
    each of their rows starts in the `source`, and `scratch` has room for the windows."""
    job = read(RetileJob, job_address)
    for index in range(job.panel_count):
        panel, rows = longs(job.panels)[index], row_offsets + 8 * PANEL * index
        top = panel // job.tile_height * job.tile_height
        band_height = min(job.tile_height, job.height - top)
        for left in range(0, job.width, job.tile_width):
            width = min(job.tile_width, job.width - left)
            units_before = top * job.width + left * band_height + (panel - top) * width
            for unit in range(width):
                _transpose(job, rows, source + (left + unit) * job.unit_bytes, scratch)
                _assemble(job, scratch, target + (units_before + unit) * job.panel_unit_bytes)
    return 0


@helper
def _transpose(job: RetileJob, rows: int, unit: int, scratch: int) -> None:
    for window in range(job.window_count):
        at = unit + words(job.windows)[window]
        p, q, r, s = transpose_fours(
            _two_rows(rows, 0, at),
            _two_rows(rows, 1, at),
            _two_rows(rows, 2, at),
            _two_rows(rows, 3, at),
        )
        store(scratch + 4 * VECTOR_BYTES * window, join(join(p, q), join(r, s)))


@helper
def _two_rows(rows: int, row: int, at: int) -> Vec:
    return join(load(I32x4, at + longs(rows)[row]), load(I32x4, at + longs(rows)[row + 4]))


@helper
def _assemble(job: RetileJob, scratch: int, panel: int) -> None:
    move = job.moves
    for number in range(job.field_count):
        field = words(job.fields + _TABLE_ROW_BYTES * number)
        value = splat(I32x8, field[3])
        end = move + _TABLE_ROW_BYTES * field[2]
        while move < end:
            how = words(move)
            value = value ^ (load(I32x8, scratch + how[0]) << how[1] >> how[2] & how[3])
            move += _TABLE_ROW_BYTES
        if field[1] == 4:
            store(panel + field[0], value)
        elif field[1] == 2:
            store(panel + field[0], low_halves(value))
        else:
            store(panel + field[0], to_bytes(value))
