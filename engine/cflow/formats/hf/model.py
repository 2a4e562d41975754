"""A folder of Hugging Face safetensors as a model, without torch or transformers."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cflow.errors import CflowError, first_few, require
from cflow.families import family_of, text_half
from cflow.families.family import LAYER, Config, Family, Order, StoredPart
from cflow.formats.gguf.header import Header
from cflow.formats.gguf.names import key_of, stored_rows, with_spare_tensors
from cflow.formats.hf import mxfp4
from cflow.formats.hf.config import spec_from_config
from cflow.formats.hf.quantised import Dequantised, as_read, check_quantisation
from cflow.formats.hf.tokenizer import TOKENIZER_FILE_PATTERNS, text_from_folder
from cflow.formats.tensor_files import TensorFile
from cflow.host.files import malformed, read_bytes, read_json
from cflow.model.graph import Graph
from cflow.model.nodes import Tensor
from cflow.model.spec import ModelSpec
from cflow.quants.formats import BLOCK, QUANTS, Blocks, Floats
from cflow.weights.model import Model
from cflow.weights.retiling import FilePlace, FileRows
from cflow.weights.sources import Quantised, Source, row_chunks

SMALL_FILE_PATTERNS = ["*config.json", *TOKENIZER_FILE_PATTERNS]
CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_DTYPE_KEYS = (
    "dtype",
    "torch_dtype",
)  # transformers 5 writes the first, and earlier ones the other
_DTYPE_QUANTS = {"bfloat16": "bf16", "float16": "f16"}
_KEPT_QUANTS = {"BF16": "bf16", "F16": "f16", "U8": "mxfp4"}  # by the type of a stored tensor

# Our name, without its layer -> the module that holds it, unless the family says otherwise.
_MODULES = {
    "embedding": "embed_tokens",
    "head.norm": "norm",
    "head.table": "lm_head",
    "attention.norm": LAYER + "input_layernorm",
    "attention.query": LAYER + "self_attn.q_proj",
    "attention.key": LAYER + "self_attn.k_proj",
    "attention.value": LAYER + "self_attn.v_proj",
    "attention.query_norm": LAYER + "self_attn.q_norm",
    "attention.key_norm": LAYER + "self_attn.k_norm",
    "attention.out": LAYER + "self_attn.o_proj",
    "dense.norm": LAYER + "post_attention_layernorm",
    "dense.gate": LAYER + "mlp.gate_proj",
    "dense.up": LAYER + "mlp.up_proj",
    "dense.down": LAYER + "mlp.down_proj",
    "experts.norm": LAYER + "post_attention_layernorm",
    "experts.router": LAYER + "mlp.gate",
    "experts.gate": LAYER + "mlp.experts.{e}.gate_proj",
    "experts.up": LAYER + "mlp.experts.{e}.up_proj",
    "experts.down": LAYER + "mlp.experts.{e}.down_proj",
}
# In any family, a layer's experts may also come in two tensors that hold them all.
_FUSED = {
    "experts.gate": StoredPart(LAYER + "mlp.experts.gate_up_proj", 0, 2),
    "experts.up": StoredPart(LAYER + "mlp.experts.gate_up_proj", 1, 2),
    "experts.down": StoredPart(LAYER + "mlp.experts.down_proj", 0, 1),
}
# A multimodal model has its text model under this prefix. The towers, which turn pictures and
# sound into embeddings, and the projections after them, play no part in a prompt of text.
_TEXT_MODEL = "language_model."
_TOWERS = (
    *("vision_tower.*", "audio_tower.*", "visual.*"),
    *("multi_modal_projector.*", "embed_vision.*", "embed_audio.*"),
)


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
    index = _Index(spec.name, spec, family_of(header.settings))
    stored = {key: (list(tensor.shape), tensor.type) for key, tensor in header.tensors.items()}
    for key, (shape, dtype) in as_read(stored, header.settings)[0].items():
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


@dataclass(frozen=True)
class _Place:
    """Our rows within a stored tensor. Its parts take turns, each with a run of rows."""

    name: str
    runs: tuple[int, ...]
    part: int = 0
    index: int | None = None  # in a tensor that holds all the experts
    transposed: bool = False
    scales: str = ""  # in MXFP4, `name` holds only the codes, and this tensor their scales


class _Index:
    """Which stored tensor holds each of ours. It needs only the files' headers."""

    def __init__(self, where: Path | str, spec: ModelSpec, family: Family) -> None:
        self.where, self.spec = where, spec
        # A model has to pickle, and a whole Family, with its functions, does not.
        self.modules, self.prefix = family.modules, family.prefix
        self.unused, self.transposed = family.unused, family.transposed
        self.rows = {key_of(t)[0]: t.shape[0] for t in spec.graph.tensors.values()}
        self.fused = _FUSED | dict(family.fused)
        self.orders = family.orders(spec)
        self.stored: dict[str, tuple[list[int], str]] = {}  # a name -> its shape and type
        self._quants: dict[str, str] = {}  # what `quant_of` has found

    def add(self, key: str, shape: Sequence[int], dtype: str) -> str:
        """Note a stored tensor, and return its name without prefixes."""
        name = key
        for prefix in ("model.", _TEXT_MODEL, self.prefix, "model."):
            name = name.removeprefix(prefix)
        require(name not in self.stored, f"{self.where} holds the tensor {name!r} twice.")
        self.stored[name] = list(shape), dtype
        return name

    def has_head(self) -> bool:
        return any(place.name in self.stored for place in self._candidates(self.head(), None))

    def check_against(self, graph: Graph) -> None:
        """Refuse a tensor that is missing, misshapen or left over."""
        require(
            self.spec.tied_head or self.has_head(),
            f"{self.where} has no output head, and config.json does not tie it to the "
            "embedding. A classifier or an embedding model has no logits: use the language "
            "model that it was made from. If the head is tied, set tie_word_embeddings.",
        )
        places = [self.locate(t, expert) for t in graph.tensors.values() for expert in t.copies]
        used = {name for place in places for name in (place.name, place.scales)}
        spare = with_spare_tensors(self.spec).graph.tensors
        optional = [self.head(), *(spare[name] for name in spare.keys() - graph.tensors.keys())]
        used |= {place.name for tensor in optional for place in self._candidates(tensor, None)}
        unused = ("*rotary_emb.inv_freq", *_TOWERS, *self.unused)
        left_over = sorted(
            name
            for name in self.stored.keys() - used
            if not any(fnmatchcase(name, pattern) for pattern in unused)
        )
        if left_over:
            raise CflowError(
                f"{self.where} holds weights that its config.json has no place for: "
                f"{first_few(left_over)}. It would be wrong to run it without them. Use "
                "the config.json that was saved with them, or save the language model alone."
            )

    def locate(self, tensor: Tensor, expert: int | None) -> _Place:
        candidates = list(self._candidates(tensor, expert))
        place = next((place for place in candidates if place.name in self.stored), None)
        if place is None:
            raise CflowError(f"{self.where} lacks the tensor {candidates[0].name!r}.")
        shape = [tensor.shape[0] // place.runs[place.part] * sum(place.runs), *tensor.shape[1:]]
        shape = shape[::-1] if place.transposed else shape
        shape = [shape[0] // tensor.taps, 1, tensor.taps] if tensor.taps else shape
        shape = shape if place.index is None else [tensor.experts, *shape]
        if place.scales:
            for name, part in zip((place.name, place.scales), mxfp4.shapes(shape), strict=True):
                self._check(name, part, ("U8",))
        else:
            self._check(place.name, shape, ("F32", "F16", "BF16"))
        return place

    def _check(self, name: str, shape: list[int], dtypes: Sequence[str]) -> None:
        require(name in self.stored, f"{self.where} lacks the tensor {name!r}.")
        stored_shape, dtype = self.stored[name]
        require(
            stored_shape == shape,
            f"In {self.where}, {name!r} has the shape {stored_shape}, but config.json "
            f"implies {shape}. They do not belong together.",
        )
        require(
            dtype in dtypes,
            f"In {self.where}, {name!r} is {dtype}. It is read only as {' or '.join(dtypes)}.",
        )

    def quant_of(self, tensor: Tensor) -> str:
        """A matrix of 16-bit floats or MXFP4 keeps its type, if all its experts have the same."""
        if tensor.name not in self._quants:
            types = {self.stored[self.locate(tensor, expert).name][1] for expert in tensor.copies}
            is_kept = tensor.kind == "matrix" and len(types) == 1
            self._quants[tensor.name] = _KEPT_QUANTS.get(types.pop(), "f32") if is_kept else "f32"
        return self._quants[tensor.name]

    def head(self) -> Tensor:
        return Tensor("head.table", (self.spec.vocab_size, self.spec.width), "matrix")

    def _has_transposed_experts(self, layer: str | None) -> bool:
        """Whether a layer's fused experts are stored as [expert, inputs, outputs]. Qwen3-VL was
        published so, and transformers saves it the other way, so only the shapes can tell. One of
        the two may be square, but never both."""
        experts, width, hidden = self.spec.experts, self.spec.width, self.spec.expert_width
        names = (_FUSED[key].name.format(l=layer) for key in ("experts.gate", "experts.down"))
        shapes = [self.stored[name][0] for name in names if name in self.stored]
        return shapes == [[experts, width, 2 * hidden], [experts, hidden, width]]

    def _candidates(self, tensor: Tensor, expert: int | None) -> Iterator[_Place]:
        key, layer = key_of(tensor)
        kind = "bias" if tensor.kind == "bias" else "weight"
        is_matrix = tensor.kind == "matrix"
        transposed = self.transposed and is_matrix and layer is not None
        fused = self.fused.get(key)
        for module in filter(None, (self.modules.get(key), _MODULES.get(key))):
            if fused and fused.name == module + ".{kind}":  # this module holds more than Llama's
                continue
            name = f"{module.format(l=layer, e=expert)}.{kind}"
            yield _Place(name, tensor.shape[:1], transposed=transposed)
            if len(tensor.shape) == 1:  # a vector may belong to no module of its own
                yield _Place(module.format(l=layer, e=expert), tensor.shape[:1])
        if fused:
            turns = getattr(self.spec, fused.turns) if fused.turns else 1
            keys = {other.part: k for k, other in self.fused.items() if other.name == fused.name}
            runs = tuple(self.rows[keys[part]] // turns for part in range(fused.parts))
            name = fused.name.format(l=layer, kind=kind)
            name += "_bias" if kind == "bias" and "{kind}" not in fused.name else ""
            transposed |= is_matrix and fused.transposed
            transposed |= is_matrix and expert is not None and self._has_transposed_experts(layer)
            yield _Place(name, runs, fused.part, expert, transposed)
            if is_matrix:
                yield _Place(f"{name}_blocks", runs, fused.part, expert, scales=f"{name}_scales")


class _Safetensors(Source):
    """The weights in a folder's safetensors files."""

    def __init__(self, folder: Path, spec: ModelSpec, config: Config) -> None:
        family = family_of(config)
        self.folder, self.gain_offset = folder.absolute(), family.gain_offset
        self.whole_gains = family.whole_gains
        self.index = _Index(self.folder, spec, family)
        self._transposed: tuple[_Place, NDArray[Any]] | None = None  # one that is partly read
        files: dict[str, TensorFile] = {}
        for path in _shards(self.folder):
            require(path.exists(), f"The shard {path} is missing. Download the model again.")
            shard = TensorFile(path)
            shard.file.take_fingerprint()
            for key in shard.tensors:
                require(key not in files, f"{self.folder} holds the tensor {key!r} twice.")
                files[key] = shard
        about = {key: file.tensors[key] for key, file in files.items()}
        with malformed(self.folder / CONFIG, "config"):
            listing, scaled = as_read(
                {k: (t["shape"], t["dtype"]) for k, t in about.items()}, config
            )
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
                or shard.tensors[key]["dtype"] != QUANTS[quant].gguf_type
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
            first, row_bytes = (
                int(wanted.min()),
                QUANTS[quant].row_bytes(-(-tensor.shape[1] // BLOCK)),
            )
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
        start, size_bytes = shard.extent(key)
        return shard.file, start + (index or 0) * size_bytes // copies

    def _reordered(self, place: _Place, copies: int) -> mxfp4.Reordered:
        names = (place.name, place.scales)
        return mxfp4.Reordered(*(self._start(name, place.index, copies) for name in names))

    def _order(self, tensor: Tensor, place: _Place, rows: slice) -> tuple[Order, NDArray[np.int64]]:
        """The family's order for this tensor, and where these rows of ours are stored."""
        order = self.index.orders.get(key_of(tensor)[0], Order())
        wanted = np.arange(rows.start, rows.stop) if order.rows is None else order.rows[rows]
        return order, stored_rows(wanted, place.runs, place.part)

    def _values(self, tensor: Tensor, place: _Place, rows: slice, *, widen: bool) -> NDArray[Any]:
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
