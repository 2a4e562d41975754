"""Mixtral: Mistral with experts, whose top-k weights are renormalised."""

from cflow.families.family import LAYER, Config, Family, mixture_settings


def _settings(config: Config) -> Config:
    mixture = mixture_settings(config, "intermediate_size", always_renormalises=True)
    return mixture | {"window": config.get("sliding_window")}


FAMILY = Family(
    settings=_settings,
    own_keys=("sliding_window",),
    defaults={"rope_theta": 1e6, "num_key_value_heads": 8, "rms_norm_eps": 1e-5},
    modules={
        "experts.router": LAYER + "block_sparse_moe.gate",
        "experts.gate": LAYER + "block_sparse_moe.experts.{e}.w1",
        "experts.up": LAYER + "block_sparse_moe.experts.{e}.w3",
        "experts.down": LAYER + "block_sparse_moe.experts.{e}.w2",
    },
)
