"""`Family`: how one Hugging Face architecture differs from Llama, and what several share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cflow.errors import check_choice, check_int, require
from cflow.families.gguf_form import EXPERTS_GATE_UP, GgufForm
from cflow.model.hyperparameters import MAX_LAYERS
from cflow.model.spec import ModelSpec

Config = dict[str, Any]
LAYER = "layers.{l}."  # in a module's name, {l} is the layer and {e} the expert

# The config's hidden_act -> our activation. The first is the default.
GATED_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "relu": "reglu"}
PLAIN_ACTIVATIONS = {
    "gelu": "gelu",
    "relu": "relu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
WINDOW_KEYS = ("sliding_window", "layer_types")  # which `window_settings` implements


class StoredPart(NamedTuple):
    """One of our tensors, as a part of a stored tensor that holds several."""

    name: str  # {kind} is "weight" or "bias". Without one, the bias has "_bias" after this name
    part: int
    parts: int
    turns: str = ""  # if the parts take turns, as by head: the spec's field that counts those
    transposed: bool = False  # whether it is stored as [inputs, outputs], when it holds floats


class Order(NamedTuple):
    """Which stored row or column each of ours is. None leaves them as they are."""

    rows: NDArray[np.int64] | None = None
    columns: NDArray[np.int64] | None = None


@dataclass(frozen=True, kw_only=True)
class Family:
    """How to read one architecture's config and tensors. Whatever is left out is Llama's."""

    # From a config.json to those fields of the spec that the common keys do not settle.
    settings: Callable[[Config], Config]
    activations: Mapping[str, str] = field(default_factory=GATED_ACTIVATIONS.copy)
    # From a config.json to the same under Llama's keys. `settings` gets the result.
    translate: Callable[[Config], Config] = lambda config: config
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for the keys that it leaves out
    # Those keys of `_OTHER_MATHS` in hf/config.py that `settings` reads. The others are refused.
    own_keys: tuple[str, ...] = ()
    partial_rope: bool = False  # whether it obeys partial_rotary_factor
    prefix: str = ""  # of the stored tensors' names, besides the usual "model."
    # Our tensor's name, without its layer -> where it is stored. Llama's names are tried next.
    modules: Mapping[str, str] = field(default_factory=dict)
    fused: Mapping[str, StoredPart] = field(default_factory=dict)
    # From a spec to the orders of those tensors that we keep in another order than the stored one.
    orders: Callable[[ModelSpec], Mapping[str, Order]] = lambda spec: {}
    transposed: bool = False  # whether its layers' matrices are stored as [inputs, outputs]
    gain_offset: float = 0.0  # a norm's gain is what is stored, plus this
    whole_gains: tuple[str, ...] = ()  # our names of those that are stored without the offset
    unused: tuple[str, ...] = ()  # patterns of stored tensors that are no weights of the text model
    gguf: GgufForm | None = None  # None if its GGUF files are another family's, as Mistral's are


def stored_together(name: str, ours: Sequence[str], turns: str = "") -> dict[str, StoredPart]:
    """Entries of `Family.fused` for a stored tensor that holds these tensors of ours, in order."""
    return {key: StoredPart(name, n, len(ours), turns) for n, key in enumerate(ours)}


def fused_experts(gate_up: str, down: str) -> dict[str, StoredPart]:
    """Entries of `Family.fused` for two stored tensors that hold all of a layer's experts."""
    return stored_together(gate_up, EXPERTS_GATE_UP) | stored_together(down, ["experts.down"])


def bias_settings(config: Config) -> Config:
    bias = bool(config.get("attention_bias"))
    return {"qkv_bias": bias, "out_bias": bias, "dense_bias": bool(config.get("mlp_bias"))}


def layers_of(config: Config) -> range:
    return range(check_int("layers", config["num_hidden_layers"], 1, MAX_LAYERS))


def window_settings(config: Config, window: int | None, sliding: Iterable[bool]) -> Config:
    """`sliding` says which layers have the window, unless the config lists its layer_types."""
    if kinds := config.get("layer_types"):
        require(len(kinds) == len(layers_of(config)), "layer_types must name every layer once.")
        for kind in kinds:
            check_choice("Each of layer_types", kind, ("full_attention", "sliding_attention"))
        sliding = (kind == "sliding_attention" for kind in kinds)
    global_layers = tuple(layer for layer, slides in enumerate(sliding) if not slides)
    if window is None or len(global_layers) == len(layers_of(config)):
        return {"window": None}
    return {"window": window, "global_layers": global_layers}


def mixture_settings(
    config: Config, width_key: str, *, always_renormalises: bool = False
) -> Config:
    renormalise = bool(config.get("norm_topk_prob", always_renormalises))
    require(
        renormalise or not always_renormalises,
        f"A {config['model_type']} model always renormalises its experts' weights. If this one was "
        "trained with transformers, which ignores norm_topk_prob, remove that from config.json.",
    )
    return {
        "dense_width": 0,
        "experts": config.get("num_local_experts") or config["num_experts"],
        "expert_width": config[width_key],
        "top_k": config["num_experts_per_tok"],
        "renormalise": renormalise,
    }
