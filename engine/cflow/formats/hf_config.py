"""A Hugging Face config.json as a spec. What only one family needs is in families/."""

import warnings

from cflow.errors import CflowError, require
from cflow.formats.families import family_of
from cflow.formats.families.family import Config
from cflow.formats.hf_rope import rope_settings
from cflow.model.hyperparameters import head_dim_of
from cflow.model.spec import ModelSpec


def spec_from_config(config: Config, name: str, *, to_run: bool = False) -> ModelSpec:
    """No size depends on RoPE. So a RoPE that is not implemented is refused only if trained weights
    are `to_run`. Otherwise the spec gets plain RoPE, with a warning."""
    family = family_of(config)
    config = dict(family.defaults) | family.translate(config)
    require(config.get("is_causal") is not False, "Only causal attention is implemented.")
    require(not config.get("per_layer_config"), "A per_layer_config is not implemented.")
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
    if spec.learned_positions:
        return spec
    try:
        return spec.replace(**rope_settings(config, family, head_dim_of(spec)))
    except CflowError as error:
        if to_run:
            raise
        warnings.warn(
            f"{error} The spec of {name} has the right sizes, but plain RoPE, and its weights "
            "cannot be loaded.",
            stacklevel=2,
        )
        return spec
