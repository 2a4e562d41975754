"""gpt-oss: a mixture whose router and experts have biases, and whose SwiGLU is clamped. Attention
has sinks, and every other layer has a window. The published experts are stored in MXFP4."""

from cflow.blocks.dense.node import CLAMP, STEEPNESS
from cflow.errors import brief, require
from cflow.families.family import (
    LAYER,
    WINDOW_KEYS,
    Config,
    Family,
    StoredPart,
    layers_of,
    mixture_settings,
    window_settings,
)
from cflow.families.gguf_form import GgufForm, window_fields, window_keys

_ALWAYS = {"activation": "clamped_swiglu", "sinks": True, "router_bias": True, "expert_bias": True}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_GATE_UP, _DOWN = LAYER + "mlp.experts.gate_up_proj", LAYER + "mlp.experts.down_proj"


def _translate(config: Config) -> Config:
    """A config that says nothing of RoPE's scaling has the published models' YaRN."""
    is_given = config.get("rope_parameters") or config.get("rope_scaling")
    return config if is_given else config | {"rope_scaling": _YARN}


def _settings(config: Config) -> Config:
    for key, only in (("swiglu_limit", CLAMP), ("swiglu_alpha", STEEPNESS)):
        value = config.get(key, only)
        require(value == only, f"{key} = {brief(value)} is not implemented. Only {only} is.")
    sliding = (layer % 2 == 0 for layer in layers_of(config))
    return (
        _ALWAYS
        | mixture_settings(config, "intermediate_size", always_renormalises=True)
        | window_settings(config, config["sliding_window"], sliding)
        | dict.fromkeys(("qkv_bias", "out_bias"), bool(config["attention_bias"]))
    )


FAMILY = Family(
    settings=_settings,
    activations={"silu": "clamped_swiglu"},
    translate=_translate,
    own_keys=WINDOW_KEYS,
    defaults={
        "head_dim": 64,
        "num_key_value_heads": 8,
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "attention_bias": True,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "max_position_embeddings": 131072,
    },
    modules={"attention.sinks": LAYER + "self_attn.sinks", "experts.router": LAYER + "mlp.router"},
    fused={  # the rows of gate and up take turns one by one
        "experts.gate": StoredPart(_GATE_UP, 0, 2, turns="expert_width", transposed=True),
        "experts.up": StoredPart(_GATE_UP, 1, 2, turns="expert_width", transposed=True),
        "experts.down": StoredPart(_DOWN, 0, 1, transposed=True),
    },
    gguf=GgufForm(
        architecture="gpt-oss",
        # llama.cpp refuses a file that lacks the bias of attention's output.
        settings=lambda setting: _ALWAYS | window_fields(setting, 2) | {"out_bias": True},
        keys=window_keys,
        # The first files were converted before GGUF had a key for this.
        defaults={"rope.scaling.yarn_truncate": False},
        names={"experts.norm": "post_attention_norm"},
        whole_names={"attention.sinks": "attn_sinks.weight"},
        may_tie=False,
        all_biases=True,
        experts="always",
    ),
)
