"""A Hugging Face config.json as a spec. What only one family needs is in families/."""

import math

import numpy as np

from cflow.errors import check_int, require
from cflow.formats.families import family_of
from cflow.formats.families.family import Config, Family
from cflow.model.hyperparameters import head_dim_of
from cflow.model.spec import ModelSpec


def spec_from_config(config: Config, name: str) -> ModelSpec:
    family = family_of(config)
    activations = family.activations
    activation = config.get("hidden_act", next(iter(activations)))
    require(activation in activations, f"The activation {activation!r} is not implemented.")
    settings = {
        "name": name,
        "width": config["hidden_size"],
        "layers": config["num_hidden_layers"],
        "vocab_size": config["vocab_size"],
        "heads": config["num_attention_heads"],
        "kv_heads": config.get("num_key_value_heads"),
        "head_dim": config.get("head_dim"),
        "dense_width": config.get("intermediate_size"),
        "activation": activations[activation],
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "tied_head": bool(config.get("tie_word_embeddings", False)),
    } | family.settings(config)
    spec = ModelSpec(**settings)
    return spec.replace(**_rope(config, family, head_dim_of(spec)))


def _rope(config: Config, family: Family, head_dim: int) -> Config:
    """transformers 5 keeps these in rope_parameters. Before, they were spread over the config."""
    rope = family.rope_defaults(config) | {
        key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config
    }
    rope |= (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
    theta = float(rope.get("rope_theta") or family.rope_theta)
    dims = int(head_dim * (rope.get("partial_rotary_factor") or 1))
    check_int("The number of rotary dimensions", dims, 0, head_dim)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    scaling = None
    if kind == "linear":
        scaling = (float(rope["factor"]),) * (dims // 2)
    elif kind == "llama3":
        # A pair that turns rarely in the original context is slowed in full; a busy one is kept.
        frequencies = theta ** (-np.arange(0, dims, 2) / dims)
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
        scaling = tuple((1 / (kept + (1 - kept) / rope["factor"])).tolist())
    else:
        require(kind == "default", f"The RoPE scaling {kind!r} is not implemented.")
    return {"rope_theta": theta, "rope_dims": dims, "rope_scaling": scaling}
