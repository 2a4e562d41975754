"""LFM2: a hybrid in which most layers have a gated short convolution in the place of attention.

In its mixture, all but the first few layers have experts in the place of the dense FFN. The router
takes sigmoids, and a bias that evens out the experts' load changes only which are chosen.
"""

from dataclasses import replace

from cflow.errors import brief, check_choice, require
from cflow.families.family import LAYER, Config, Family, fused_experts, layers_of, mixture_settings
from cflow.families.gguf_form import GgufForm, Setting
from cflow.host.memory import round_up
from cflow.model.spec import ModelSpec

_LAYER_KINDS = {"full_attention": "attention", "conv": "short_conv"}
_EXPERTS = LAYER + "feed_forward.experts."
_SIGMOID = 2  # GGUF's number for that expert_gating_func


def _settings(config: Config) -> Config:
    return {
        "layer_kinds": _layer_kinds(config),
        "conv_taps": config["conv_L_cache"],
        "conv_bias": config["conv_bias"],
        "norm_eps": config["norm_eps"],
        "qk_norm": "head",
        "tied_head": bool(config.get("tie_embedding", config["tie_word_embeddings"])),
    }


def _mixture_settings(config: Config) -> Config:
    dense_layers = min(config["num_dense_layers"], config["num_hidden_layers"])
    own = {
        "dense_layers": dense_layers,
        "dense_width": config["intermediate_size"] if dense_layers else 0,
        "router_function": "sigmoid",
        "choice_bias": bool(config["use_expert_bias"]),
        "routed_scale": config["routed_scaling_factor"],
    }
    return _settings(config) | mixture_settings(config, "moe_intermediate_size") | own


def _layer_kinds(config: Config) -> list[str]:
    """Each layer's mixer. The first configs list only the layers that have attention."""
    if types := config.get("layer_types"):
        for each in types:
            check_choice("Each of layer_types", each, _LAYER_KINDS)
        return [_LAYER_KINDS[each] for each in types]
    layers, attending = layers_of(config), config.get("full_attn_idxs")
    return ["attention" if attending is None or n in attending else "short_conv" for n in layers]


def _dense_width(config: Config) -> int:
    """The FFN's width: two thirds of the config's, since it has three matrices and not two."""
    width: int = config.get("block_ff_dim") or config["intermediate_size"]
    if not config["block_auto_adjust_ff_dim"]:
        return width
    width, multiplier = 2 * width // 3, config["block_ffn_dim_multiplier"]
    if multiplier is None:
        return width
    return round_up(int(multiplier * width), config["block_multiple_of"])


def _gguf_mixture_settings(setting: Setting) -> Config:
    function = setting("expert_gating_func")
    require(function == _SIGMOID, f"expert_gating_func = {brief(function)} is not implemented.")
    dense_layers = setting("leading_dense_block_count", 0)
    return _GGUF.settings(setting) | {
        "dense_layers": dense_layers,
        "dense_width": setting("feed_forward_length") if dense_layers else 0,
        "router_function": "sigmoid",
        "choice_bias": True,
    }


def _gguf_mixture_keys(spec: ModelSpec) -> Config:
    own = {"expert_gating_func": _SIGMOID, "leading_dense_block_count": spec.dense_layers}
    return _GGUF.keys(spec) | own


_GGUF = GgufForm(
    architecture="lfm2",
    other_mixer="short_conv",
    settings=lambda setting: {"qk_norm": "head", "conv_taps": setting("shortconv.l_cache")},
    keys=lambda spec: {"shortconv.l_cache": spec.conv_taps},
    names={
        "head.norm": "token_embd_norm",
        "short_conv.norm": "attn_norm",
        "short_conv.expand": "shortconv.in_proj",
        "short_conv.convolution": "shortconv.conv",
        "short_conv.out": "shortconv.out_proj",
    },
)
FAMILY = Family(
    settings=lambda config: _settings(config) | {"dense_width": _dense_width(config)},
    activations={"silu": "swiglu"},
    own_keys=("layer_types",),
    defaults={
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "rope_theta": 1e6,
        "norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "conv_bias": False,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    },
    modules={
        "head.norm": "embedding_norm",
        "attention.norm": LAYER + "operator_norm",
        "attention.query_norm": LAYER + "self_attn.q_layernorm",
        "attention.key_norm": LAYER + "self_attn.k_layernorm",
        "attention.out": LAYER + "self_attn.out_proj",
        "short_conv.norm": LAYER + "operator_norm",
        "short_conv.expand": LAYER + "conv.in_proj",
        "short_conv.convolution": LAYER + "conv.conv",
        "short_conv.out": LAYER + "conv.out_proj",
        "dense.norm": LAYER + "ffn_norm",
        "dense.gate": LAYER + "feed_forward.w1",
        "dense.up": LAYER + "feed_forward.w3",
        "dense.down": LAYER + "feed_forward.w2",
    },
    gguf=_GGUF,
)
MIXTURE = replace(
    FAMILY,
    settings=_mixture_settings,
    own_keys=("layer_types", "routed_scaling_factor"),
    defaults={
        **FAMILY.defaults,
        "intermediate_size": 7168,
        "moe_intermediate_size": 1792,
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
        "use_expert_bias": True,
        "routed_scaling_factor": 1.0,
    },
    modules={
        **FAMILY.modules,
        "experts.norm": LAYER + "ffn_norm",
        "experts.router": LAYER + "feed_forward.gate",
        "experts.choice": LAYER + "feed_forward.expert_bias",
        "experts.gate": _EXPERTS + "{e}.w1",
        "experts.up": _EXPERTS + "{e}.w3",
        "experts.down": _EXPERTS + "{e}.w2",
    },
    fused=fused_experts(_EXPERTS + "gate_up_proj", _EXPERTS + "down_proj"),
    gguf=replace(
        _GGUF,
        architecture="lfm2moe",
        settings=_gguf_mixture_settings,
        keys=_gguf_mixture_keys,
        own_keys=("expert_gating_func",),
        names={**_GGUF.names, "experts.choice": "exp_probs_b"},
        experts="always",
    ),
)
