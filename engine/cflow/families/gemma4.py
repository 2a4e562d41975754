"""Gemma 4's text model. `normed_sum` in model/wirings.py has its equations.

Most layers have a window. The others, the global layers, have larger heads, and their RoPE turns
only a part of each. The sizes differ in what they add to that:

- 31B: the global layers have fewer KV heads, and take their values from the key matrix.
- 26B-A4B: the same, with experts beside the dense FFN.
- E2B and E4B: per-layer embeddings, and last layers that read an earlier layer's KV cache. In E2B
  those have an FFN of twice the width.
"""

import math
from collections.abc import Container

from cflow.errors import brief, require
from cflow.families import gemma3
from cflow.families.family import (
    LAYER,
    WINDOW_KEYS,
    Config,
    Family,
    fused_experts,
    layers_of,
    window_settings,
)
from cflow.families.gguf_form import FUSED_EXPERTS, GgufForm, Setting, layers_in
from cflow.model.hyperparameters import head_dim_of
from cflow.model.spec import ModelSpec

_WINDOWED, _GLOBAL = "sliding_attention", "full_attention"
_EVERY_SIZE = {
    "wiring": "normed_sum",
    "post_norms": True,
    "qk_norm": "head",
    "value_norm": True,
    "score_scale": 1.0,
}
_MIXTURE = {"routing": "pre_dense", "router_norm": True, "expert_scales": True}
_DEFAULTS = {  # transformers' own, for the keys that a config leaves out
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_ROPES = {
    _WINDOWED: {"rope_type": "default", "rope_theta": 1e4},
    _GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _translate(config: Config) -> Config:
    if config["model_type"] == "gemma4_unified_text":  # the same model, with fewer options
        config = {"sliding_window": 1024, "max_position_embeddings": 262144} | config
        config |= {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    config = _DEFAULTS | config
    usual = [_WINDOWED if (layer + 1) % 6 else _GLOBAL for layer in layers_of(config)]
    # transformers makes the last layer a global one, whatever the config says.
    config["layer_types"] = [*(config.get("layer_types") or usual)[:-1], _GLOBAL]
    config |= _global_heads(config)
    return config | {
        "hidden_act": config.get("hidden_activation", "gelu_pytorch_tanh"),
        "rope_parameters": config.get("rope_parameters") or _ROPES,
        "per_layer_config": None,
    }


def _global_heads(config: Config) -> Config:
    """The published configs have two keys for the global layers' heads. transformers saves them
    layer by layer instead, in per_layer_config."""
    if "per_layer_config" not in config:
        return {} if config.get("attention_k_eq_v") else {"num_global_key_value_heads": None}
    given = {int(layer): own for layer, own in (config["per_layer_config"] or {}).items()}
    usual = {key: config[key] for key in ("head_dim", "num_key_value_heads")}
    each = [usual | given.get(layer, {}) for layer in layers_of(config)]
    of_type = {_WINDOWED: usual, _GLOBAL: {key: each[-1][key] for key in usual}}
    require(
        each == [of_type.get(kind) for kind in config["layer_types"]],
        "This per_layer_config is not implemented. It may only give all the full_attention layers "
        "one head_dim and one num_key_value_heads.",
    )
    return {
        "global_head_dim": each[-1]["head_dim"],
        "num_global_key_value_heads": each[-1]["num_key_value_heads"],
    }


def _settings(config: Config) -> Config:
    both_ways = config.get("use_bidirectional_attention")
    embedding_width = config["hidden_size_per_layer_input"] or 0
    require(
        both_ways in (None, False, "vision"),  # "vision" is for the tokens of a picture only
        f"use_bidirectional_attention = {brief(both_ways)} is not implemented.",
    )
    require(
        not embedding_width or config["vocab_size_per_layer_input"] == config["vocab_size"],
        "A vocab_size_per_layer_input other than vocab_size is not implemented.",
    )
    shared, hidden = config.get("num_kv_shared_layers") or 0, config["intermediate_size"]
    layers = layers_of(config)
    widths = [2 * hidden if layer >= len(layers) - shared else hidden for layer in layers]
    settings = _EVERY_SIZE | window_settings(config, config["sliding_window"], ())
    settings |= {
        "global_layers": [n for n, kind in enumerate(config["layer_types"]) if kind == _GLOBAL],
        "global_head_dim": config["global_head_dim"],
        "global_kv_heads": config.get("num_global_key_value_heads"),
        "global_keys_as_values": bool(config.get("attention_k_eq_v")),
        "shared_kv_layers": shared,
        "qkv_bias": bool(config.get("attention_bias")),
        "out_bias": bool(config.get("attention_bias")),
        "dense_widths": widths if config.get("use_double_wide_mlp") else (),
        "layer_embedding_width": embedding_width,
        "layer_scalars": True,
        "embedding_scale": math.sqrt(config["hidden_size"]),
        "logit_cap": config.get("final_logit_softcapping"),
    }
    if config.get("enable_moe_block"):
        settings |= _MIXTURE | {
            "experts": config["num_experts"],
            "expert_width": config["moe_intermediate_size"],
            "top_k": config["top_k_experts"],
        }
    return settings


def _gguf_settings(setting: Setting) -> Config:
    """The usual keys describe a global layer, and those that end in _swa a windowed one. SWA is
    short for sliding-window attention."""
    layers = layers_in(setting)

    def by_layer(key: str) -> list[int]:
        value = setting(key)
        values = value if isinstance(value, list) else [value] * len(layers)
        require(len(values) == len(layers), f"{key} must have a value for each layer.")
        return values

    slides = [bool(flag) for flag in by_layer("attention.sliding_window_pattern")]
    kv_heads, widths = by_layer("attention.head_count_kv"), by_layer("feed_forward_length")
    kv_heads_of = dict(zip(slides, kv_heads, strict=True))
    require(
        kv_heads == [kv_heads_of[flag] for flag in slides],
        "Layers of one type that differ in attention.head_count_kv are not implemented.",
    )
    head_dim = setting("attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        require(
            setting(key, head_dim) == head_dim,
            f"A {key} other than attention.key_length_swa is not implemented.",
        )
    shared = setting("attention.shared_kv_layers", 0)
    require(
        not shared or slides[:-shared][-2:] == [True, False],
        "In llama.cpp, the layers that share a KV cache must follow a windowed and a global layer.",
    )
    return (_EVERY_SIZE | (_MIXTURE if setting("expert_count", 0) else {})) | {
        "window": setting("attention.sliding_window"),
        "global_layers": [layer for layer in layers if not slides[layer]],
        "head_dim": head_dim,
        "global_head_dim": setting("attention.key_length"),
        "kv_heads": kv_heads_of.get(True, kv_heads[0]),
        "global_kv_heads": kv_heads_of.get(False),
        "local_rope_theta": setting("rope.freq_base_swa", 1e4),
        "shared_kv_layers": shared,
        "dense_width": widths[0],
        "dense_widths": widths if len(set(widths)) > 1 else (),
        "activation": "geglu_tanh",
        "layer_embedding_width": setting("embedding_length_per_layer_input", 0),
        "embedding_scale": math.sqrt(setting("embedding_length")),
        "logit_cap": setting("final_logit_softcapping", 0) or None,
    }


def _shown_by_tensors(stored: Container[str], fields: Config) -> Config:
    first_global = next(iter(fields["global_layers"]), None)
    require(
        first_global is None or "rope_freqs.weight" in stored,
        "The tensor 'rope_freqs.weight' is missing.",
    )
    has_values = any(f"blk.{first_global}.attn_{name}.weight" in stored for name in ("v", "qkv"))
    return {
        "global_keys_as_values": not has_values,
        "layer_scalars": "blk.0.layer_output_scale.weight" in stored,
    }


def _gguf_keys(spec: ModelSpec) -> Config:
    slides = [layer not in spec.global_layers for layer in range(spec.layers)]
    kv_heads, head_dim = spec.kv_heads or spec.heads, head_dim_of(spec)
    global_kv_heads = spec.global_kv_heads or kv_heads
    keys: Config = {
        "attention.sliding_window": spec.window or 1,  # None only if no layer has a window
        "attention.sliding_window_pattern": slides,
        "attention.head_count_kv": [kv_heads if flag else global_kv_heads for flag in slides],
        "attention.shared_kv_layers": spec.shared_kv_layers,
        "rope.freq_base_swa": float(spec.local_rope_theta or spec.rope_theta),
        "feed_forward_length": list(spec.dense_widths) or spec.dense_width,
        "embedding_length_per_layer_input": spec.layer_embedding_width,
        "final_logit_softcapping": float(spec.logit_cap or 0),  # llama.cpp's default is 30
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: spec.global_head_dim or head_dim, f"{key}_swa": head_dim}
    return keys


# Our tensor -> its module in transformers, and its name in GGUF.
_PLACES = {
    "post_attention.norm": (LAYER + "post_attention_layernorm", "post_attention_norm"),
    "dense.norm": (LAYER + "pre_feedforward_layernorm", "ffn_norm"),
    "post_dense.norm": (LAYER + "post_feedforward_layernorm_1", "post_ffw_norm_1"),
    "experts.norm": (LAYER + "pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    "experts.router": (LAYER + "router.proj", "ffn_gate_inp"),
    "post_experts.norm": (LAYER + "post_feedforward_layernorm_2", "post_ffw_norm_2"),
    "post_ffn.norm": (LAYER + "post_feedforward_layernorm", "post_ffw_norm"),
    "layer.scalar": (LAYER + "layer_scalar", "layer_output_scale"),
    "layer_table": ("embed_tokens_per_layer", "per_layer_token_embd"),
    "projection.matrix": ("per_layer_model_projection", "per_layer_model_proj"),
    "post_projection.norm": ("per_layer_projection_norm", "per_layer_proj_norm"),
    "layer_embedding.gate": (LAYER + "per_layer_input_gate", "inp_gate"),
    "layer_embedding.down": (LAYER + "per_layer_projection", "proj"),
    "post_layer_embedding.norm": (LAYER + "post_per_layer_input_norm", "post_norm"),
}

FAMILY = Family(
    settings=_settings,
    activations=gemma3.FAMILY.activations,
    translate=_translate,
    own_keys=(
        *WINDOW_KEYS,
        "final_logit_softcapping",
        "num_kv_shared_layers",
        "use_bidirectional_attention",
    ),
    modules={key: module for key, (module, _) in _PLACES.items()}
    | {f"experts.{r}": LAYER + "experts.{e}." + f"{r}_proj" for r in ("gate", "up", "down")}
    | {
        "experts.router_norm": LAYER + "router.scale",
        "experts.expert_scales": LAYER + "router.per_expert_scale",
    },
    fused=fused_experts(LAYER + "experts.gate_up_proj", LAYER + "experts.down_proj"),
    unused=("vision_embedder.*",),
    gguf=GgufForm(
        architecture="gemma4",
        settings=_gguf_settings,
        own_keys=("attention.head_count_kv", "feed_forward_length", "final_logit_softcapping"),
        shown_by_tensors=_shown_by_tensors,
        keys=_gguf_keys,
        names={key: name for key, (_, name) in _PLACES.items()} | FUSED_EXPERTS,
        whole_names={
            "experts.router_norm": "ffn_gate_inp.scale",
            "experts.expert_scales": "ffn_down_exps.scale",
        },
        rope_tensors=("rope_freqs.weight",),
        experts="either",
    ),
)
