"""Ministral 3 and Devstral 2: Mistral with YaRN, and with queries that grow with the logarithm of
their position, so that attention stays sharp in a long context. formats/hf/rope.py reads both."""

from cflow.families.family import Config, Family
from cflow.families.gguf_form import ROPE_TENSORS, GgufForm, Setting
from cflow.model.spec import ModelSpec

_GROWTH, _ORIGINAL = "attention.temperature_scale", "rope.scaling.original_context_length"
_USUAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def _translate(config: Config) -> Config:
    is_given = config.get("rope_parameters") or config.get("rope_scaling")
    return config if is_given else config | {"rope_parameters": _USUAL_ROPE}


def _gguf_settings(setting: Setting) -> Config:
    if not (growth := setting(_GROWTH, 0)):
        return {}
    positions = setting(_ORIGINAL, 0) or setting("context_length")
    return {"query_growth": growth, "query_growth_positions": positions}


def _gguf_keys(spec: ModelSpec) -> Config:
    if not spec.query_growth:
        return {}
    return {_GROWTH: float(spec.query_growth), _ORIGINAL: spec.query_growth_positions}


FAMILY = Family(
    settings=lambda config: {"window": config.get("sliding_window")},
    translate=_translate,
    own_keys=("sliding_window",),
    defaults={"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5},
    gguf=GgufForm(
        architecture="mistral3",  # Mistral Small 3's newer files have it too
        settings=_gguf_settings,
        keys=_gguf_keys,
        interleaved=True,
        rope_tensors=ROPE_TENSORS,
        all_biases=True,
    ),
)
