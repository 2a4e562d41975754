"""From the rows in a GGUF or safetensors file straight to tiles, at about the speed of reading.

A chunk of rows is read into a buffer that stays in the CPU's cache, and a kernel writes its tiles
from there. Neither step holds the GIL, so several threads can work at once. All that is the same
for every expert and layer is worked out once, and so an expert costs a few calls.
"""

import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cflow.host.limits import usable_cores
from cflow.host.memory import LINE_BYTES, Bytes, round_up
from cflow.host.threads import in_threads
from cflow.model.nodes import Tensor
from cflow.quants.formats import BLOCK, QUANTS
from cflow.simd.jit import callback
from cflow.weights.bit_moves import VECTOR_BYTES, BitMoves, bit_moves
from cflow.weights.layout import Entry, Layout, Section
from cflow.weights.tiles import PANEL, Tile, tile_blocks

Numbers = NDArray[np.int64]
READING_THREADS = 8
_CHUNK_BYTES, _TURN_BYTES = 1 << 20, 16 << 20
_LONGEST_GAP_ROWS = 8  # reading so few rows that are not needed costs less than another call


class Readable(Protocol):
    """An open file, or something that stands in for one. It is asked only for whole rows."""

    def fill(self, target: Bytes, offset: int) -> None: ...


FilePlace = tuple[Readable, int]  # a file, and an offset in it


@dataclass(frozen=True)
class FileRows:
    """Where a file has the rows of one of our matrices. A row's bytes are as GGUF orders them."""

    quant: str
    starts: Sequence[FilePlace]  # of the stored matrix, for each expert
    rows: Numbers  # for each of our rows, its number in the stored matrix


RowFinder = Callable[[Tensor], FileRows | None]


class _Read(NamedTuple):
    """A run of stored rows, and its place in the buffer."""

    part: int  # which of the fused matrices has them
    offset: int  # from the start of the stored matrix
    into: slice


@dataclass(frozen=True)
class Chunk:
    """A few panels of a section, with the reads that fetch their rows. It depends only on shapes,
    so one serves every expert and every layer."""

    section_bytes: int
    size_bytes: int  # of the chunk's own tiles
    reads: list[_Read]
    padding: Bytes | None  # a row of zeros for the start of the buffer, if any row needs it
    scratch_offset: int  # in the buffer, after the rows
    buffer_bytes: int
    job: Numbers  # a RetileJob
    row_offsets: Numbers  # the job has this table's address, so it must live as long

    def load(self, starts: Sequence[FilePlace], section: Bytes, buffer: Bytes) -> None:
        """Write these panels into the memory of a `section`, whose parts are stored at `starts`."""
        assert len(buffer) >= self.buffer_bytes and len(section) >= self.section_bytes
        for part, offset, into in self.reads:
            file, start = starts[part]
            file.fill(buffer[into], start + offset)
        if self.padding is not None:
            buffer[: len(self.padding)] = self.padding
        rows = buffer.ctypes.data
        scratch = round_up(rows + self.scratch_offset, LINE_BYTES)
        _kernel()(self.job.ctypes.data, rows, section.ctypes.data, scratch)


Step = tuple[Chunk, list[FilePlace], Bytes]  # a chunk, and the first two arguments of its `load`


@dataclass(frozen=True)
class Retiler:
    """The way from a file's bytes to the tiles of one entry, for any of its experts."""

    sections: list[tuple[int, list[FileRows], list[Chunk]]]  # the offset, parts and chunks of each

    @classmethod
    def of(
        cls,
        entry: Entry,
        tile: Tile,
        file_rows: RowFinder,
        known: dict[object, list[Chunk]] | None = None,
    ) -> "Retiler | None":
        """None if the entry is not a tiled matrix whose bits only have to be moved. Entries of one
        shape share their chunks through `known`."""
        known, sections = {} if known is None else known, []
        for section in entry.sections:
            fused, shape = section.fused, section.tile(tile)
            parts = [rows for part in fused.parts if (rows := file_rows(part))]
            if (
                [rows.quant for rows in parts] != [section.quant] * len(fused.parts)
                or fused.parts[0].shape[1] % (BLOCK * QUANTS[section.quant].span)
                or isinstance(shape, str)
                or not (moves := bit_moves(section.quant))
            ):
                return None
            key = section.quant, shape, fused.blocks, fused.runs, *(p.rows.tobytes() for p in parts)
            if key not in known:
                known[key] = list(_chunks(section, shape, parts, moves))
            sections.append((section.offset, parts, known[key]))
        return cls(sections) if sections else None

    @functools.cached_property
    def buffer_bytes(self) -> int:
        return max(chunk.buffer_bytes for _, _, chunks in self.sections for chunk in chunks)

    def load(self, expert: int | None, target: Bytes, buffer: Bytes | None = None) -> None:
        """Read one expert's matrix, or the only one, and write its tiles into `target`. Any thread
        may call this. One that calls it often can bring a `buffer` of its own."""
        buffer = np.empty(self.buffer_bytes, np.uint8) if buffer is None else buffer
        for chunk, starts, section in self.steps(expert, target):
            chunk.load(starts, section, buffer)

    def steps(self, expert: int | None, target: Bytes) -> Iterator[Step]:
        """The pieces of work that make up a `load`. They may be done in any order."""
        for offset, parts, chunks in self.sections:
            starts, section = [part.starts[expert or 0] for part in parts], target[offset:]
            for chunk in chunks:
                yield chunk, starts, section


def retilers_of(layout: Layout, file_rows: RowFinder) -> dict[str, Retiler]:
    """By their names, for those entries that can have one."""
    known: dict[object, list[Chunk]] = {}
    return {
        name: retiler
        for name, entry in layout.entries.items()
        if (retiler := Retiler.of(entry, layout.tile, file_rows, known))
    }


def load_all(
    layout: Layout, retilers: dict[str, Retiler], data: Bytes
) -> Generator[int, None, None]:
    """Load these entries into `data` on several threads. It yields the bytes of each finished turn.

    A turn is a long run of neighbouring chunks. So two threads seldom touch a fresh huge page at
    the same time, which would make the system clear one for each of them.
    """
    turns: list[list[Step]] = []
    turn_bytes = _TURN_BYTES
    for entry, expert, offset in sorted(layout.pieces(), key=lambda piece: piece[2]):
        if retiler := retilers.get(entry.fused.name):
            for step in retiler.steps(expert, data[offset:]):
                if turn_bytes >= _TURN_BYTES:
                    turns.append([])
                    turn_bytes = 0
                turns[-1].append(step)
                turn_bytes += step[0].size_bytes

    def take(turn: list[Step]) -> int:
        buffer = np.empty(max(chunk.buffer_bytes for chunk, _, _ in turn), np.uint8)
        for chunk, starts, section in turn:
            chunk.load(starts, section, buffer)
        return sum(chunk.size_bytes for chunk, _, _ in turn)

    if turns:
        _kernel()  # here, where Ctrl-C can stop the compiler
    return in_threads(take, turns, min(usable_cores(), READING_THREADS, len(turns)))


@functools.cache
def _kernel() -> Callable[..., int]:
    from cflow.weights.retile_kernel import retile  # this imports Numba, which takes a while

    return callback(retile).ctypes


def _chunks(
    section: Section, tile: tuple[int, int], parts: list[FileRows], moves: BitMoves
) -> Iterator[Chunk]:
    from cflow.weights.retile_kernel import RetileJob

    fused, span = section.fused, QUANTS[section.quant].span
    height, width = fused.rows // PANEL, fused.blocks // span
    zero_row = np.tile(moves.zero_unit, width)
    stored = np.full((len(parts), fused.rows), -1)  # [part, our row]: the stored row, if it has one
    for numbers, tensor, part in zip(stored, fused.parts, parts, strict=True):
        numbers[fused.rows_of(tensor)] = part.rows
    step = max(1, _CHUNK_BYTES // (PANEL * len(zero_row)))
    for first in range(0, height, step):
        last = min(first + step, height)
        reads, offsets = _reads(stored[:, PANEL * first : PANEL * last], len(zero_row))
        job = RetileJob(
            row_offsets=offsets.ctypes.data,
            first_panel=first,
            last_panel=last,
            height=height,
            width=width,
            tile_height=tile[0] // PANEL,
            tile_width=tile_blocks(tile[1], section.quant) // span,
            unit_bytes=len(moves.zero_unit),
            panel_unit_bytes=moves.panel_unit_bytes,
            windows=moves.windows.ctypes.data,
            window_count=len(moves.windows),
            fields=moves.fields.ctypes.data,
            field_count=len(moves.fields),
            moves=moves.moves.ctypes.data,
        )
        end = reads[-1].into.stop if reads else len(zero_row)
        yield Chunk(
            section.size_bytes,
            (last - first) * width * moves.panel_unit_bytes,
            reads,
            None if offsets.all() else zero_row,
            end,
            end + LINE_BYTES + 4 * VECTOR_BYTES * len(moves.windows),
            np.array(job, np.int64),
            offsets,
        )


def _reads(stored: Numbers, row_bytes: int) -> tuple[list[_Read], Numbers]:
    """The reads that fetch some rows, and where each row then is. The buffer's first row is left
    for padding."""
    reads, offsets, end = [], np.zeros(stored.shape[1], np.int64), row_bytes
    for part, numbers in enumerate(stored):
        wanted = np.sort(numbers[numbers >= 0])
        if not len(wanted):
            continue
        gaps = np.flatnonzero(wanted[1:] - wanted[:-1] > _LONGEST_GAP_ROWS)
        for low, high in zip([0, *gaps + 1], [*gaps, -1], strict=True):
            first, last = int(wanted[low]), int(wanted[high])
            is_read = (numbers >= first) & (numbers <= last)
            offsets[is_read] = end + (numbers[is_read] - first) * row_bytes
            start, end = end, end + (last + 1 - first) * row_bytes
            reads.append(_Read(part, first * row_bytes, slice(start, end)))
    return reads, offsets
