"""Mistral: Llama with a sliding window."""

from cflow.formats.families.family import Config, Family


def _settings(config: Config) -> Config:
    return {"window": config.get("sliding_window", 4096)}


FAMILY = Family(settings=_settings)
