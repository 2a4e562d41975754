"""Weights as the engine reads them, in tiles, and how they are packed from any source."""

from abc import abstractmethod
from collections.abc import Collection, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from cflow.errors import warn
from cflow.host.limits import usable_cores
from cflow.host.memory import Bytes, allocate
from cflow.host.open_file import OpenFile
from cflow.host.promises import require_room
from cflow.host.threads import fork_safe_lock, in_threads
from cflow.model.graph import Graph
from cflow.model.nodes import Tensor
from cflow.quants.formats import QUANTS, Blocks, Floats, quantise
from cflow.weights.layout import Entry, Layout, Section
from cflow.weights.retiling import READING_THREADS, Retiler, load_all, retilers_of
from cflow.weights.sources import Progress, Source, row_chunks
from cflow.weights.tiles import ROW_MAJOR, Tile, default_tile, pack, unpack


@dataclass(eq=False)
class Tiled(Source):
    """Weights as the engine reads them: one run of bytes, in the order that a layout gives."""

    layout: Layout

    @abstractmethod
    def _bytes(self, offset: int, size_bytes: int) -> Bytes: ...

    @abstractmethod
    def in_memory(self, progress: Progress | None = None) -> "Packed": ...

    def __post_init__(self) -> None:
        self._unpacked: tuple[int, Blocks] | None = None
        entries = self.layout.entries.values()
        self._entry_of = {part.name: entry for entry in entries for part in entry.fused.parts}
        self._section_of = {
            part.name: section
            for entry in entries
            for section in entry.sections
            for part in section.fused.parts
        }

    def quant_of(self, tensor: Tensor) -> str:
        return self._section_of.get(tensor.name, self._entry_of[tensor.name]).quant

    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> Floats | Blocks:
        entry = self._entry_of[tensor.name]
        offset = self.layout.offset_of(entry, expert)
        if not entry.fused.is_matrix:
            vector = self._bytes(offset, entry.size_bytes).view(np.float32)
            return vector[entry.fused.rows_of(tensor)[rows]]
        section = self._section_of[tensor.name]
        fused, offset = section.fused, offset + section.offset
        wanted = fused.rows_of(tensor)[rows]
        kept = self._unpacked  # the next read is nearly always of the same matrix
        if kept is None or kept[0] != offset:
            data, tile = self._bytes(offset, section.size_bytes), section.tile(self.layout.tile)
            kept = offset, unpack(data, section.quant, fused.rows, fused.blocks, tile)
        finished = tensor == fused.parts[-1] and rows.stop >= tensor.shape[0]
        self._unpacked = None if finished else kept
        return kept[1][wanted]

    def serves(self, graph: Graph, tile: Tile) -> bool:
        """Whether these are all of the graph's weights, in that tile. A copy that was made for a
        model with layers left out lacks their weights."""
        return self.layout.tile == tile and self._entry_of.keys() >= graph.tensors.keys()


@dataclass(eq=False)
class Packed(Tiled):
    """Tiled weights in memory. Unless it `is_whole`, some of them have been left on the disk."""

    data: Bytes
    is_whole: bool = True

    def in_memory(self, progress: Progress | None = None) -> "Packed":
        assert self.is_whole
        return self

    def _bytes(self, offset: int, size_bytes: int) -> Bytes:
        return self.data[offset : offset + size_bytes]

    @classmethod
    def from_copy(cls, layout: Layout, data: Bytes) -> "Packed":
        aligned = allocate(len(data), huge_pages=True)
        aligned[:] = data
        return cls(layout, aligned)

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed.from_copy, (self.layout, self.data)


@dataclass(eq=False)
class TiledFile(Tiled):
    """Tiled weights in a file. Whatever is read from it is compared with its checksums."""

    file: OpenFile
    data_offset: int

    def own_files(self) -> list[OpenFile]:
        return [self.file]

    def in_memory(self, progress: Progress | None = None) -> Packed:
        size_bytes = self.layout.size_bytes
        require_room(size_bytes, "This model", _how_to_fit(self.layout))
        data = allocate(size_bytes, huge_pages=True)
        self.read_spans(data, self._data_spans(), progress)
        return Packed(self.layout, data)

    def _data_spans(self) -> list[tuple[int, int]]:
        """The offset and size of each part of the weights that has a checksum of its own. A
        temporary file has no checksums, and is one part."""
        if not self.file.spans:
            return [(0, self.layout.size_bytes)]
        spans = [(span.start - self.data_offset, span.size_bytes) for span in self.file.spans]
        return [span for span in spans if span[0] < self.layout.size_bytes]

    def read_spans(
        self, data: Bytes, spans: list[tuple[int, int]], progress: Progress | None
    ) -> None:
        """Read those spans into `data`. Copying and verifying both release the GIL, so they run on
        several cores."""

        def read(span: tuple[int, int]) -> int:
            offset, size_bytes = span
            self.file.fill(data[offset : offset + size_bytes], self.data_offset + offset)
            return size_bytes

        sizes = in_threads(read, spans, min(usable_cores(), READING_THREADS))
        _follow(sizes, sum(size for _, size in spans), progress)

    def _bytes(self, offset: int, size_bytes: int) -> Bytes:
        return self.file.read(self.data_offset + offset, size_bytes)


def _follow(sizes: Generator[int, None, None], total: int, progress: Progress | None) -> int:
    """Report the bytes that threads finish, and return their sum. Cancelling stops the threads."""
    done = 0
    with closing(sizes):
        for size_bytes in sizes:
            done += size_bytes
            if progress:
                progress(done, total)
    return done


def pack_entry(source: Source, entry: Entry, expert: int | None, tile: Tile, target: Bytes) -> None:
    """Fuse, quantise and tile one stored tensor into `target`."""
    fused = entry.fused
    if not fused.is_matrix:
        target[:] = 0
        for part in fused.parts:
            values = source.read(part, expert, slice(0, part.shape[0]))
            assert not isinstance(values, Blocks)
            target.view(np.float32)[fused.rows_of(part)] = values
    for section in entry.sections:
        matrix = _fuse(source, section, expert)
        pack(matrix, section.tile(tile), target[section.offset :][: section.size_bytes])


def _fuse(source: Source, section: Section, expert: int | None) -> Blocks:
    fused = section.fused
    matrix = Blocks.zeros(section.quant, fused.rows, fused.blocks)
    for part in fused.parts:
        places = fused.rows_of(part)
        for rows in row_chunks(part):
            matrix[places[rows]] = quantise(source.read(part, expert, rows), section.quant)
    return matrix


def warn_of_rounding(source: Source, layout: Layout) -> None:
    """Warn where a layout cannot keep a format whose scales Q8_0 cannot hold without loss."""
    rounded = {
        source.quant_of(part)
        for entry in layout.entries.values()
        for section in entry.sections
        for part in section.fused.parts
        if section.quant == "q8_0" and QUANTS[source.quant_of(part)].scale_type != np.float16
    }
    if rounded:
        reason = (
            "row-major has no kernel for them"
            if layout.tile == ROW_MAJOR
            else "they are fused with matrices of another format"
        )
        names = " and ".join(sorted(rounded))
        warn(f"Some {names} weights are rounded to q8_0, because {reason}.", stacklevel=2)


def pack_all(source: Source, layout: Layout, progress: Progress | None = None) -> Packed:
    retilers = retilers_of(layout, source.file_rows)
    needed_bytes = layout.size_bytes + working_bytes(layout, retilers)
    require_room(needed_bytes, "This model", _how_to_fit(layout))
    data = allocate(layout.size_bytes, huge_pages=True)
    pack_into(data, source, layout, retilers, progress)
    return Packed(layout, data)


def working_bytes(layout: Layout, retiled: Collection[str]) -> int:
    """The RAM that tiling takes beside its result. A matrix is held twice more meanwhile, unless it
    is `retiled` straight from its file."""
    others = (entry for name, entry in layout.entries.items() if name not in retiled)
    return 2 * max((entry.size_bytes for entry in others), default=0)


def pack_into(
    data: Bytes,
    source: Source,
    layout: Layout,
    retilers: dict[str, Retiler],
    progress: Progress | None,
) -> None:
    """Put each of the layout's entries at its offset in `data`."""
    warn_of_rounding(source, layout)
    # These come first, so that it is their threads that wait for the system to clear fresh pages.
    done = _follow(load_all(layout, retilers, data), len(data), progress)
    for entry, expert, offset in layout.pieces():
        if entry.fused.name not in retilers:
            if progress:
                progress(done, len(data))
            pack_entry(source, entry, expert, layout.tile, data[offset:][: entry.size_bytes])
            done += entry.size_bytes


def _how_to_fit(layout: Layout) -> str:
    """Advice for weights that do not fit in RAM, with only the remedies that would help these."""
    rounding = "" if any(QUANTS[quant].bits <= 4 for quant in layout.quants) else " or quant='q4_0'"
    streaming = (
        "its experts on storage='disk'"
        if layout.banks
        else "it on storage='disk' with stream='all'"
    )
    return f"Choose a smaller size{rounding}, or leave {streaming}."


class Weights:
    """A source and its latest tiling. Models that differ only in wiring share one of these."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._tiled: Packed | None = None
        self._lock = fork_safe_lock()
        self.spilled: TiledFile | None = None  # in a temporary file: see `container.spill`

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the source. The tilings are made again from it."""
        return Weights, (self.source,)

    def stored_tile(self, graph: Graph) -> Tile:
        """The source's own tile if it has one, and otherwise the default for its formats."""
        if isinstance(self.source, Tiled):
            return self.source.layout.tile
        return default_tile(map(self.source.quant_of, graph.tensors.values()))

    def layout(self, graph: Graph, tile: Tile) -> Layout:
        ready = self._ready(graph, tile)
        return ready.layout if ready else Layout.of(graph, self.source.quant_of, tile)

    def packed(self, graph: Graph, tile: Tile, progress: Progress | None = None) -> Packed:
        with self._lock:
            ready = self._ready(graph, tile)
            if ready is not self._tiled or ready is None:
                self._tiled = None  # frees the previous tiling, unless an engine still reads it
                self._tiled = (
                    ready.in_memory(progress)
                    if ready
                    else pack_all(self.source, self.layout(graph, tile), progress)
                )
            assert self._tiled
            return self._tiled

    def keep_only(self, graph: Graph, tile: Tile) -> bool:
        """Let go of a tiling that `packed` would replace. Say whether this one is in RAM."""
        with self._lock:
            ready = self._ready(graph, tile)
            if ready is not self._tiled:
                self._tiled = None
            return isinstance(ready, Packed)

    def _ready(self, graph: Graph, tile: Tile) -> Tiled | None:
        copies = (c for c in (self._tiled, self.source) if isinstance(c, Tiled))
        return next((copy for copy in copies if copy.serves(graph, tile)), None)
