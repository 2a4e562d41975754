"""Qwen3-MoE: Qwen3 with experts in place of the dense FFN."""

from cflow.errors import require
from cflow.families.family import Config, Family, bias_settings, mixture_settings
from cflow.families.gguf_form import GgufForm


def experts_in_every_layer(config: Config, *, always_renormalises: bool = False) -> Config:
    require(
        not config.get("mlp_only_layers") and config.get("decoder_sparse_step", 1) == 1,
        "Mixtures in which some layers have no experts are not implemented.",
    )
    return mixture_settings(
        config, "moe_intermediate_size", always_renormalises=always_renormalises
    )


def _settings(config: Config) -> Config:
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    own = {"qk_norm": "head", "window": window}
    return bias_settings(config) | experts_in_every_layer(config) | own


FAMILY = Family(
    settings=_settings,
    own_keys=("sliding_window",),
    defaults={"num_key_value_heads": 4},
    gguf=GgufForm(
        architecture="qwen3moe", settings=lambda setting: {"qk_norm": "head"}, experts="always"
    ),
)
