"""OLMoE: experts, and one norm over all the heads' queries and another over their keys."""

from cflow.families.family import Config, Family, bias_settings, mixture_settings
from cflow.families.gguf_form import GgufForm


def _settings(config: Config) -> Config:
    mixture = mixture_settings(config, "intermediate_size")
    return bias_settings(config) | mixture | {"qk_norm": "all"}


# Unless a file says otherwise, norm_topk_prob is false, as in llama.cpp and the published models.
_GGUF = GgufForm(
    architecture="olmoe",
    settings=lambda setting: {
        "qk_norm": "all",
        "renormalise": setting("expert_weights_norm", False),
    },
    may_tie=False,
    experts="always",
)
FAMILY = Family(settings=_settings, defaults={"rms_norm_eps": 1e-5}, gguf=_GGUF)
