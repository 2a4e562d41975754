"""Qwen2: Llama with biases on the queries, keys and values."""

from cflow.errors import check_int, require
from cflow.formats.families.family import Config, Family
from cflow.model.nodes import MAX_WIDTH


def sliding_window(config: Config) -> int | None:
    if not config.get("use_sliding_window"):
        return None
    layers = range(check_int("layers", config["num_hidden_layers"], 1, MAX_WIDTH))
    sliding = {kind == "sliding_attention" for kind in config.get("layer_types") or ()}
    sliding = sliding or {layer >= config.get("max_window_layers", 28) for layer in layers}
    require(len(sliding) == 1, "A sliding window in only some of the layers is not implemented.")
    return config.get("sliding_window") if True in sliding else None


def _settings(config: Config) -> Config:
    return {"qkv_bias": True, "window": sliding_window(config)}


FAMILY = Family(settings=_settings)
