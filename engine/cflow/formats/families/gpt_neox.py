"""GPT-NeoX, as in Pythia: attention and an ungated FFN side by side, with LayerNorm."""

from cflow.formats.families.family import LAYER, Config, Family, Fused
from cflow.model import wirings

_QKV = LAYER + "attention.query_key_value.{kind}"


def _rope_defaults(config: Config) -> Config:
    return {
        "rope_theta": config.get("rotary_emb_base"),
        "partial_rotary_factor": config.get("rotary_pct", 0.25),
    }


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


FAMILY = Family(
    settings=_settings,
    activations={
        "gelu": "gelu",
        "relu": "relu",
        "gelu_new": "gelu_tanh",
        "gelu_fast": "gelu_tanh",
        "gelu_pytorch_tanh": "gelu_tanh",
    },
    rope_defaults=_rope_defaults,
    prefix="gpt_neox.",
    modules={
        "embedding": "embed_in",
        "head.norm": "final_layer_norm",
        "head.table": "embed_out",
        "attention.out": LAYER + "attention.dense",
        "dense.up": LAYER + "mlp.dense_h_to_4h",
        "dense.down": LAYER + "mlp.dense_4h_to_h",
    },
    fused={
        "attention.query": Fused(_QKV, 0, 3),
        "attention.key": Fused(_QKV, 1, 3),
        "attention.value": Fused(_QKV, 2, 3),
    },
)
