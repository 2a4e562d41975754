"""A GGUF file as a model. Blocks in a format that the engine has are taken over as they are."""

import math
import warnings
from pathlib import Path

import gguf
import numpy as np

from cflow.errors import CflowError, require
from cflow.formats.gguf_header import Header, StoredTensor
from cflow.formats.gguf_names import gguf_name, gguf_rows
from cflow.formats.gguf_shards import model_name, open_shards
from cflow.formats.gguf_spec import spec_from_header
from cflow.formats.gguf_tokenizer import text_from_gguf
from cflow.host.files import malformed
from cflow.host.memory import Bytes
from cflow.host.open_file import OpenFile
from cflow.model.nodes import Tensor
from cflow.model.spec import ModelSpec
from cflow.quants.formats import QUANTS, Blocks, Floats, quantise
from cflow.weights.model import Model
from cflow.weights.sources import Source

_KEPT = {quant.gguf_type: name for name, quant in QUANTS.items() if quant.gguf_type}
_KEPT |= {"F16": "f32", "BF16": "f32"}


def load_gguf(path: Path) -> Model:
    files, header = open_shards(path)
    with malformed(path, "GGUF file"):
        divisors = header.tensors.get("rope_freqs.weight")
        spec = spec_from_header(
            header, model_name(path), _vector(files, divisors) if divisors else None
        )
        source = _GgufSource(files, header, spec)
        tokenizer, card = text_from_gguf(header.setting)
    if others := sorted({tensor.type for tensor in header.tensors.values()} - _KEPT.keys()):
        warnings.warn(
            f"{path.name}: its {', '.join(others)} tensors are requantised to Q8_0.", stacklevel=2
        )
    return Model(spec, source, tokenizer, card)


def quants_from_header(header: Header, spec: ModelSpec) -> dict[str, str]:
    """The format in which each matrix is held once it is loaded, by the matrix's name."""
    matrices = (tensor for tensor in spec.graph.tensors.values() if tensor.kind == "matrix")
    return {t.name: _KEPT.get(header.tensors[gguf_name(t)].type, "q8_0") for t in matrices}


def _rows(files: list[OpenFile], stored: StoredTensor, first: int, count: int) -> Bytes:
    """[row, byte]. A vector counts as one row, and each expert's rows follow the one before's."""
    row_bytes = stored.size_bytes // math.prod(stored.shape[:-1])
    data = files[stored.shard].read(stored.offset + first * row_bytes, count * row_bytes)
    return data.reshape(count, row_bytes)


def _floats(data: Bytes, stored: StoredTensor) -> Floats:
    try:
        return gguf.dequantize(data, gguf.GGMLQuantizationType[stored.type])
    except (KeyError, NotImplementedError):
        raise CflowError(
            f"{stored.name!r} is of the type {stored.type}, which cannot be read."
        ) from None


def _vector(files: list[OpenFile], stored: StoredTensor) -> Floats:
    return _floats(_rows(files, stored, 0, 1), stored)[0]


class _GgufSource(Source):
    """Rows are read, not mapped: a mapping crashes if its file is cut short."""

    def __init__(self, files: list[OpenFile], header: Header, spec: ModelSpec) -> None:
        self.files = files
        self.stored = header.tensors
        self.spec = spec
        self.architecture = header.settings["general.architecture"]
        for tensor in spec.graph.tensors.values():
            name = gguf_name(tensor)
            require(name in self.stored, f"The tensor {name!r} is missing.")
            stored = self.stored[name]
            require(
                stored.shape == tensor.full_shape,
                f"{name!r} has the shape {stored.shape}, not {tensor.full_shape}.",
            )
            if stored.type not in _KEPT:
                _floats(_rows(files, stored, 0, 1), stored)

    def quant_of(self, tensor: Tensor) -> str:
        return _KEPT.get(self.stored[gguf_name(tensor)].type, "q8_0")

    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> Floats | Blocks:
        stored = self.stored[gguf_name(tensor)]
        wanted = gguf_rows(tensor, self.spec, self.architecture)[rows]
        if len(tensor.shape) == 1:
            return _vector(self.files, stored)[wanted]
        first, last = int(wanted.min()), int(wanted.max())
        skipped = (expert or 0) * tensor.shape[0]
        data = _rows(self.files, stored, skipped + first, last + 1 - first)
        if (np.diff(wanted) != 1).any():
            data = data[wanted - first]
        quant = QUANTS[self.quant_of(tensor)]
        if stored.type == quant.gguf_type and not quant.is_float:
            return Blocks.from_bytes(quant.name, data)
        return quantise(_floats(data, stored), quant.name)
