"""OLMoE: experts, and one norm over all the heads' queries and another over their keys."""

from cflow.errors import require
from cflow.formats.families.family import Config, Family, bias_settings, mixture_settings
from cflow.formats.families.gguf_form import GgufForm


def _settings(config: Config) -> Config:
    require(config.get("clip_qkv") is None, "OLMoE's clip_qkv is not implemented.")
    own = {"qk_norm": "all", "norm_eps": config.get("rms_norm_eps", 1e-5)}
    return bias_settings(config) | mixture_settings(config, "intermediate_size") | own


# GGUF does not record norm_topk_prob. llama.cpp takes it as false, as the published models have it.
_GGUF = GgufForm(
    architecture="olmoe",
    settings=lambda setting: {"qk_norm": "all", "renormalise": False},
    may_tie=False,
    experts="always",
)
FAMILY = Family(settings=_settings, gguf=_GGUF)
