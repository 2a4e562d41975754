"""GPT-NeoX, as in Pythia: attention and an ungated FFN side by side, with LayerNorm."""

from cflow.families.family import LAYER, PLAIN_ACTIVATIONS, Config, Family, stored_together
from cflow.families.gguf_form import FUSED_QKV, QKV, GgufForm, Setting
from cflow.model import wirings
from cflow.model.hyperparameters import head_dim_of
from cflow.model.spec import ModelSpec


def _translate(config: Config) -> Config:
    return {
        "rope_theta": config.get("rotary_emb_base"),
        "partial_rotary_factor": config.get("rotary_pct", 0.25),
    } | config


def _settings(config: Config) -> Config:
    bias = bool(config.get("attention_bias", True))
    return {
        "wiring": wirings.parallel,
        "dense_delay": int(config.get("use_parallel_residual", True)),
        "norm": "layer",
        "norm_eps": config.get("layer_norm_eps", 1e-5),
        "qkv_bias": bias,
        "out_bias": bias,
        "dense_bias": True,
    }


def _gguf_settings(setting: Setting) -> Config:
    """GGUF does not record the activation. Pythia's is the exact GELU, which llama.cpp
    approximates with tanh."""
    return {
        "wiring": wirings.parallel,
        "dense_delay": int(setting("use_parallel_residual")),
        "activation": "gelu",
        "norm": "layer",
        "norm_eps": setting("attention.layer_norm_epsilon"),
        "rope_dims": setting("rope.dimension_count", None),
    }


def _gguf_keys(spec: ModelSpec) -> Config:
    return {
        "use_parallel_residual": bool(spec.dense_delay),
        "rope.dimension_count": head_dim_of(spec) if spec.rope_dims is None else spec.rope_dims,
    }


FAMILY = Family(
    settings=_settings,
    activations=PLAIN_ACTIVATIONS,
    translate=_translate,
    own_keys=("rotary_pct", "use_parallel_residual"),
    partial_rope=True,
    prefix="gpt_neox.",
    modules={
        "embedding": "embed_in",
        "head.norm": "final_layer_norm",
        "head.table": "embed_out",
        "attention.out": LAYER + "attention.dense",
        "dense.up": LAYER + "mlp.dense_h_to_4h",
        "dense.down": LAYER + "mlp.dense_4h_to_h",
    },
    fused=stored_together(LAYER + "attention.query_key_value.{kind}", QKV, turns="heads"),
    unused=("*.attention.bias", "*.attention.masked_bias"),  # the causal mask
    gguf=GgufForm(
        architecture="gptneox",
        all_biases=True,
        settings=_gguf_settings,
        keys=_gguf_keys,
        names=FUSED_QKV,
        may_tie=False,
    ),
)
