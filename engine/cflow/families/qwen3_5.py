"""Qwen3-Next, and Qwen3.5 and 3.6: Gated DeltaNet in three layers of every four, and attention with
an output gate in the fourth. The mixtures have a shared expert, which is our dense FFN."""

from dataclasses import replace
from typing import Any

import numpy as np

from cflow.errors import check_choice, check_int, require
from cflow.families.family import (
    LAYER,
    Config,
    Family,
    Order,
    StoredPart,
    bias_settings,
    layers_of,
    stored_together,
)
from cflow.families.gguf_form import GgufForm, Setting, layers_in
from cflow.families.qwen3_moe import experts_in_every_layer
from cflow.model.hyperparameters import head_dim_of
from cflow.model.spec import ModelSpec

_LAYER_KINDS = {"full_attention": "attention", "linear_attention": "delta_net"}
_GATED_ATTENTION = {"qk_norm": "head", "output_gate": True}
_SHARED_EXPERT = {"shared_expert": True, "routing": "pre_dense"}
_DELTA = LAYER + "linear_attn."
_QKV, _QKVZ = ("query", "key", "value"), ("query", "key", "value", "gate")
_CONTROLS = ("strength", "decay")


def _settings(config: Config) -> Config:
    require(config["attn_output_gate"], "attn_output_gate = false is not implemented.")
    check_choice("output_gate_type", config["output_gate_type"], ("swish", "silu"))
    types = config.get("layer_types") or _periodic(
        layers_of(config), config["full_attention_interval"]
    )
    for each in types:
        check_choice("Each of layer_types", each, _LAYER_KINDS)
    return (bias_settings(config) | _GATED_ATTENTION) | {
        "layer_kinds": [_LAYER_KINDS[each] for each in types],
        "delta_key_heads": config["linear_num_key_heads"],
        "delta_value_heads": config["linear_num_value_heads"],
        "delta_key_dim": config["linear_key_head_dim"],
        "delta_value_dim": config["linear_value_head_dim"],
        "conv_taps": config["linear_conv_kernel_dim"],
        "delta_heads_alternate": config["model_type"] != "qwen3_next",  # see `_alternating`
    }


def _mixture_settings(config: Config) -> Config:
    experts = experts_in_every_layer(
        config, always_renormalises=config["model_type"] != "qwen3_next"
    )
    shared = {"dense_width": config["shared_expert_intermediate_size"]}
    return _settings(config) | experts | shared | _SHARED_EXPERT


def _periodic(layers: range, interval: int) -> list[str]:
    check_int("full_attention_interval", interval, 1)
    return ["linear_attention" if (n + 1) % interval else "full_attention" for n in layers]


def _first_delta_net(spec: ModelSpec) -> Any:
    """The first node that has a DeltaNet's weights, or None. Unlike the spec, it has every size."""
    return next((node for node in spec.graph.nodes if node.tensors().keys() >= {*_CONTROLS}), None)


def _alternating(spec: ModelSpec) -> dict[str, Order]:
    """The orders that put Qwen3.5's value heads as its GGUF files have them.

    In a checkpoint, the value heads that share a key head are neighbours. llama.cpp's converter
    makes them alternate. That moves columns of the output matrix, and cannot be undone without loss
    once two heads share a super-block. So we read a checkpoint in the converter's order too.
    """
    node = _first_delta_net(spec)
    if node is None:
        return {}
    heads = np.arange(node.value_heads).reshape(node.key_heads, -1).T.ravel()
    values = np.arange(node.value_width).reshape(node.value_heads, -1)[heads].ravel()
    channels = np.concatenate([np.arange(2 * node.key_width), 2 * node.key_width + values])
    taps = np.arange(node.taps * len(channels)).reshape(node.taps, -1)[:, channels].ravel()
    orders = dict.fromkeys((*_CONTROLS, "step", "rate"), Order(rows=heads))
    orders |= dict.fromkeys(("value", "gate"), Order(rows=values))
    orders |= {"convolution": Order(rows=taps), "out": Order(columns=values)}
    return {f"delta_net.{role}": order for role, order in orders.items()}


def _parts(module: str, roles: tuple[str, ...], heads: str = "") -> dict[str, StoredPart]:
    return stored_together(f"{_DELTA}{module}.weight", [f"delta_net.{r}" for r in roles], heads)


def _stored_as(name: str, roles: tuple[str, ...]) -> dict[str, str]:
    return {f"delta_net.{role}": name for role in roles}


def _gguf_settings(setting: Setting) -> Config:
    """The converter has added 1 to the gains. llama.cpp takes keys and values to be of one size."""
    layers = layers_in(setting)
    types = _periodic(layers, setting("full_attention_interval", 4))
    recurrent = setting("attention.recurrent_layers", [t == "linear_attention" for t in types])
    setting("ssm.inner_size")  # the tensors' shapes repeat it
    setting("rope.dimension_sections", None)  # in text, every section turns with the position
    fields = _GATED_ATTENTION | {
        "layer_kinds": ["delta_net" if flag else "attention" for flag in recurrent[: len(layers)]],
        "rope_dims": setting("rope.dimension_count", None),
        "delta_key_heads": setting("ssm.group_count"),
        "delta_value_heads": setting("ssm.time_step_rank"),
        "delta_key_dim": setting("ssm.state_size"),
        "delta_value_dim": setting("ssm.state_size"),
        "conv_taps": setting("ssm.conv_kernel"),
    }
    if setting("expert_count", 0):
        shared = setting("expert_shared_feed_forward_length", 0) or setting("feed_forward_length")
        fields |= _SHARED_EXPERT | {"dense_width": shared}
    return fields


def _gguf_keys(spec: ModelSpec) -> Config:
    node = _first_delta_net(spec)
    if node is None:
        return {}
    recurrent = [kind == node.kind for kind in spec.layer_kinds]
    rope_dims = head_dim_of(spec) if spec.rope_dims is None else spec.rope_dims
    keys = {
        "attention.recurrent_layers": recurrent,
        "full_attention_interval": [*recurrent, False].index(False) + 1,  # for older readers
        "rope.dimension_count": rope_dims,
        "ssm.group_count": node.key_heads,
        "ssm.time_step_rank": node.value_heads,
        "ssm.state_size": node.key_dim,
        "ssm.inner_size": node.value_width,
        "ssm.conv_kernel": node.taps,
    }
    if node.alternate:  # Qwen3.5 deals RoPE's pairs to time, an image's row and its column
        keys["rope.dimension_sections"] = [(rope_dims // 2 + n) // 3 for n in (2, 1, 0)] + [0]
    return keys | ({"expert_shared_feed_forward_length": spec.dense_width} if spec.experts else {})


_GGUF_NAMES = _stored_as("attn_qkv", _QKV) | {
    "attention.gate": "attn_q",
    "delta_net.norm": "attn_norm",
    "delta_net.gate": "attn_gate",
    "delta_net.strength": "ssm_beta",
    "delta_net.decay": "ssm_alpha",
    "delta_net.convolution": "ssm_conv1d",
    "delta_net.value_norm": "ssm_norm",
    "delta_net.out": "ssm_out",
    "dense.norm": "post_attention_norm",
}
_GGUF = GgufForm(
    architecture="qwen35",
    settings=lambda setting: _gguf_settings(setting) | {"delta_heads_alternate": True},
    keys=_gguf_keys,
    names=_GGUF_NAMES,
    whole_names={"delta_net.rate": "ssm_a", "delta_net.step": "ssm_dt.bias"},
    other_names=_stored_as("attn_qkv_gate", _QKVZ) | _stored_as("ssm_beta_alpha", _CONTROLS),
    turns={"attn_q": "heads"},
)
_MIXTURE_GGUF = replace(
    _GGUF,
    architecture="qwen35moe",
    experts="always",
    names=_GGUF_NAMES
    | {f"dense.{role}": f"ffn_{role}_shexp" for role in ("gate", "up", "down")}
    | {"dense.output_gate": "ffn_gate_inp_shexp"},
)

_DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "attn_output_gate": True,
    "output_gate_type": "swish",
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_MODULES = {
    "delta_net.norm": LAYER + "input_layernorm",
    "delta_net.gate": _DELTA + "in_proj_z",
    "delta_net.strength": _DELTA + "in_proj_b",
    "delta_net.decay": _DELTA + "in_proj_a",
    "delta_net.convolution": _DELTA + "conv1d",
    "delta_net.step": _DELTA + "dt_bias",
    "delta_net.rate": _DELTA + "A_log",
    "delta_net.value_norm": _DELTA + "norm",
    "delta_net.out": _DELTA + "out_proj",
}
_QUERY_AND_GATE = stored_together(
    LAYER + "self_attn.q_proj.{kind}", ("attention.query", "attention.gate"), turns="heads"
)

FAMILY = Family(
    settings=_settings,
    activations={"silu": "swiglu", "swish": "swiglu"},  # the convolution has the same
    own_keys=("layer_types",),
    partial_rope=True,
    defaults=_DEFAULTS,
    modules=_MODULES,
    fused=_QUERY_AND_GATE | _parts("in_proj_qkv", _QKV),
    orders=_alternating,
    gain_offset=1.0,
    whole_gains=("delta_net.value_norm",),
    unused=("mtp.*",),  # an extra layer, which guesses the token after the next
    gguf=_GGUF,
)
MIXTURE = replace(
    FAMILY,
    settings=_mixture_settings,
    defaults=_DEFAULTS | {"num_key_value_heads": 2, "norm_topk_prob": True},
    modules=_MODULES
    | {f"dense.{role}": f"{LAYER}mlp.shared_expert.{role}_proj" for role in ("gate", "up", "down")}
    | {"dense.output_gate": LAYER + "mlp.shared_expert_gate"},
    gguf=_MIXTURE_GGUF,
)
# Qwen3-Next stores its input matrices key head by key head. Its converter moves no head.
NEXT = replace(
    MIXTURE,
    fused=_QUERY_AND_GATE
    | _parts("in_proj_qkvz", _QKVZ, "delta_key_heads")
    | _parts("in_proj_ba", _CONTROLS, "delta_key_heads"),
    orders=lambda spec: {},
    gguf=replace(
        _MIXTURE_GGUF,
        architecture="qwen3next",
        settings=_gguf_settings,
        names=dict(_MIXTURE_GGUF.names) | _stored_as("ssm_ba", _CONTROLS),
        other_names=_stored_as("ssm_in", _QKVZ),  # in the first files
        turns={"attn_q": "heads", "ssm_ba": "delta_key_heads", "ssm_in": "delta_key_heads"},
    ),
)
