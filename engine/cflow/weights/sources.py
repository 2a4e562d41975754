"""Sources of weights: wherever tensors can be read from, and the rounding of their matrices."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cflow.host.open_file import OpenFile
from cflow.model.nodes import Tensor
from cflow.quants.formats import BLOCK, QUANTS, Blocks, Floats, quantise
from cflow.weights.retiling import FileRows

Progress = Callable[[int, int], None]  # (done, total); it may raise to cancel the work
_CHUNK_VALUES = 1 << 19  # floats held at a time: they stay in cache until they are quantised


class Origin(NamedTuple):
    """All that decides the values of some tensors, and so whether a copy of them is still right."""

    files: list[OpenFile]
    settings: tuple[object, ...] = ()  # as plain JSON, such as the formats that they are rounded to


class Source(ABC):
    """Somewhere that tensors can be read from, a few rows at a time."""

    def quant_of(self, tensor: Tensor) -> str:
        """How a matrix is stored."""
        return "f32"

    @abstractmethod
    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> Floats | Blocks: ...

    def file_rows(self, tensor: Tensor) -> FileRows | None:
        """Where a file has a matrix's rows, if `read` gives them just as they are there. Loading
        then takes a much faster way, and does not call `read`."""
        return None

    def own_files(self) -> list[OpenFile]:
        """The files that it reads, if we can write their format. A save must not replace them."""
        return []

    def origin(self, tensors: Sequence[Tensor]) -> Origin | None:
        """Where these tensors come from, or None if files and settings do not decide them."""
        return Origin(files) if (files := self.own_files()) else None

    def floats(self, tensor: Tensor) -> Floats:
        """The whole tensor, all its experts included, dequantised."""
        whole = slice(0, tensor.shape[0])
        parts = [self.read(tensor, expert, whole) for expert in tensor.copies]
        arrays = [p.floats(tensor.shape[1]) if isinstance(p, Blocks) else p for p in parts]
        return np.stack(arrays).reshape(tensor.full_shape)

    def blocks(self, tensor: Tensor, expert: int | None) -> Blocks:
        """One whole matrix, as it is stored."""
        whole = self.read(tensor, expert, slice(0, tensor.shape[0]))
        return quantise(whole, self.quant_of(tensor))


@dataclass
class Arrays(Source):
    """Tensors that are already in memory."""

    values: dict[str, Floats]

    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> Floats:
        array = self.values[tensor.name]
        return (array if expert is None else array[expert])[rows]


@dataclass
class Derived(Source):
    """Weights that are made from those of another source."""

    source: Source

    def own_files(self) -> list[OpenFile]:
        return self.source.own_files()

    def origin(self, tensors: Sequence[Tensor]) -> Origin | None:
        return None


@dataclass
class Quantised(Derived):
    """Another source, with its matrices rounded as they are read."""

    quant: str | None  # None leaves them as they are stored
    exceptions: dict[str, str] = field(default_factory=dict)  # a matrix's name -> its own format

    def quant_of(self, tensor: Tensor) -> str:
        if tensor.name in self.exceptions:
            return self.exceptions[tensor.name]
        return quant_for(tensor, self.quant) if self.quant else self.source.quant_of(tensor)

    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> Floats | Blocks:
        values = self.source.read(tensor, expert, rows)
        return quantise(values, self.quant_of(tensor)) if tensor.kind == "matrix" else values

    def file_rows(self, tensor: Tensor) -> FileRows | None:
        is_kept = self.quant_of(tensor) == self.source.quant_of(tensor)
        return self.source.file_rows(tensor) if is_kept else None

    def origin(self, tensors: Sequence[Tensor]) -> Origin | None:
        origin, quants = self.source.origin(tensors), list(map(self.quant_of, tensors))
        if origin is None or quants == list(map(self.source.quant_of, tensors)):
            return origin
        return Origin(origin.files, (*origin.settings, quants))


def quant_for(tensor: Tensor, quant: str) -> str:
    """The format of one matrix in a model that is stored in `quant`."""
    companion = QUANTS[quant].companion
    if companion and not tensor.feed_forward:
        return companion
    return quant_for_columns(tensor.shape[-1], quant)


def quant_for_columns(columns: int, quant: str) -> str:
    """The format for rows of so many columns. A row that is no whole number of super-blocks takes a
    format that has none. It is the same one as in llama.cpp, except that Q8_0 stands for
    llama.cpp's Q5_1."""
    stored = QUANTS[quant]
    is_narrow = columns % (BLOCK * stored.span)
    return stored.narrow_stand_in if stored.narrow_stand_in and is_narrow else quant


def row_chunks(tensor: Tensor) -> Iterator[slice]:
    rows = max(1, _CHUNK_VALUES // (tensor.shape[1] + BLOCK))
    for start in range(0, tensor.shape[0], rows):
        yield slice(start, min(start + rows, tensor.shape[0]))
