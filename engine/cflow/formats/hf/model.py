"""A folder of Hugging Face safetensors as a model, without torch or transformers."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cflow.errors import CflowError, require
from cflow.families import family_of, text_half
from cflow.families.family import Config, Order
from cflow.formats.gguf.header import Header
from cflow.formats.hf import mxfp4
from cflow.formats.hf.config import spec_from_config
from cflow.formats.hf.names import Location, TensorIndex
from cflow.formats.hf.quantised import Dequantised, as_read, check_quantisation
from cflow.formats.hf.tokenizer import TOKENIZER_FILE_PATTERNS, text_from_folder
from cflow.formats.tensor_files import TensorFile
from cflow.formats.tensor_names import key_of, stored_rows
from cflow.host.files import malformed, read_bytes, read_json
from cflow.model.nodes import Tensor
from cflow.model.spec import ModelSpec
from cflow.quants.formats import BLOCK, QUANTS, Blocks, Floats
from cflow.weights.model import Model
from cflow.weights.retiling import FilePlace, FileRows
from cflow.weights.sources import Origin, Quantised, Source, row_chunks

SMALL_FILE_PATTERNS = ["*config.json", *TOKENIZER_FILE_PATTERNS]
CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_DTYPE_KEYS = "dtype", "torch_dtype"  # transformers 5 writes the first, and older ones the second
_DTYPE_QUANTS = {"bfloat16": "bf16", "float16": "f16"}


def read_spec(path: Path, name: str, *, to_run: bool = False) -> ModelSpec:
    """The spec in a config.json. If the stored weights are `to_run`, they must also be in a form
    that is read."""
    with malformed(path, "config"):
        config = read_json(path)
        spec = spec_from_config(config, name, to_run=True)
        if to_run:
            check_quantisation(config, name)
    return spec


def has_weights(folder: Path) -> bool:
    try:
        return all(path.exists() for path in _shards(folder))
    except CflowError:
        return False


def load_folder(folder: Path, name: str) -> Model:
    spec = read_spec(folder / CONFIG, name, to_run=True)
    config = read_json(folder / CONFIG)
    source = _Safetensors(folder, spec, config)
    spec = spec.replace(tied_head=source.head_is_tied())
    source.index.check_against(spec.graph)
    return Model(spec, source, *text_from_folder(folder, config))


def check_tensors(header: Header, spec: ModelSpec) -> dict[str, str]:
    """Raise if `load_folder` would refuse these tensors, and otherwise give the format in which it
    holds each matrix, by the matrix's name. `header.settings` is config.json."""
    index = TensorIndex(spec.name, spec, family_of(header.settings))
    for key, (shape, dtype) in as_read(header.tensors, header.settings)[0].items():
        index.add(key, shape, dtype)
    index.check_against(spec.graph)
    return {name: index.quant_of(tensor) for name, tensor in spec.graph.tensors.items()}


def declared_quant(config: Config) -> str:
    """The format in which a config.json says that its weights are stored."""
    settings = (part.get(key) for part in (config, text_half(config)) for key in _DTYPE_KEYS)
    return _DTYPE_QUANTS.get(str(next(filter(None, settings), None)), "f32")


def folder_of(model: Model) -> Path | None:
    """The Hugging Face folder that a model was loaded from, if its weights are only rounded."""
    source = model.weights.source
    source = source.source if type(source) is Quantised else source
    return source.folder if isinstance(source, _Safetensors) else None


def shards_in_index(index: bytes) -> list[str]:
    """The names of the files that hold a model's weights. They lie beside the index."""
    return sorted({Path(name).name for name in json.loads(index)["weight_map"].values()})


def _shards(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    require(
        (folder / INDEX).exists(),
        f"{folder} has no model.safetensors and no {INDEX}. Other formats of weights are not read; "
        "for a config alone, use cflow.load_spec.",
    )
    with malformed(folder / INDEX, "index"):
        return [folder / name for name in shards_in_index(read_bytes(folder / INDEX))]


class _Safetensors(Source):
    """The weights in a folder's safetensors files."""

    def __init__(self, folder: Path, spec: ModelSpec, config: Config) -> None:
        family = family_of(config)
        self.folder, self.gain_offset = folder.absolute(), family.gain_offset
        self.whole_gains = family.whole_gains
        self.index = TensorIndex(self.folder, spec, family)
        self._transposed: tuple[Location, NDArray[Any]] | None = None  # one that is partly read
        files: dict[str, TensorFile] = {}
        for path in _shards(self.folder):
            require(path.exists(), f"The shard {path} is missing. Download the model again.")
            shard = TensorFile(path)
            shard.file.take_fingerprint()
            for key in shard.tensors:
                require(key not in files, f"{self.folder} holds the tensor {key!r} twice.")
                files[key] = shard
        self._origin = Origin(list(dict.fromkeys(f.file for f in files.values())), (config,))
        with malformed(self.folder / CONFIG, "config"):
            listing, scaled = as_read({key: f.tensors[key] for key, f in files.items()}, config)
        self._shard_of: dict[str, tuple[TensorFile | Dequantised, str]] = {}  # with its key there
        for key, (shape, dtype) in listing.items():
            file = Dequantised(scaled[key], files) if key in scaled else files[key]
            self._shard_of[self.index.add(key, shape, dtype)] = file, key

    def head_is_tied(self) -> bool:
        """Whether the head is the embedding. The config's flag can contradict the tensors, and the
        tensors are what there is."""
        spec = self.index.spec
        if not (spec.tied_head and self.index.has_head()):
            return spec.tied_head
        head, embedding = self.index.head(), spec.graph.tensors["embedding"]
        widen = self.quant_of(head) != self.quant_of(embedding)
        first, second = (self.index.locate(tensor, None) for tensor in (head, embedding))
        return all(
            np.array_equal(
                self._values(head, first, rows, widen=widen),
                self._values(embedding, second, rows, widen=widen),
            )
            for rows in row_chunks(head)
        )

    def quant_of(self, tensor: Tensor) -> str:
        return self.index.quant_of(tensor)

    def origin(self, tensors: Sequence[Tensor]) -> Origin:
        return self._origin

    def file_rows(self, tensor: Tensor) -> FileRows | None:
        quant = self.quant_of(tensor)
        starts: list[FilePlace] = []
        for expert in tensor.copies:
            place = self.index.locate(tensor, expert)
            if place.scales:
                starts.append((self._reordered(place, len(tensor.copies)), 0))
                continue
            shard, key = self._shard_of[place.name]
            if (
                not isinstance(shard, TensorFile)
                or shard.tensors[key].type != QUANTS[quant].gguf_type
                or place.transposed
            ):
                return None
            starts.append(self._start(place.name, place.index, len(tensor.copies)))
        order, rows = self._order(tensor, place, slice(0, tensor.shape[0]))
        return FileRows(quant, starts, rows) if order.columns is None else None

    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> Floats | Blocks:
        quant, place = self.quant_of(tensor), self.index.locate(tensor, expert)
        if place.scales:
            wanted = self._order(tensor, place, rows)[1]
            first = int(wanted.min())
            row_bytes = QUANTS[quant].row_bytes(-(-tensor.shape[1] // BLOCK))
            data = np.empty((wanted.max() + 1 - first, row_bytes), np.uint8)
            self._reordered(place, len(tensor.copies)).fill(data.ravel(), first * row_bytes)
            return Blocks.from_bytes(quant, data[wanted - first])
        values = self._values(tensor, place, rows, widen=quant == "f32")
        if quant == "f32":
            return values
        return Blocks.from_bytes(quant, np.ascontiguousarray(values).view(np.uint8))

    def _start(self, name: str, index: int | None, copies: int) -> FilePlace:
        """Where a stored tensor starts, or one expert's part of it."""
        shard, key = self._shard_of[name]
        assert isinstance(shard, TensorFile)
        stored = shard.tensors[key]
        return shard.file, stored.offset + (index or 0) * stored.size_bytes // copies

    def _reordered(self, place: Location, copies: int) -> mxfp4.Reordered:
        names = (place.name, place.scales)
        return mxfp4.Reordered(*(self._start(name, place.index, copies) for name in names))

    def _order(
        self, tensor: Tensor, place: Location, rows: slice
    ) -> tuple[Order, NDArray[np.int64]]:
        """The family's order for this tensor, and where these rows of ours are stored."""
        order = self.index.orders.get(key_of(tensor)[0], Order())
        wanted = np.arange(rows.start, rows.stop) if order.rows is None else order.rows[rows]
        return order, stored_rows(wanted, place.runs, place.part)

    def _values(self, tensor: Tensor, place: Location, rows: slice, *, widen: bool) -> NDArray[Any]:
        order, wanted = self._order(tensor, place, rows)
        file, key = self._shard_of[place.name]
        if tensor.taps:
            return file.read(key).T.ravel()[wanted]
        if place.transposed:  # our rows are spread over all of it, so it is read only once
            kept = self._transposed
            if kept is None or kept[0] != place:
                kept = place, file.read(key, None, place.index, widen=widen).T
            self._transposed = kept if rows.stop < tensor.shape[0] else None
            return np.ascontiguousarray(kept[1][wanted])
        first, last = int(wanted.min()), int(wanted.max())
        values = file.read(key, slice(first, last + 1), place.index, widen=widen)
        if order.rows is not None or len(values) > len(wanted):
            values = values[wanted - first]
        if order.columns is not None:
            values = values.take(order.columns, axis=1)
        if tensor.kind == "rates":  # checkpoints hold their logarithms
            return np.exp(values)
        has_offset = tensor.kind == "gain" and key_of(tensor)[0] not in self.whole_gains
        return values + self.gain_offset if self.gain_offset and has_offset else values
