"""Granite: Llama with four scalars. Its mixture is Mixtral with the same four."""

from cflow.formats.families.family import (
    LAYER,
    Config,
    Family,
    Fused,
    bias_settings,
    mixture_settings,
)

_MIXTURE = LAYER + "block_sparse_moe."


def _settings(config: Config) -> Config:
    return bias_settings(config) | {
        "embedding_scale": config.get("embedding_multiplier", 1.0),
        "residual_scale": config.get("residual_multiplier", 1.0),
        "score_scale": config.get("attention_multiplier", 1.0),
        "logit_scale": 1 / config.get("logits_scaling", 1.0),
    }


def _mixture_settings(config: Config) -> Config:
    return _settings(config) | mixture_settings(config, "intermediate_size") | {"renormalise": True}


FAMILY = Family(settings=_settings)
MIXTURE = Family(
    settings=_mixture_settings,
    modules={"experts.router": _MIXTURE + "router.layer"},
    fused={
        "experts.gate": Fused(_MIXTURE + "input_linear.weight", 0, 2),
        "experts.up": Fused(_MIXTURE + "input_linear.weight", 1, 2),
        "experts.down": Fused(_MIXTURE + "output_linear.weight", 0, 1),
    },
)
