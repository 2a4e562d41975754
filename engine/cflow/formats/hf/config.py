"""A Hugging Face config.json as a spec. What only one family needs is in families/."""

from cflow.errors import CflowError, brief, require
from cflow.families import family_of, text_half
from cflow.families.family import Config, Family
from cflow.formats.hf.rope import rope_settings
from cflow.model.spec import ModelSpec

# Keys that change the maths in some architecture -> the value at which they do not. They are
# refused in a family that does not implement them. No list of harmless keys could be complete,
# since any tool may leave its notes in a config.
_OTHER_MATHS = {
    **dict.fromkeys(("sliding_window", "layer_types", "attention_chunk_size"), 0),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"), 0),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), 1),
    **dict.fromkeys(("logit_scale", "scale_emb", "routed_scaling_factor", "rotary_pct"), 1),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "scale_depth"), 0),
    **dict.fromkeys(("no_rope_layers", "no_rope_layer_interval", "num_kv_shared_layers"), 0),
    **dict.fromkeys(("use_bidirectional_attention", "use_parallel_residual"), False),
    **dict.fromkeys(("alibi", "rope_interleaved", "use_qk_norm"), False),
    **dict.fromkeys(("scale_attn_by_inverse_layer_idx", "add_cross_attention"), False),
}


def spec_from_config(config: Config, name: str, *, to_run: bool = False) -> ModelSpec:
    """The spec that a config describes.

    A spec that is `to_run` computes what the config describes, or else is refused. Any other is
    good only for counting bytes: it leaves out the maths that is not implemented.
    """
    family = family_of(config)
    if to_run:
        _refuse_own_code(config)
    config = dict(family.defaults) | family.translate(text_half(config))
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
        "trained_context": config.get("max_position_embeddings"),
    } | family.settings(config)
    spec = ModelSpec(**settings)
    if to_run:
        _refuse_other_maths(config, family)
    if spec.learned_positions:
        return spec
    try:
        return spec.replace(**rope_settings(config, family, spec))
    except CflowError:
        if to_run:
            raise
        return spec


def _refuse_own_code(config: Config) -> None:
    """Raise if the model is defined by code of its own.

    Models that came before their support in transformers bring a copy of its class, under the same
    name. Any other class may compute anything.
    """
    code = (config.get("auto_map") or {}).get("AutoModelForCausalLM")
    if code:
        stem = config["model_type"].removesuffix("_text").replace("_", "")
        require(
            code.rpartition(".")[2].lower() in (f"{stem}forcausallm", f"{stem}lmheadmodel"),
            f"This model is defined by code of its own, {brief(code)}, which is never run. If that "
            f"computes what transformers' {config['model_type']} does, remove auto_map.",
        )


def _refuse_other_maths(config: Config, family: Family) -> None:
    idle = set(family.own_keys)
    if config.get("use_sliding_window") is False:
        idle.add("sliding_window")
    if set(config.get("layer_types") or ()) == {"full_attention"}:
        idle.add("layer_types")
    for key, neutral in _OTHER_MATHS.items():
        require(
            key in idle or config.get(key) in (None, neutral, []),
            f"{key} = {brief(config.get(key))} is not implemented for {config['model_type']}. If "
            "the model was trained without it, remove it from config.json.",
        )
