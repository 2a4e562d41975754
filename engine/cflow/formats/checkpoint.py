"""Checkpoints: one safetensors file with a model and, during training, the optimiser's state."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cflow.errors import require
from cflow.formats.description import VERSION, describe, interpret
from cflow.formats.tensor_files import TensorFile
from cflow.host.files import check_version, malformed, replacing
from cflow.host.limits import require_memory
from cflow.host.open_file import CheckedSpan, OpenFile
from cflow.model.nodes import Tensor
from cflow.quants.formats import BLOCK, Blocks, Floats
from cflow.weights.model import Model
from cflow.weights.sources import Source, quant_for

_KEY = "cflow"
_STATE = "optimiser/"


def save_checkpoint(model: Model, path: Path, state: Mapping[str, Floats] | None = None) -> None:
    """Write a model, and an optimiser's `state` if there is one. Float tensors keep their shape. A
    quantised one is stored as a row of bytes for each row."""
    from safetensors.numpy import save

    source = model.weights.source
    size = model.layout().size_bytes
    require_memory(
        3 * size, "Writing a checkpoint", "Save a .cflow, which is written a tensor at a time."
    )
    arrays: dict[str, Any] = {_STATE + name: value for name, value in (state or {}).items()}
    quants = {}
    for name, tensor in model.spec.graph.tensors.items():
        if tensor.kind != "matrix" or source.quant_of(tensor) == "f32":
            arrays[name] = source.floats(tensor)
            continue
        quants[name] = source.quant_of(tensor)
        parts = [source.blocks(tensor, expert) for expert in tensor.copies]
        arrays[name] = np.stack([p.to_bytes() for p in parts]).reshape(*tensor.full_shape[:-1], -1)
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = {"version": VERSION, "quants": quants} | describe(model)
    header["checksums"] = {name: zlib.crc32(array) for name, array in arrays.items()}
    header["header_checksum"] = zlib.crc32(_compact(header).encode())
    with replacing(path, holds_weights=True) as partial:
        partial.write_bytes(save(arrays, {_KEY: _compact(header)}))


def is_checkpoint(path: Path) -> bool:
    """Whether a safetensors file is one of ours."""
    return _KEY in TensorFile(path).metadata


def load_checkpoint(path: Path) -> Model:
    file, header = _open_verified(path)
    with malformed(path, "checkpoint"):
        spec, tokenizer, card = interpret(header)
        source = _CheckpointSource(file, header["quants"])
        for tensor in spec.graph.tensors.values():
            source.check(tensor)
    return Model(spec, source, tokenizer, card)


def load_optimiser_state(path: Path) -> dict[str, Floats]:
    file, _ = _open_verified(path)
    names = [name for name in file.tensors if name.startswith(_STATE)]
    return {name.removeprefix(_STATE): file.read(name) for name in names}


def _compact(header: dict[str, Any]) -> str:
    return json.dumps(header, separators=(",", ":"))


def _open_verified(path: Path) -> tuple[TensorFile, dict[str, Any]]:
    stored = TensorFile(path)
    require(
        _KEY in stored.metadata,
        f"{path} is not a checkpoint of cflow-lab's. If it is only a part of a model, give its "
        "folder.",
    )
    with malformed(path, "checkpoint"):
        header = json.loads(stored.metadata[_KEY])
        check_version(header["version"], VERSION, "checkpoint")
        if "checksums" in header or "header_checksum" in header:
            _verify(stored, header)
        else:  # it was written before checkpoints had checksums
            stored.file.take_fingerprint()
    return stored, header


def _verify(stored: TensorFile, header: dict[str, Any]) -> None:
    rest = {key: value for key, value in header.items() if key != "header_checksum"}
    require(
        zlib.crc32(_compact(rest).encode()) == header["header_checksum"]
        and header["checksums"].keys() == stored.tensors.keys(),
        "The header is corrupt: its checksum is wrong. Get a fresh copy.",
    )
    stored.file.spans = sorted(
        CheckedSpan(tensor.offset, tensor.size_bytes, header["checksums"][name])
        for name, tensor in stored.tensors.items()
    )
    for span in stored.file.spans:
        stored.file.verify_span(span)


class _CheckpointSource(Source):
    """The weights in a checkpoint."""

    def __init__(self, file: TensorFile, quants: dict[str, str]) -> None:
        self.file, self.quants = file, quants

    def own_files(self) -> list[OpenFile]:
        return [self.file.file]

    def check(self, tensor: Tensor) -> None:
        require(tensor.name in self.file.tensors, f"The tensor {tensor.name!r} is missing.")
        shape = list(tensor.full_shape)
        dtype = "F32"
        if (quant := self.quant_of(tensor)) != "f32":
            require(
                tensor.kind == "matrix" and quant_for(tensor, quant) == quant,
                f"{tensor.name!r} cannot be {quant}.",
            )
            shape[-1] = Blocks.zeros(quant, 1, -(-shape[-1] // BLOCK)).to_bytes().size
            dtype = "U8"
        stored = self.file.tensors[tensor.name]
        require(
            (list(stored.shape), stored.type) == (shape, dtype),
            f"The tensor {tensor.name!r} does not have the shape and type that the graph needs.",
        )

    def quant_of(self, tensor: Tensor) -> str:
        return self.quants.get(tensor.name, "f32")

    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> Floats | Blocks:
        values = self.file.read(tensor.name, rows, expert)
        quant = self.quant_of(tensor)
        return values if quant == "f32" else Blocks.from_bytes(quant, values)
