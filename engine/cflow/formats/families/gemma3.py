"""Gemma 3's text model: a norm after each block as well as before it, and a short window with a
RoPE of its own in five layers of every six."""

import math

from cflow.errors import require
from cflow.formats.families.family import LAYER, Config, Family, layers_of, window_settings


def _translate(config: Config) -> Config:
    """A model that also sees images keeps these under text_config."""
    if config["model_type"] == "gemma3":
        tied = config.get("tie_word_embeddings", True)
        config = config["text_config"] | {"model_type": "gemma3", "tie_word_embeddings": tied}
    by_type = config.get("rope_parameters") or {}
    scaling = config.get("rope_scaling") or {}
    local = by_type.get("sliding_attention") or {}
    require(
        local.get("rope_type", local.get("type", "default")) == "default",
        "RoPE scaling in Gemma's sliding layers is not implemented.",
    )
    return config | {
        "hidden_act": config.get("hidden_activation", "gelu_pytorch_tanh"),
        "rope_parameters": (by_type.get("full_attention") or {}) | scaling,
        "rope_scaling": None,
        "rope_local_base_freq": local.get("rope_theta", config.get("rope_local_base_freq", 1e4)),
    }


def _settings(config: Config) -> Config:
    for key in ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"):
        require(not config.get(key), f"Gemma's {key} is not implemented.")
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


FAMILY = Family(
    settings=_settings,
    activations={"gelu_pytorch_tanh": "geglu_tanh", "gelu": "geglu", "silu": "swiglu"},
    translate=_translate,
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
        "tie_word_embeddings": True,
    },
    prefix="language_model.",
    modules={
        "post_attention.norm": LAYER + "post_attention_layernorm",
        "dense.norm": LAYER + "pre_feedforward_layernorm",
        "post_dense.norm": LAYER + "post_feedforward_layernorm",
    },
    gain_offset=1.0,
    unused=("vision_tower.*", "multi_modal_projector.*"),
)
