"""Gemma 3's text model: a norm after each block as well as before it, and a short window with a
RoPE of its own in five layers of every six."""

import math

from cflow.errors import require
from cflow.families.family import (
    LAYER,
    WINDOW_KEYS,
    Config,
    Family,
    layers_of,
    window_settings,
)
from cflow.families.gguf_form import GgufForm, Setting, layers_in, window_fields, window_keys
from cflow.model.spec import ModelSpec


def _translate(config: Config) -> Config:
    require(
        (config.get("rope_parameters") or {}).keys() <= {"full_attention", "sliding_attention"},
        "Gemma has two RoPEs. Put its rope_parameters under full_attention or sliding_attention.",
    )
    return config | {"hidden_act": config.get("hidden_activation", "gelu_pytorch_tanh")}


def _settings(config: Config) -> Config:
    slides = ((layer + 1) % config["sliding_window_pattern"] > 0 for layer in layers_of(config))
    windows = window_settings(config, config["sliding_window"], slides)
    return windows | {
        "local_rope_theta": config["rope_local_base_freq"] if windows["window"] else None,
        "embedding_scale": math.sqrt(config["hidden_size"]),
        "score_scale": 1 / math.sqrt(config["query_pre_attn_scalar"]),
        "qk_norm": "head",
        "post_norms": True,
        "qkv_bias": bool(config.get("attention_bias")),
        "out_bias": bool(config.get("attention_bias")),
    }


def _gguf_settings(setting: Setting) -> Config:
    """The converter has already added 1 to every gain. It does not record query_pre_attn_scalar,
    which is head_dim in all but the 27 B model. llama.cpp knows that one by its 62 layers."""
    layers, width = layers_in(setting), setting("embedding_length")
    windows, local_theta = window_fields(setting, 6), setting("rope.freq_base_swa", 1e4)
    return windows | {
        "local_rope_theta": local_theta if windows["window"] else None,
        "embedding_scale": math.sqrt(width),
        "score_scale": (width / setting("attention.head_count")) ** -0.5
        if len(layers) == 62
        else None,
        "activation": "geglu_tanh",
        "qk_norm": "head",
        "post_norms": True,
    }


def _gguf_keys(spec: ModelSpec) -> Config:
    local_theta = float(spec.local_rope_theta or spec.rope_theta)
    return window_keys(spec) | {"rope.freq_base_swa": local_theta}


FAMILY = Family(
    settings=_settings,
    activations={"gelu_pytorch_tanh": "geglu_tanh", "gelu": "geglu", "silu": "swiglu"},
    translate=_translate,
    own_keys=(*WINDOW_KEYS, "query_pre_attn_scalar"),
    defaults={  # the published configs leave out whatever has these values
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "tie_word_embeddings": True,
    },
    modules={
        "post_attention.norm": LAYER + "post_attention_layernorm",
        "dense.norm": LAYER + "pre_feedforward_layernorm",
        "post_dense.norm": LAYER + "post_feedforward_layernorm",
    },
    gain_offset=1.0,
    gguf=GgufForm(
        architecture="gemma3",
        settings=_gguf_settings,
        keys=_gguf_keys,
        names={"post_attention.norm": "post_attention_norm", "post_dense.norm": "post_ffw_norm"},
    ),
)
