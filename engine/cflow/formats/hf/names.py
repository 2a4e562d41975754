"""Where a safetensors checkpoint keeps each of our tensors: under which name, and in which rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from cflow.errors import CflowError, first_few, require
from cflow.families.family import LAYER, Family, fused_experts
from cflow.formats.hf import mxfp4
from cflow.formats.tensor_names import key_of, with_spare_tensors
from cflow.model.graph import Graph
from cflow.model.nodes import Tensor
from cflow.model.spec import ModelSpec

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
_FUSED = fused_experts(LAYER + "mlp.experts.gate_up_proj", LAYER + "mlp.experts.down_proj")
# A multimodal model has its text model under this prefix. The towers, which turn pictures and
# sound into embeddings, and the projections after them, play no part in a prompt of text.
_TEXT_MODEL = "language_model."
_TOWERS = (
    *("vision_tower.*", "audio_tower.*", "visual.*"),
    *("multi_modal_projector.*", "embed_vision.*", "embed_audio.*"),
)


@dataclass(frozen=True)
class Location:
    """Our rows within a stored tensor. Its parts take turns, each with a run of rows."""

    name: str
    runs: tuple[int, ...]
    part: int = 0
    index: int | None = None  # in a tensor that holds all the experts
    transposed: bool = False
    scales: str = ""  # in MXFP4, `name` holds only the codes, and this tensor their scales


class TensorIndex:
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

    def locate(self, tensor: Tensor, expert: int | None) -> Location:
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

    def _candidates(self, tensor: Tensor, expert: int | None) -> Iterator[Location]:
        key, layer = key_of(tensor)
        kind = "bias" if tensor.kind == "bias" else "weight"
        is_matrix = tensor.kind == "matrix"
        transposed = self.transposed and is_matrix and layer is not None
        fused = self.fused.get(key)
        for module in filter(None, (self.modules.get(key), _MODULES.get(key))):
            if fused and fused.name == module + ".{kind}":  # this module holds more than Llama's
                continue
            name = f"{module.format(l=layer, e=expert)}.{kind}"
            yield Location(name, tensor.shape[:1], transposed=transposed)
            if len(tensor.shape) == 1:  # a vector may belong to no module of its own
                yield Location(module.format(l=layer, e=expert), tensor.shape[:1])
        if fused:
            turns = getattr(self.spec, fused.turns) if fused.turns else 1
            keys = {other.part: k for k, other in self.fused.items() if other.name == fused.name}
            runs = tuple(self.rows[keys[part]] // turns for part in range(fused.parts))
            name = fused.name.format(l=layer, kind=kind)
            name += "_bias" if kind == "bias" and "{kind}" not in fused.name else ""
            transposed |= is_matrix and fused.transposed
            transposed |= is_matrix and expert is not None and self._has_transposed_experts(layer)
            yield Location(name, runs, fused.part, expert, transposed)
            if is_matrix:
                yield Location(f"{name}_blocks", runs, fused.part, expert, scales=f"{name}_scales")
