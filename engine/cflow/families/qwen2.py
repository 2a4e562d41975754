"""Qwen2: Llama with biases on the queries, keys and values."""

from cflow.families.family import WINDOW_KEYS, Config, Family, layers_of, window_settings
from cflow.families.gguf_form import GgufForm


def sliding_window(config: Config) -> Config:
    """The settings of the window, which only the layers from max_window_layers on have."""
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    first = config.get("max_window_layers", 28)
    return window_settings(config, window, (layer >= first for layer in layers_of(config)))


def _settings(config: Config) -> Config:
    return {"qkv_bias": True} | sliding_window(config)


FAMILY = Family(
    settings=_settings,
    own_keys=WINDOW_KEYS,
    defaults={"num_key_value_heads": 32},
    gguf=GgufForm(architecture="qwen2"),
)
