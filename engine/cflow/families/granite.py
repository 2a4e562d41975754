"""Granite: Llama with four scalars. Its mixture is Mixtral with the same four.

Granite 4 is a hybrid of Mamba-2 layers, attention, experts and a shared FFN. Its dense models have
only attention and the FFN, so they are Granite under other names.
"""

from cflow.errors import require
from cflow.families.family import (
    LAYER,
    Config,
    Family,
    bias_settings,
    fused_experts,
    layers_of,
    mixture_settings,
    stored_together,
)
from cflow.families.gguf_form import ROPE_TENSORS, GgufForm, Setting
from cflow.model.spec import ModelSpec

_MIXTURE = LAYER + "block_sparse_moe."
_SHARED = LAYER + "shared_mlp."
_WITHOUT_ROPE = "A Granite without RoPE is not implemented."
_SCALARS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")


def _settings(config: Config) -> Config:
    return bias_settings(config) | {
        "embedding_scale": config.get("embedding_multiplier", 1.0),
        "residual_scale": config.get("residual_multiplier", 1.0),
        "score_scale": config.get("attention_multiplier", 1.0),
        "logit_scale": 1 / config.get("logits_scaling", 1.0),
    }


def _mixture_settings(config: Config) -> Config:
    mixture = mixture_settings(config, "intermediate_size", always_renormalises=True)
    return _settings(config) | mixture


def _dense_hybrid_settings(config: Config) -> Config:
    types = config.get("layer_types") or ["mamba"]
    require(
        set(types) <= {"attention", "full_attention"} and not config.get("num_local_experts", 8),
        "Granite 4's Mamba-2 layers and experts are not implemented. Its dense models, whose names "
        "have no -h, are.",
    )
    require(len(types) == len(layers_of(config)), "layer_types must name every layer once.")
    require(config.get("position_embedding_type") == "rope", _WITHOUT_ROPE)
    return _settings(config) | {"dense_width": config.get("shared_intermediate_size", 1024)}


def _gguf_settings(setting: Setting) -> Config:
    """Granite's four scalars. To llama.cpp, a scale of 0 is none at all."""
    for key in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank"):
        setting(f"ssm.{key}", None)  # a dense Granite 4 records the sizes of layers that it lacks
    require(setting("rope.scaling.finetuned", True), _WITHOUT_ROPE)
    return {
        "embedding_scale": setting("embedding_scale", 0) or 1.0,
        "residual_scale": setting("residual_scale", 0) or 1.0,
        "score_scale": setting("attention.scale", 0) or None,
        "logit_scale": 1 / setting("logit_scale"),
    }


def _gguf_keys(spec: ModelSpec) -> Config:
    return {
        "embedding_scale": float(spec.embedding_scale),
        "residual_scale": float(spec.residual_scale),
        "attention.scale": float(spec.score_scale or 0),
        "logit_scale": 1 / spec.logit_scale,
    }


def _gguf(architecture: str, experts: str) -> GgufForm:
    return GgufForm(
        architecture=architecture,
        all_biases=True,
        settings=_gguf_settings,
        keys=_gguf_keys,
        interleaved=True,
        rope_tensors=ROPE_TENSORS,
        experts=experts,
    )


FAMILY = Family(settings=_settings, own_keys=_SCALARS, gguf=_gguf("granite", "never"))
DENSE_HYBRID = Family(
    settings=_dense_hybrid_settings,
    own_keys=(*_SCALARS, "layer_types"),
    modules={"dense.down": _SHARED + "output_linear"},
    fused=stored_together(_SHARED + "input_linear.weight", ("dense.gate", "dense.up")),
)
MIXTURE = Family(
    settings=_mixture_settings,
    own_keys=_SCALARS,
    modules={"experts.router": _MIXTURE + "router.layer"},
    fused=fused_experts(_MIXTURE + "input_linear.weight", _MIXTURE + "output_linear.weight"),
    gguf=_gguf("granitemoe", "always"),
)
