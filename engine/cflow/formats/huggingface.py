"""A folder of Hugging Face safetensors as a model, without torch or transformers."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cflow.errors import CflowError, require
from cflow.formats.families import family_of
from cflow.formats.families.family import LAYER, Family, Fused
from cflow.formats.hf_config import spec_from_config
from cflow.formats.hf_tokenizer import TOKENIZER_FILE_PATTERNS, text_from_folder
from cflow.formats.tensor_files import TensorFile
from cflow.host.files import malformed, read_json
from cflow.model.nodes import Tensor
from cflow.model.spec import ModelSpec
from cflow.quants.formats import Floats
from cflow.weights.model import Model
from cflow.weights.sources import Quantised, Source, row_chunks

SMALL_FILE_PATTERNS = ["*config.json", *TOKENIZER_FILE_PATTERNS]
FILE_PATTERNS = [*SMALL_FILE_PATTERNS, "model*.safetensors*"]
INDEX = "model.safetensors.index.json"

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
    "experts.gate": Fused(LAYER + "mlp.experts.gate_up_proj", 0, 2),
    "experts.up": Fused(LAYER + "mlp.experts.gate_up_proj", 1, 2),
    "experts.down": Fused(LAYER + "mlp.experts.down_proj", 0, 1),
}


def read_spec(path: Path, name: str) -> ModelSpec:
    with malformed(path, "config"):
        return spec_from_config(read_json(path), name)


def has_weights(folder: Path) -> bool:
    try:
        return all(path.exists() for path in _shards(folder))
    except CflowError:
        return False


def load_folder(folder: Path, name: str) -> Model:
    spec = read_spec(folder / "config.json", name)
    config = read_json(folder / "config.json")
    require(
        not config.get("quantization_config"),
        f"{name} is stored quantised by another tool, which is not implemented. Use the original.",
    )
    source = _Safetensors(folder, spec, family_of(config))
    spec = spec.replace(tied_head=source.head_is_tied())
    for tensor in spec.graph.tensors.values():
        for expert in tensor.copies:
            source.locate(tensor, expert)
    return Model(spec, source, *text_from_folder(folder, config))


def folder_of(model: Model) -> Path | None:
    """The Hugging Face folder that a model was loaded from, if its weights are only rounded."""
    source = model.weights.source
    source = source.source if type(source) is Quantised else source
    return source.folder if isinstance(source, _Safetensors) else None


def _shards(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    require(
        (folder / INDEX).exists(),
        f"{folder} has no model.safetensors and no {INDEX}. Other formats of weights are not read; "
        "for a config alone, use cflow.load_spec.",
    )
    with malformed(folder / INDEX, "index"):
        names = set(read_json(folder / INDEX)["weight_map"].values())
        return sorted(folder / Path(name).name for name in names)


@dataclass(frozen=True)
class _Place:
    """Our rows within a stored tensor: it has `parts` parts, which take turns of `run` rows."""

    name: str
    index: int | None = None  # in a tensor that holds all the experts
    part: int = 0
    parts: int = 1
    run: int = 1


class _Safetensors(Source):
    def __init__(self, folder: Path, spec: ModelSpec, family: Family) -> None:
        self.folder = folder.absolute()
        self.spec = spec
        self.modules = family.modules
        self.fused = _FUSED | dict(family.fused)
        self.stored: dict[str, tuple[TensorFile, str]] = {}
        for path in _shards(self.folder):
            require(path.exists(), f"The shard {path} is missing. Download the model again.")
            shard = TensorFile(path)
            shard.file.take_fingerprint()
            for key in shard.tensors:
                self.stored[key.removeprefix("model.").removeprefix(family.prefix)] = shard, key

    def head_is_tied(self) -> bool:
        """The config's flag can contradict the tensors, and the tensors are what there is."""
        shape = (self.spec.vocab_size, self.spec.width)
        head = Tensor("head.table", shape, "matrix")
        embedding = Tensor("embedding", shape, "matrix")
        if not any(place.name in self.stored for place in self._candidates(head, None)):
            return True
        return self.spec.tied_head and all(
            np.array_equal(self.read(head, None, rows), self.read(embedding, None, rows))
            for rows in row_chunks(head)
        )

    def locate(self, tensor: Tensor, expert: int | None) -> _Place:
        candidates = list(self._candidates(tensor, expert))
        place = next((place for place in candidates if place.name in self.stored), None)
        if place is None:
            raise CflowError(f"{self.folder} lacks the tensor {candidates[0].name!r}.")
        file, key = self.stored[place.name]
        stored_shape, dtype = file.tensors[key]["shape"], file.tensors[key]["dtype"]
        shape = [tensor.shape[0] * place.parts, *tensor.shape[1:]]
        shape = shape if place.index is None else [tensor.experts, *shape]
        require(
            stored_shape == shape,
            f"In {self.folder}, {place.name!r} has the shape {stored_shape}, but config.json "
            f"implies {shape}. They do not belong together.",
        )
        require(
            dtype in ("F32", "F16", "BF16"),
            f"In {self.folder}, {place.name!r} is {dtype}. Only F32, F16 and BF16 are read.",
        )
        return place

    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> Floats:
        place = self.locate(tensor, expert)
        turns, within = np.divmod(np.arange(rows.start, rows.stop), place.run)
        wanted = (turns * place.parts + place.part) * place.run + within
        file, key = self.stored[place.name]
        values = file.read(key, slice(int(wanted[0]), int(wanted[-1]) + 1), place.index)
        return values if len(values) == len(wanted) else values[wanted - wanted[0]]

    def _candidates(self, tensor: Tensor, expert: int | None) -> Iterator[_Place]:
        words = tensor.name.removesuffix("_bias").split(".")
        layer = words.pop(1) if len(words) == 3 else None
        key = ".".join(words)
        kind = "bias" if tensor.kind == "bias" else "weight"
        for module in filter(None, (self.modules.get(key), _MODULES.get(key))):
            yield _Place(f"{module.format(l=layer, e=expert)}.{kind}")
        if key in self.fused:
            name, part, parts = self.fused[key]
            run = tensor.shape[0] if tensor.experts else tensor.shape[0] // self.spec.heads
            yield _Place(name.format(l=layer, kind=kind), expert, part, parts, run)
