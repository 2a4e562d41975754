"""Qwen3-VL's text models, which are Qwen3 and its mixture.

Their RoPE gives some of a head's pairs the row or the column of an image's patch. For text all
pairs get the position, so it is plain RoPE. Such a model is therefore saved as a GGUF of Qwen3.
"""

from cflow.families import qwen3_moe
from cflow.families.family import Config, Family, bias_settings
from cflow.families.gguf_form import GgufForm, Setting

_ONLY_FOR_IMAGES = ("rope.dimension_sections", "n_deepstack_layers")


def _gguf_settings(setting: Setting) -> Config:
    for key in _ONLY_FOR_IMAGES:
        setting(key, None)  # a key that is never asked for is refused
    return {"qk_norm": "head"}


FAMILY = Family(
    settings=lambda config: bias_settings(config) | {"qk_norm": "head"},
    defaults={"head_dim": 128, "num_key_value_heads": 32, "rope_theta": 5e5},
    gguf=GgufForm(architecture="qwen3vl", settings=_gguf_settings),
)
MIXTURE = Family(
    settings=lambda config: qwen3_moe.FAMILY.settings(config | {"norm_topk_prob": True}),
    defaults={"num_key_value_heads": 16, "rope_theta": 5e5},
    gguf=GgufForm(architecture="qwen3vlmoe", settings=_gguf_settings, experts="always"),
)
