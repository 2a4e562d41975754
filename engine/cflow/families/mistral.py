"""Mistral: Llama with a sliding window, in every layer or in those that layer_types names."""

from cflow.families.family import WINDOW_KEYS, Config, Family, layers_of, window_settings


def _settings(config: Config) -> Config:
    return window_settings(config, config["sliding_window"], (True for _ in layers_of(config)))


FAMILY = Family(
    settings=_settings,
    own_keys=WINDOW_KEYS,
    defaults={"sliding_window": 4096, "num_key_value_heads": 8},
)
