"""Qwen3: Llama with a norm on each head's query and key."""

from cflow.families.family import WINDOW_KEYS, Config, Family, bias_settings
from cflow.families.gguf_form import GgufForm
from cflow.families.qwen2 import sliding_window


def _settings(config: Config) -> Config:
    return bias_settings(config) | sliding_window(config) | {"qk_norm": "head"}


FAMILY = Family(
    settings=_settings,
    own_keys=WINDOW_KEYS,
    defaults={"head_dim": 128, "num_key_value_heads": 32},
    gguf=GgufForm(architecture="qwen3", settings=lambda setting: {"qk_norm": "head"}),
)
