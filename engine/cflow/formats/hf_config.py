"""A Hugging Face config.json as a spec. Each family is a few settings and a wiring."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cflow.errors import CflowError, check_int, require
from cflow.model import wirings
from cflow.model.hyperparameters import head_dim_of
from cflow.model.nodes import MAX_WIDTH
from cflow.model.spec import ModelSpec

Config = dict[str, Any]
_GATED = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "relu": "reglu"}
_PLAIN = {"gelu": "gelu", "relu": "relu"} | dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"
)


def _llama(config: Config) -> Config:
    bias = bool(config.get("attention_bias"))
    return {"qkv_bias": bias, "out_bias": bias, "dense_bias": bool(config.get("mlp_bias"))}


def _mistral(config: Config) -> Config:
    return {"window": config.get("sliding_window", 4096)}


def _qwen2(config: Config) -> Config:
    return {"qkv_bias": True, "window": _qwen_window(config)}


def _qwen3(config: Config) -> Config:
    own = {
        "qk_norm": "head",
        "window": _qwen_window(config),
        "head_dim": config.get("head_dim", 128),
    }
    return _llama(config) | own


def _mixtral(config: Config) -> Config:
    return _mixture(config, "intermediate_size") | {
        "renormalise": True,
        "window": config.get("sliding_window"),
        "norm_eps": config.get("rms_norm_eps", 1e-5),
    }


def _qwen3_moe(config: Config) -> Config:
    require(
        not config.get("mlp_only_layers") and config.get("decoder_sparse_step", 1) == 1,
        "Mixtures in which some layers have no experts are not implemented.",
    )
    window = config.get("sliding_window") if config.get("use_sliding_window") else None
    own = {"qk_norm": "head", "window": window}
    return _llama(config) | _mixture(config, "moe_intermediate_size") | own


def _olmoe(config: Config) -> Config:
    require(config.get("clip_qkv") is None, "OLMoE's clip_qkv is not implemented.")
    own = {"qk_norm": "all", "norm_eps": config.get("rms_norm_eps", 1e-5)}
    return _llama(config) | _mixture(config, "intermediate_size") | own


def _gpt_neox(config: Config) -> Config:
    bias = bool(config.get("attention_bias", True))
    return {
        "wiring": wirings.parallel,
        "dense_delay": int(config.get("use_parallel_residual", True)),
        "norm": "layer",
        "norm_eps": config.get("layer_norm_eps", 1e-5),
        "qkv_bias": bias,
        "out_bias": bias,
        "dense_bias": True,
    }


FAMILIES: dict[str, Callable[[Config], Config]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gpt_neox": _gpt_neox,
    "mixtral": _mixtral,
    "qwen3_moe": _qwen3_moe,
    "olmoe": _olmoe,
}


def spec_from_config(config: Config, name: str) -> ModelSpec:
    family = config.get("model_type")
    if family not in FAMILIES:
        raise CflowError(
            f"The architecture {family!r} is unknown. These are known: {', '.join(FAMILIES)}."
        )
    activations = _PLAIN if family == "gpt_neox" else _GATED
    activation = config.get("hidden_act", next(iter(activations)))
    require(activation in activations, f"The activation {activation!r} is not implemented.")
    settings = {
        "name": name,
        "width": config["hidden_size"],
        "layers": config["num_hidden_layers"],
        "vocab_size": config["vocab_size"],
        "heads": config["num_attention_heads"],
        "kv_heads": config.get("num_key_value_heads"),
        "head_dim": config.get("head_dim"),
        "dense_width": config.get("intermediate_size"),
        "activation": activations[activation],
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "tied_head": bool(config.get("tie_word_embeddings", False)),
    } | FAMILIES[family](config)
    spec = ModelSpec(**settings)
    return spec.replace(**_rope(config, head_dim_of(spec)))


def _mixture(config: Config, width_key: str) -> Config:
    return {
        "dense_width": 0,
        "experts": config.get("num_local_experts") or config["num_experts"],
        "expert_width": config[width_key],
        "top_k": config["num_experts_per_tok"],
        "renormalise": bool(config.get("norm_topk_prob")),
    }


def _qwen_window(config: Config) -> int | None:
    if not config.get("use_sliding_window"):
        return None
    layers = range(check_int("layers", config["num_hidden_layers"], 1, MAX_WIDTH))
    sliding = {kind == "sliding_attention" for kind in config.get("layer_types") or ()}
    sliding = sliding or {layer >= config.get("max_window_layers", 28) for layer in layers}
    require(len(sliding) == 1, "A sliding window in only some of the layers is not implemented.")
    return config.get("sliding_window") if True in sliding else None


def _rope(config: Config, head_dim: int) -> Config:
    """transformers 5 keeps these in rope_parameters. Before, they were spread over the config."""
    family = config["model_type"]
    rope: Config = {
        key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config
    }
    if family == "gpt_neox":
        rope.setdefault("rope_theta", config.get("rotary_emb_base"))
        rope.setdefault("partial_rotary_factor", config.get("rotary_pct", 0.25))
    rope |= (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
    theta = float(rope.get("rope_theta") or (1e6 if family == "mixtral" else 1e4))
    dims = int(head_dim * (rope.get("partial_rotary_factor") or 1))
    check_int("The number of rotary dimensions", dims, 0, head_dim)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    scaling = None
    if kind == "linear":
        scaling = (float(rope["factor"]),) * (dims // 2)
    elif kind == "llama3":
        # A pair that turns rarely in the original context is slowed in full; a busy one is kept.
        frequencies = theta ** (-np.arange(0, dims, 2) / dims)
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
        scaling = tuple((1 / (kept + (1 - kept) / rope["factor"])).tolist())
    else:
        require(kind == "default", f"The RoPE scaling {kind!r} is not implemented.")
    return {"rope_theta": theta, "rope_dims": dims, "rope_scaling": scaling}
