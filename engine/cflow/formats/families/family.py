"""`Family`: how one Hugging Face architecture differs from Llama, and what several share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Config = dict[str, Any]
LAYER = "layers.{l}."  # in a module's name, {l} is the layer and {e} the expert

# The config's hidden_act -> our activation. The first is the default.
GATED_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "relu": "reglu"}


class Fused(NamedTuple):
    """One of our tensors, as a part of a stored tensor that holds several."""

    name: str  # {kind} is "weight" or "bias"
    part: int
    parts: int


@dataclass(frozen=True, kw_only=True)
class Family:
    # From a config.json to those fields of the spec that the common keys do not settle.
    settings: Callable[[Config], Config]
    activations: Mapping[str, str] = field(default_factory=GATED_ACTIVATIONS.copy)
    # From a config.json to the RoPE parameters that hold unless it gives them under their own keys.
    rope_defaults: Callable[[Config], Config] = field(default=lambda config: {})
    rope_theta: float = 1e4  # if the config gives none
    prefix: str = ""  # of the stored tensors' names, besides the usual "model."
    # Our tensor's name, without its layer -> where it is stored. Llama's names are tried next.
    modules: Mapping[str, str] = field(default_factory=dict)
    fused: Mapping[str, Fused] = field(default_factory=dict)


def bias_settings(config: Config) -> Config:
    bias = bool(config.get("attention_bias"))
    return {"qkv_bias": bias, "out_bias": bias, "dense_bias": bool(config.get("mlp_bias"))}


def mixture_settings(config: Config, width_key: str) -> Config:
    return {
        "dense_width": 0,
        "experts": config.get("num_local_experts") or config["num_experts"],
        "expert_width": config[width_key],
        "top_k": config["num_experts_per_tok"],
        "renormalise": bool(config.get("norm_topk_prob")),
    }
