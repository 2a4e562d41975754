"""Phi-3, and Phi-4 too: Llama whose matrices are stored fused."""

from cflow.families.family import LAYER, Config, Family, stored_together
from cflow.families.gguf_form import FUSED_QKV, LONGROPE_TENSORS, QKV, GgufForm, Setting
from cflow.model.hyperparameters import head_dim_of


def _translate(config: Config) -> Config:
    """The first configs have other names for LongRoPE."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(key) or {}
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
        return config | {key: rope | {"rope_type": "longrope"}}
    return config


def _settings(config: Config) -> Config:
    return {"window": config.get("sliding_window")}


def _gguf_settings(setting: Setting) -> Config:
    """The window holds, as in transformers. llama.cpp ignores it, so none is ever exported."""
    return {
        "window": setting("attention.sliding_window", 0) or None,
        "rope_dims": setting("rope.dimension_count", None),
    }


FAMILY = Family(
    settings=_settings,
    translate=_translate,
    own_keys=("sliding_window",),
    defaults={
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    partial_rope=True,
    fused=stored_together(LAYER + "self_attn.qkv_proj.weight", QKV)
    | stored_together(LAYER + "mlp.gate_up_proj.weight", ("dense.gate", "dense.up")),
    gguf=GgufForm(
        architecture="phi3",
        settings=_gguf_settings,
        keys=lambda spec: {"rope.dimension_count": spec.rope_dims or head_dim_of(spec)},
        names=FUSED_QKV | {"dense.gate": "ffn_up"},
        rope_tensors=LONGROPE_TENSORS,
    ),
)
