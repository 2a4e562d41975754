"""GPT-2: learned positions in place of RoPE, LayerNorm, an ungated FFN, and biases everywhere."""

from cflow.errors import check_int
from cflow.families.family import PLAIN_ACTIVATIONS, Config, Family, stored_together
from cflow.families.gguf_form import FUSED_QKV, QKV, GgufForm, Setting

_LAYER = "h.{l}."
_LLAMAS_KEYS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "activation_function": "hidden_act",
}


def _translate(config: Config) -> Config:
    return {_LLAMAS_KEYS.get(key, key): value for key, value in config.items()}


def _settings(config: Config) -> Config:
    return {
        "dense_width": config.get("n_inner") or 4 * config["hidden_size"],
        "learned_positions": check_int("n_positions", config["max_position_embeddings"], 1),
        "rope_dims": 0,
        "score_scale": None if config.get("scale_attn_weights", True) else 1.0,
        "norm": "layer",
        "norm_eps": config.get("layer_norm_epsilon", 1e-5),
        "qkv_bias": True,
        "out_bias": True,
        "dense_bias": True,
    }


def _gguf_settings(setting: Setting) -> Config:
    """The converter has already transposed the matrices."""
    return {
        "learned_positions": setting("context_length"),
        "rope_dims": 0,
        "activation": "gelu_tanh",
        "norm": "layer",
        "norm_eps": setting("attention.layer_norm_epsilon"),
    }


FAMILY = Family(
    settings=_settings,
    activations=PLAIN_ACTIVATIONS,
    translate=_translate,
    defaults={
        "hidden_act": "gelu_new",
        "max_position_embeddings": 1024,
        "tie_word_embeddings": True,
    },
    prefix="transformer.",
    modules={
        "embedding": "wte",
        "embedding.positions": "wpe",
        "head.norm": "ln_f",
        "attention.norm": _LAYER + "ln_1",
        "attention.out": _LAYER + "attn.c_proj",
        "dense.norm": _LAYER + "ln_2",
        "dense.up": _LAYER + "mlp.c_fc",
        "dense.down": _LAYER + "mlp.c_proj",
    },
    fused=stored_together(_LAYER + "attn.c_attn.{kind}", QKV),
    transposed=True,  # transformers calls such a layer Conv1D
    unused=("*.attn.bias", "*.attn.masked_bias"),  # the causal mask
    gguf=GgufForm(
        architecture="gpt2",
        all_biases=True,
        settings=_gguf_settings,
        keys=lambda spec: {"context_length": spec.learned_positions},
        names=FUSED_QKV | {"embedding.positions": "position_embd"},
    ),
)
