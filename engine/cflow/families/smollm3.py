"""SmolLM3: Llama in which every fourth layer has no RoPE (NoPE)."""

from cflow.errors import require
from cflow.families.family import (
    WINDOW_KEYS,
    Config,
    Family,
    bias_settings,
    layers_of,
    window_settings,
)
from cflow.families.gguf_form import GgufForm, Setting, layers_in


def _settings(config: Config) -> Config:
    layers, interval = layers_of(config), config["no_rope_layer_interval"]
    # Despite its name, this list has a 1 for each layer that does have RoPE.
    has_rope = config.get("no_rope_layers") or [(layer + 1) % interval for layer in layers]
    require(len(has_rope) >= len(layers), "no_rope_layers must have a number for every layer.")
    nope_layers = tuple(layer for layer in layers if not has_rope[layer])
    slides = (config.get("use_sliding_window") and layer in nope_layers for layer in layers)
    windows = window_settings(config, config.get("sliding_window"), map(bool, slides))
    return bias_settings(config) | windows | {"nope_layers": nope_layers}


def _gguf_settings(setting: Setting) -> Config:
    layers = layers_in(setting)
    has_rope = setting("attention.rope_pattern", [(layer + 1) % 4 for layer in layers])
    return {"nope_layers": tuple(layer for layer in layers if not has_rope[layer])}


FAMILY = Family(
    settings=_settings,
    own_keys=(*WINDOW_KEYS, "no_rope_layers", "no_rope_layer_interval"),
    defaults={
        "no_rope_layer_interval": 4,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
    gguf=GgufForm(architecture="smollm3", settings=_gguf_settings, interleaved=True),
)
