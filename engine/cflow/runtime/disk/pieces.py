"""How an expert gets from a file into memory. The same serves a block that is streamed.

It comes in pieces of about 1 MiB, which different threads read at the same time. There are three
kinds of piece, for the three ways in which a file can hold the weights:

    tiled       as the engine reads them, as in a .cflow. The disk writes straight into the target
    retiled     as rows in the engine's format, as in a GGUF. They are read into a staging buffer,
                and a kernel puts them in their tiles
    converted   in any other way. They are read, rounded and tiled in NumPy, which is slow. One
                thread does all that, since each that did would keep megabytes of freed arrays

All the experts of a bank have the same shape, so one list of pieces, a recipe, serves them all.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from cflow.host.direct_io import DirectFile
from cflow.host.memory import Bytes
from cflow.host.open_file import OpenFile
from cflow.weights.layout import Entry
from cflow.weights.packing import pack_entry
from cflow.weights.retiling import Chunk, FileRows, Readable
from cflow.weights.sources import Source
from cflow.weights.tiles import Tile

PIECE_BYTES = 1 << 20
PIECE_READERS = 8  # the threads that fetch experts which come in several pieces


@dataclass(eq=False)
class Piece(ABC):
    """A part of an expert that one thread fetches."""

    size_bytes: int
    is_late: bool  # it has only weights of the expert's last matrix, so work can begin without it

    @abstractmethod
    def read(self, expert: int | None, target: Bytes, staging: Bytes) -> Callable[[], None] | None:
        """Do the part of the work that needs the disk, and return the rest, if there is any."""


class Recipe(NamedTuple):
    """The pieces that fill `size_bytes` of memory, and the test of their checksums, if any."""

    size_bytes: int
    pieces: list[Piece]
    verify: Callable[[int | None, Bytes], None] | None = None


@dataclass(eq=False)
class _TiledPiece(Piece):
    file: DirectFile
    starts: Sequence[int]  # of each expert, in the file
    offset: int  # from there

    def read(self, expert: int | None, target: Bytes, staging: Bytes) -> None:
        start = self.starts[expert or 0] + self.offset
        self.file.read_into(target[self.offset : self.offset + self.size_bytes], start)


@dataclass(eq=False)
class RetiledPiece(Piece):
    chunk: Chunk
    parts: list[FileRows]
    direct: Mapping[Readable, DirectFile]
    offset: int  # of the chunk's matrix, in the target

    def read(self, expert: int | None, target: Bytes, staging: Bytes) -> Callable[[], None]:
        starts = [part.starts[expert or 0] for part in self.parts]
        rows = self.chunk.read(starts, staging, self.direct)
        return partial(self.chunk.retile, rows, target[self.offset :], staging)


@dataclass(eq=False)
class ConvertedPiece(Piece):
    source: Source
    entry: Entry
    tile: Tile
    offset: int  # in the target
    converter: Executor

    def read(self, expert: int | None, target: Bytes, staging: Bytes) -> None:
        own = target[self.offset : self.offset + self.size_bytes]
        self.converter.submit(pack_entry, self.source, self.entry, expert, self.tile, own).result()


def tiled_recipe(
    file: OpenFile,
    direct: DirectFile,
    starts: Sequence[int],
    size_bytes: int,
    early: Sequence[Entry] | None,
    piece_bytes: int | None = None,
) -> Recipe:
    """The recipe for runs of tiles in a file. A piece is late if it has nothing of the `early`
    entries. Without those, none is."""
    step = piece_bytes or PIECE_BYTES
    pieces: list[Piece] = []
    for offset in range(0, size_bytes, step):
        end = min(offset + step, size_bytes)
        is_late = early is not None and not any(
            entry.offset < end and offset < entry.offset + entry.size_bytes for entry in early
        )
        pieces.append(_TiledPiece(end - offset, is_late, direct, starts, offset))
    return Recipe(size_bytes, pieces, lambda expert, data: file.verify(data, starts[expert or 0]))
