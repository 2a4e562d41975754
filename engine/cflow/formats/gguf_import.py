"""A GGUF file of the Llama family as a model. Q4_0 and Q8_0 blocks are taken over as they are."""

import struct
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from cflow.errors import CflowError, check_int, require
from cflow.formats.gguf_names import gguf_name, gguf_rows
from cflow.formats.gguf_tokenizer import text_from_gguf
from cflow.host.files import malformed, read_bytes
from cflow.host.open_file import OpenFile
from cflow.model.nodes import MAX_WIDTH, Tensor
from cflow.model.spec import ModelSpec
from cflow.quants.formats import QUANTS, Blocks, Floats, quantise
from cflow.weights.model import Model
from cflow.weights.sources import Source

ARCHITECTURES = ("llama", "qwen2", "qwen3")
_KEPT = {quant.gguf_type: name for name, quant in QUANTS.items() if quant.gguf_type}
_KEPT |= {"F16": "f32", "BF16": "f32"}
_REQUIRED = object()


class _Reader(gguf.GGUFReader):
    """The library trusts the sizes in a file, and reads past its end without noticing."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        end = int(offset) + int(count) * np.dtype(dtype).itemsize
        require(
            end <= len(self.data),
            "The file is truncated or corrupt: it describes more than it holds.",
        )
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == gguf.GGUFValueType.ARRAY:
            check_int(
                "The length of an array", self._get(orig_offs + 4, np.uint64)[0], 0, MAX_WIDTH
            )
        return super()._get_field_parts(orig_offs, raw_type)

    def setting(self, key: str, default: Any = _REQUIRED) -> Any:
        if key not in self.fields and default is not _REQUIRED:
            return default
        return self.fields[key].contents()


def load_gguf(path: Path) -> Model:
    with malformed(path, "GGUF file"):
        file, reader = _open(path)
        architecture = reader.setting("general.architecture")
        require(
            architecture in ARCHITECTURES,
            f"The architecture {architecture!r} is unknown in GGUF. These are known: "
            f"{', '.join(ARCHITECTURES)}.",
        )
        require(
            reader.setting("split.count", 1) <= 1,
            "This is one shard of several. Join them with llama-gguf-split.",
        )
        stored = {tensor.name: tensor for tensor in reader.tensors}
        spec = _spec(reader, architecture, stored, path.stem)
        source = _GgufSource(file, stored, spec, architecture)
        tokenizer, card = text_from_gguf(reader.setting)
    if others := sorted({tensor.tensor_type.name for tensor in stored.values()} - _KEPT.keys()):
        warnings.warn(
            f"{path.name}: its {', '.join(others)} tensors are requantised to Q8_0.", stacklevel=2
        )
    return Model(spec, source, tokenizer, card)


def _open(path: Path) -> tuple[OpenFile, _Reader]:
    start = read_bytes(path, 24)
    require(
        len(start) == 24 and start.startswith(b"GGUF"),
        "This is not a GGUF file, or it is truncated.",
    )
    version, tensors, settings = struct.unpack("<IQQ", start[4:])
    require(
        version in (2, 3), f"GGUF version {version} is not read; only little-endian 2 and 3 are."
    )
    require(max(tensors, settings) < 1 << 20, "The header is corrupt: its sizes are absurd.")
    file = OpenFile(path)
    file.take_fingerprint()
    reader = _Reader(path)
    require(file.has_its_name(), "The file was replaced while it was being opened. Load it again.")
    return file, reader


def _spec(reader: _Reader, architecture: str, stored: dict[str, Any], name: str) -> ModelSpec:
    def setting(key: str, *default: Any) -> Any:
        return reader.setting(f"{architecture}.{key}", *default)

    width, heads = setting("embedding_length"), setting("attention.head_count")
    head_dim = check_int("head_dim", setting("attention.key_length", width // heads), 1, MAX_WIDTH)
    require(
        setting("rope.dimension_count", head_dim) == head_dim,
        "Partial RoPE is not implemented in GGUF.",
    )
    scaling = setting("rope.scaling.type", "linear")
    divisors = np.ones(head_dim // 2)
    require(scaling in ("none", "linear"), f"The RoPE scaling {scaling!r} is not implemented.")
    if scaling == "linear":
        divisors *= setting("rope.scaling.factor", setting("rope.scale_linear", 1)) or 1
    if "rope_freqs.weight" in stored:
        divisors *= stored["rope_freqs.weight"].data
    experts, hidden = setting("expert_count", 0), setting("feed_forward_length")
    return ModelSpec(
        name=name,
        width=width,
        layers=setting("block_count"),
        vocab_size=int(stored["token_embd.weight"].shape[1]),
        heads=heads,
        kv_heads=setting("attention.head_count_kv", heads),
        head_dim=head_dim,
        dense_width=0 if experts else hidden,
        experts=experts,
        expert_width=hidden if experts else 0,
        top_k=setting("expert_used_count", 0),
        activation="swiglu",
        norm_eps=setting("attention.layer_norm_rms_epsilon"),
        rope_theta=setting("rope.freq_base", 10000.0),
        rope_scaling=tuple(divisors.tolist()) if (divisors != 1).any() else None,
        qk_norm="head" if architecture == "qwen3" else None,
        qkv_bias="blk.0.attn_q.bias" in stored,
        out_bias="blk.0.attn_output.bias" in stored,
        dense_bias="blk.0.ffn_up.bias" in stored,
        tied_head="output.weight" not in stored,
    )


@dataclass(frozen=True)
class _Stored:
    """Where a tensor lies in the file. A vector counts as one row."""

    kind: gguf.GGMLQuantizationType
    offset: int
    dtype: np.dtype[Any]  # of a row's items: floats, or the bytes of quant blocks
    row_bytes: int


class _GgufSource(Source):
    """The library maps the file, which crashes if the file is cut short. So it only parses the
    header, and the rows are read here."""

    def __init__(
        self, file: OpenFile, stored: dict[str, Any], spec: ModelSpec, architecture: str
    ) -> None:
        self.file = file
        self.stored = {
            name: _Stored(
                t.tensor_type, t.data_offset, t.data.dtype, t.data.shape[-1] * t.data.itemsize
            )
            for name, t in stored.items()
            if t.data.ndim
        }
        self.spec = spec
        self.architecture = architecture
        for tensor in spec.graph.tensors.values():
            name = gguf_name(tensor)
            require(name in stored, f"The tensor {name!r} is missing.")
            shape = tuple(reversed(stored[name].shape.tolist()))
            require(
                shape == tensor.full_shape,
                f"{name!r} has the shape {shape}, not {tensor.full_shape}.",
            )
            try:
                self.read(tensor, 0 if tensor.experts else None, slice(0, 1))
            except NotImplementedError:
                kind = stored[name].tensor_type.name
                raise CflowError(f"{name!r} is of the type {kind}, which cannot be read.") from None

    def quant_of(self, tensor: Tensor) -> str:
        return _KEPT.get(self.stored[gguf_name(tensor)].kind.name, "q8_0")

    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> Floats | Blocks:
        stored = self.stored[gguf_name(tensor)]
        wanted = gguf_rows(tensor, self.spec, self.architecture)[rows]
        if len(tensor.shape) == 1:
            values = gguf.dequantize(self._rows(stored, 0, 1)[0], stored.kind)
            return values.astype(np.float32)[wanted]
        first, last = int(wanted.min()), int(wanted.max())
        skipped = (expert or 0) * tensor.shape[0]
        data = self._rows(stored, skipped + first, last + 1 - first)[wanted - first]
        quant = QUANTS[self.quant_of(tensor)]
        if stored.kind.name == quant.gguf_type and not quant.is_float:
            return Blocks.from_bytes(quant.name, data)
        return quantise(gguf.dequantize(data, stored.kind), quant.name)

    def _rows(self, stored: _Stored, first: int, count: int) -> np.ndarray:
        data = self.file.read(stored.offset + first * stored.row_bytes, count * stored.row_bytes)
        return data.view(stored.dtype).reshape(count, -1)
