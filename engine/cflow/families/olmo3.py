"""Olmo 3: a norm after each block and none before it, and one norm over all the heads' queries and
another over their keys. Three layers of every four have a window, and YaRN stretches only the
others."""

from cflow.families.family import (
    LAYER,
    WINDOW_KEYS,
    Config,
    Family,
    bias_settings,
    layers_of,
    window_settings,
)
from cflow.families.gguf_form import GgufForm, Setting, window_fields, window_keys

_NORMS = {"pre_norms": False, "post_norms": True, "qk_norm": "all"}
_PERIOD = 4  # the last of so many layers has no window


def _settings(config: Config) -> Config:
    slides = ((layer + 1) % _PERIOD > 0 for layer in layers_of(config))
    windows = window_settings(config, config["sliding_window"], slides)
    theta = (config.get("rope_parameters") or {}).get("rope_theta") or config["rope_theta"]
    local = {"local_rope_theta": theta if windows["window"] else None}
    return _NORMS | bias_settings(config) | windows | local


def _gguf_settings(setting: Setting) -> Config:
    windows = window_fields(setting, _PERIOD)
    theta = setting("rope.freq_base_swa", setting("rope.freq_base", 1e4))
    return _NORMS | windows | {"local_rope_theta": theta if windows["window"] else None}


FAMILY = Family(
    settings=_settings,
    own_keys=WINDOW_KEYS,
    defaults={"sliding_window": 4096, "rope_theta": 5e5, "rms_norm_eps": 1e-5},
    modules={
        "post_attention.norm": LAYER + "post_attention_layernorm",
        "post_dense.norm": LAYER + "post_feedforward_layernorm",
    },
    gguf=GgufForm(
        architecture="olmo2",  # to llama.cpp, Olmo 3 is OLMo 2 with a window
        settings=_gguf_settings,
        keys=window_keys,
        names={"post_attention.norm": "post_attention_norm", "post_dense.norm": "post_ffw_norm"},
        may_tie=False,
    ),
)
