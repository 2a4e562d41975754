"""From the rows in a GGUF or safetensors file straight to tiles, at about the speed of reading.

A chunk of rows is read into a buffer that stays in the CPU's cache, and a kernel writes its tiles
from there. Neither step holds the GIL, so several threads can work at once. All that is the same
for every expert and layer is worked out once, and so an expert costs a few calls.
"""

import functools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cflow.host.direct_io import DirectFile
from cflow.host.limits import usable_cores
from cflow.host.memory import LINE_BYTES, PAGE_BYTES, Bytes, round_up
from cflow.host.threads import in_threads
from cflow.model.nodes import Tensor
from cflow.quants.formats import BLOCK, QUANTS
from cflow.simd.jit import callback
from cflow.weights.bit_moves import VECTOR_BYTES, BitMoves, bit_moves
from cflow.weights.fusion import Fused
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
    """A run of stored rows, and the pages of the buffer that are set aside for it."""

    part: int  # which of the fused matrices has them
    offset: int  # from the start of the stored matrix
    size_bytes: int
    slot: int  # where those pages start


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
    panels: Numbers  # the job has this table's address, so it must live as long
    row_reads: Numbers  # for each row, the read that fetches it, counted from 1. Padding has 0
    row_offsets: Numbers  # and where it is among that read's bytes

    @property
    def read_bytes(self) -> int:
        return sum(read.size_bytes for read in self.reads)

    def load(self, starts: Sequence[FilePlace], section: Bytes, buffer: Bytes) -> None:
        """Write these panels into the memory of a `section`, whose parts are stored at `starts`."""
        self.retile(self.read(starts, buffer, {}), section, buffer)

    def read(
        self, starts: Sequence[FilePlace], buffer: Bytes, direct: Mapping[Readable, DirectFile]
    ) -> Numbers:
        """Read the rows into `buffer`, and return where each is. A file that is in `direct` is read
        by direct I/O, which takes whole pages, so its rows start somewhere in the first one."""
        places = [0]
        for part, offset, size_bytes, slot in self.reads:
            file, start = starts[part]
            early_bytes = 0
            if uncached := direct.get(file):
                early_bytes = (start + offset) % PAGE_BYTES
                pages = buffer[slot : slot + round_up(early_bytes + size_bytes, PAGE_BYTES)]
                uncached.read_into(pages, start + offset - early_bytes)
            else:
                file.fill(buffer[slot : slot + size_bytes], start + offset)
            places.append(slot + early_bytes)
        return self.row_offsets + np.array(places, np.int64)[self.row_reads]

    def retile(self, rows: Numbers, section: Bytes, buffer: Bytes) -> None:
        """Write the panels into a `section`, from the `rows` that `read` has put in `buffer`."""
        assert len(buffer) >= self.buffer_bytes and len(section) >= self.section_bytes
        if self.padding is not None:
            buffer[: len(self.padding)] = self.padding
        source = buffer.ctypes.data
        scratch = round_up(source + self.scratch_offset, LINE_BYTES)
        job, target = self.job.ctypes.data, section.ctypes.data
        compiled_retile()(job, rows.ctypes.data, source, target, scratch)


Step = tuple[Chunk, list[FilePlace], Bytes]  # a chunk, and the first two arguments of its `load`


@dataclass(frozen=True)
class Retiler:
    """The way from a file's bytes to the tiles of one entry, for any of its experts."""

    sections: list[tuple[int, list[FileRows], list[Chunk]]]  # the offset, parts and chunks of each

    @classmethod
    def of(
        cls, entry: Entry, tile: Tile, file_rows: RowFinder, known: dict[object, list[Chunk]]
    ) -> "Retiler | None":
        """None if the entry is not a tiled matrix whose bits only have to be moved. Entries of one
        shape share their chunks through `known`."""
        sections = []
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
            owners, stored = _stored_rows(fused, parts)
            key = section.quant, shape, fused.blocks, owners.tobytes(), stored.tobytes()
            if key not in known:
                known[key] = list(_chunks(section, shape, owners, stored, moves))
            sections.append((section.offset, parts, known[key]))
        return cls(sections) if sections else None

    @functools.cached_property
    def buffer_bytes(self) -> int:
        return max(chunk.buffer_bytes for _, _, chunks in self.sections for chunk in chunks)

    @property
    def files(self) -> set[Readable]:
        return {file for _, parts, _ in self.sections for part in parts for file, _ in part.starts}

    def load(self, expert: int | None, target: Bytes) -> None:
        """Read one expert's matrix, or the only one, and write its tiles into `target`."""
        buffer = np.empty(self.buffer_bytes, np.uint8)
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
        compiled_retile()  # here, where Ctrl-C can stop the compiler
    return in_threads(take, turns, min(usable_cores(), READING_THREADS, len(turns)))


@functools.cache
def compiled_retile() -> Callable[..., int]:
    from cflow.weights.retile_kernel import retile  # this imports Numba, which takes a while

    return callback(retile).ctypes


def _stored_rows(fused: Fused, parts: list[FileRows]) -> tuple[Numbers, Numbers]:
    """For each of our rows, the part whose stored matrix has it, and its number there. Padding has
    -1 for both. Parts that a file has fused count as the first of them, so they are read together.
    """
    owners, stored = np.full((2, fused.rows), -1, np.int64)
    matrices = [part.starts[0] for part in parts]
    for tensor, part in zip(fused.parts, parts, strict=True):
        ours = fused.rows_of(tensor)
        owners[ours], stored[ours] = matrices.index(part.starts[0]), part.rows
    return owners, stored


def _neighbours(owners: Numbers, stored: Numbers, panel_bytes: int) -> list[Numbers]:
    """The panels, in groups of about one chunk whose rows are neighbours in the file. Gate and up
    take turns in memory but lie apart in a file, so a group of just one of them needs one read."""
    first_owners, first_rows = owners[::PANEL], stored[::PANEL]
    groups = []
    for owner in set(first_owners.tolist()):
        panels = np.flatnonzero(first_owners == owner)
        panels = panels[np.argsort(first_rows[panels])].astype(np.int64)
        count = round(len(panels) * panel_bytes / _CHUNK_BYTES)
        groups += np.array_split(panels, min(max(count, 1), len(panels)))
    return sorted(groups, key=lambda panels: panels[0])


def _chunks(
    section: Section, tile: tuple[int, int], owners: Numbers, stored: Numbers, moves: BitMoves
) -> Iterator[Chunk]:
    from cflow.weights.retile_kernel import RetileJob

    fused, span = section.fused, QUANTS[section.quant].span
    width = fused.blocks // span
    zero_row = np.tile(moves.zero_unit, width)
    for panels in _neighbours(owners, stored, PANEL * len(zero_row)):
        rows = (PANEL * panels[:, None] + np.arange(PANEL)).ravel()
        reads, row_reads, row_offsets, end = _reads(owners[rows], stored[rows], len(zero_row))
        job = RetileJob(
            panels=panels.ctypes.data,
            panel_count=len(panels),
            height=fused.rows // PANEL,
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
        yield Chunk(
            section_bytes=section.size_bytes,
            size_bytes=len(panels) * width * moves.panel_unit_bytes,
            reads=reads,
            padding=None if row_reads.all() else zero_row,
            scratch_offset=end,
            buffer_bytes=end + LINE_BYTES + 4 * VECTOR_BYTES * len(moves.windows),
            job=np.array(job, np.int64),
            panels=panels,
            row_reads=row_reads,
            row_offsets=row_offsets,
        )


def _reads(
    owners: Numbers, stored: Numbers, row_bytes: int
) -> tuple[list[_Read], Numbers, Numbers, int]:
    """The reads that fetch some rows, each row's read and its offset in that, and the bytes of the
    buffer that they take. The buffer's first row is left for padding."""
    reads, end = [], round_up(row_bytes, PAGE_BYTES)
    row_reads, row_offsets = np.zeros((2, len(stored)), np.int64)
    for part in set(owners.tolist()) - {-1}:
        wanted = np.sort(stored[owners == part])
        gaps = np.flatnonzero(wanted[1:] - wanted[:-1] > _LONGEST_GAP_ROWS)
        for low, high in zip([0, *gaps + 1], [*gaps, -1], strict=True):
            first, last = int(wanted[low]), int(wanted[high])
            size_bytes = (last + 1 - first) * row_bytes
            reads.append(_Read(part, first * row_bytes, size_bytes, end))
            is_read = (owners == part) & (stored >= first) & (stored <= last)
            row_reads[is_read] = len(reads)
            row_offsets[is_read] = (stored[is_read] - first) * row_bytes
            end += round_up(size_bytes, PAGE_BYTES) + PAGE_BYTES  # it may start late in a page
    return reads, row_reads, row_offsets, end
