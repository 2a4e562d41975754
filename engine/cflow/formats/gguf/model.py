"""A GGUF file as a model. Blocks in a format that the engine has are taken over as they are."""

import math
from functools import partial
from pathlib import Path

import numpy as np

from cflow.errors import CflowError, first_few, require, warn
from cflow.formats.gguf.header import Header, StoredTensor
from cflow.formats.gguf.names import Place, places_of
from cflow.formats.gguf.shards import model_name, open_shards
from cflow.formats.gguf.spec import form_of, spec_from_header
from cflow.formats.gguf.tokenizer import text_from_gguf
from cflow.formats.tensor_names import with_spare_tensors
from cflow.host.files import malformed
from cflow.host.memory import Bytes, collector_paused
from cflow.host.open_file import OpenFile
from cflow.model.nodes import Tensor
from cflow.model.spec import ModelSpec
from cflow.quants.formats import BLOCK, QUANTS, Blocks, Floats, quantise
from cflow.weights.model import Model
from cflow.weights.retiling import FileRows
from cflow.weights.sources import Source

_KEPT = {quant.gguf_type: name for name, quant in QUANTS.items() if quant.gguf_type}


@collector_paused()
def load_gguf(path: Path) -> Model:
    files, header = open_shards(path)
    with malformed(path, "GGUF file"):
        spec = spec_from_header(header, model_name(path), partial(_vector, files))
        source = _GgufSource(files, header, spec)
        tokenizer, card = text_from_gguf(header.setting)
    _warn_of_requantising(path, {source.stored[name] for name in source.quants})
    return Model(spec, source, tokenizer, card)


def quants_from_header(header: Header, spec: ModelSpec) -> dict[str, str]:
    """The format in which each matrix is held once it is loaded, by the matrix's name."""
    return {
        name: _KEPT.get(header.tensors[place.name].type, "q8_0")
        for name, place in _checked_places(header, spec).items()
        if spec.graph.tensors[name].kind == "matrix"
    }


def _checked_places(header: Header, spec: ModelSpec) -> dict[str, Place]:
    """Where the file keeps each of our tensors. Like llama.cpp, this refuses a tensor that is left
    over: it would have changed the result."""
    form = form_of(header)
    places = places_of(spec, form, header.tensors)
    for place in places.values():
        require(place.name in header.tensors, f"The tensor {place.name!r} is missing.")
        shape = header.tensors[place.name].shape
        require(
            place.shape in (shape, (1, *shape)),  # a matrix of one row may be stored as a vector
            f"{place.name!r} has the shape {shape}, not {place.shape}.",
        )
    allowed = places_of(with_spare_tensors(spec), form, header.tensors)
    used = {place.name for place in allowed.values()}.union(form.rope_tensors)
    blocks = header.setting(f"{form.architecture}.block_count")
    guessing = tuple(f"blk.{layer}." for layer in range(spec.layers, blocks))  # see `layers_in`
    unused = [name for name in header.tensors if not (name in used or name.startswith(guessing))]
    require(
        not unused,
        f"It holds tensors that a {form.architecture} model with its settings has no "
        f"use for: {first_few(unused)}. It would be wrong to run it without them.",
    )
    return places


def _warn_of_requantising(path: Path, matrices: set[StoredTensor]) -> None:
    if others := [stored for stored in matrices if stored.type not in _KEPT]:
        types = ", ".join(sorted({stored.type for stored in others}))
        before = sum(stored.size_bytes for stored in others)
        after = QUANTS["q8_0"].row_bytes(sum(math.prod(s.shape) for s in others) // BLOCK)
        warn(
            f"{path.name}: its {types} tensors are requantised to Q8_0, since the engine has no "
            f"kernel for them. That rounds them again, and takes {after / before:.1f} times their "
            "bytes.",
            stacklevel=3,
        )


def _rows(files: list[OpenFile], stored: StoredTensor, first: int, count: int) -> Bytes:
    """Rows of a stored tensor, as [row, byte]. A vector counts as one row, and each expert's rows
    follow the one before's."""
    row_bytes = stored.size_bytes // math.prod(stored.shape[:-1])
    data = files[stored.shard].read(stored.offset + first * row_bytes, count * row_bytes)
    return data.reshape(count, row_bytes)


def _floats(data: Bytes, stored: StoredTensor) -> Floats:
    if stored.type == "F32":
        return data.view(np.float32)
    import gguf  # it is slow to import, and most files do not need it

    try:
        return gguf.dequantize(data, gguf.GGMLQuantizationType[stored.type])
    except (KeyError, NotImplementedError):
        raise CflowError(
            f"{stored.name!r} is of the type {stored.type}, which cannot be read."
        ) from None


def _vector(files: list[OpenFile], stored: StoredTensor, expert: int | None = None) -> Floats:
    return _floats(_rows(files, stored, expert or 0, 1), stored)[0]


class _GgufSource(Source):
    """The weights in a GGUF file. Rows are read, not mapped: a mapping crashes if its file is cut
    short."""

    def __init__(self, files: list[OpenFile], header: Header, spec: ModelSpec) -> None:
        self.files = files
        self.places = _checked_places(header, spec)
        self.stored = {name: header.tensors[place.name] for name, place in self.places.items()}
        self.quants = quants_from_header(header, spec)
        for stored in {stored.type: stored for stored in self.stored.values()}.values():
            if stored.type not in _KEPT:  # refuse a type now, and not at the first read
                _floats(_rows(files, stored, 0, 1), stored)

    def own_files(self) -> list[OpenFile]:
        return self.files

    def quant_of(self, tensor: Tensor) -> str:
        return self.quants.get(tensor.name, "f32")

    def file_rows(self, tensor: Tensor) -> FileRows | None:
        stored, quant = self.stored[tensor.name], self.quant_of(tensor)
        if stored.type != QUANTS[quant].gguf_type:
            return None
        file, matrix_bytes = self.files[stored.shard], stored.size_bytes // len(tensor.copies)
        starts = [(file, stored.offset + (expert or 0) * matrix_bytes) for expert in tensor.copies]
        return FileRows(quant, starts, self.places[tensor.name].rows(slice(0, tensor.shape[0])))

    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> Floats | Blocks:
        stored, place = self.stored[tensor.name], self.places[tensor.name]
        wanted = place.rows(slice(*rows.indices(tensor.shape[0])))
        if tensor.taps:
            return _floats(_rows(self.files, stored, 0, stored.shape[0]), stored).T.ravel()[wanted]
        if len(tensor.shape) == 1:
            return _vector(self.files, stored, expert)[wanted]
        first, last = int(wanted.min()), int(wanted.max())
        skipped = (expert or 0) * place.shape[-2]
        data = _rows(self.files, stored, skipped + first, last + 1 - first)
        if place.interleaved_rows or len(data) > len(wanted):
            data = data[wanted - first]
        quant = QUANTS[self.quant_of(tensor)]
        if quant.name == "f32":
            return _floats(data, stored)
        if stored.type == quant.gguf_type:
            return Blocks.from_bytes(quant.name, data)
        return quantise(_floats(data, stored), quant.name)
