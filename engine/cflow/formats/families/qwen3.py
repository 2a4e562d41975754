"""Qwen3: Llama with a norm on each head's query and key."""

from cflow.formats.families.family import Config, Family, bias_settings
from cflow.formats.families.qwen2 import sliding_window


def _settings(config: Config) -> Config:
    own = {
        "qk_norm": "head",
        "window": sliding_window(config),
        "head_dim": config.get("head_dim", 128),
    }
    return bias_settings(config) | own


FAMILY = Family(settings=_settings)
