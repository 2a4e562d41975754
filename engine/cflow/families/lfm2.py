"""LFM2: a hybrid in which most layers have a gated short convolution in the place of attention."""

from cflow.errors import check_choice
from cflow.families.family import LAYER, Config, Family, layers_of
from cflow.families.gguf_form import GgufForm
from cflow.host.memory import round_up

_LAYER_KINDS = {"full_attention": "attention", "conv": "short_conv"}


def _settings(config: Config) -> Config:
    return {
        "layer_kinds": _layer_kinds(config),
        "dense_width": _dense_width(config),
        "conv_taps": config["conv_L_cache"],
        "conv_bias": config["conv_bias"],
        "norm_eps": config["norm_eps"],
        "qk_norm": "head",
        "tied_head": bool(config.get("tie_embedding", config["tie_word_embeddings"])),
    }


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


FAMILY = Family(
    settings=_settings,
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
    gguf=GgufForm(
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
    ),
)
