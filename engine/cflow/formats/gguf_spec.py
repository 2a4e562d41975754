"""The header of a GGUF file as a spec. What only one family needs is in families/."""

from typing import Any

import numpy as np

from cflow.errors import check_int, require
from cflow.formats.gguf_header import Header
from cflow.model.nodes import MAX_WIDTH
from cflow.model.spec import ModelSpec
from cflow.quants.formats import Floats

ARCHITECTURES = ("llama", "qwen2", "qwen3")


def spec_from_header(header: Header, name: str, rope_divisors: Floats | None = None) -> ModelSpec:
    """`rope_divisors` is the data of the tensor rope_freqs.weight. No size depends on it."""
    architecture, stored = header.settings["general.architecture"], header.tensors
    require(
        architecture in ARCHITECTURES,
        f"The architecture {architecture!r} is unknown in GGUF. These are known: "
        f"{', '.join(ARCHITECTURES)}.",
    )

    def setting(key: str, *default: Any) -> Any:
        return header.setting(f"{architecture}.{key}", *default)

    width, heads = setting("embedding_length"), setting("attention.head_count")
    head_dim = check_int("head_dim", setting("attention.key_length", width // heads), 1, MAX_WIDTH)
    require(
        setting("rope.dimension_count", head_dim) == head_dim,
        "Partial RoPE is not implemented in GGUF.",
    )
    scaling = setting("rope.scaling.type", "linear")
    divisors = np.ones(head_dim // 2)
    require(scaling in ("none", "linear"), f"The RoPE scaling {scaling!r} is not implemented.")
    if scaling == "linear":
        divisors *= setting("rope.scaling.factor", setting("rope.scale_linear", 1)) or 1
    if rope_divisors is not None:
        divisors *= rope_divisors
    experts, hidden = setting("expert_count", 0), setting("feed_forward_length")
    return ModelSpec(
        name=name,
        width=width,
        layers=setting("block_count"),
        vocab_size=stored["token_embd.weight"].shape[0],
        heads=heads,
        kv_heads=setting("attention.head_count_kv", heads),
        head_dim=head_dim,
        dense_width=0 if experts else hidden,
        experts=experts,
        expert_width=hidden if experts else 0,
        top_k=setting("expert_used_count", 0),
        activation="swiglu",
        norm_eps=setting("attention.layer_norm_rms_epsilon"),
        rope_theta=setting("rope.freq_base", 10000.0),
        rope_scaling=tuple(divisors.tolist()) if (divisors != 1).any() else None,
        qk_norm="head" if architecture == "qwen3" else None,
        qkv_bias="blk.0.attn_q.bias" in stored,
        out_bias="blk.0.attn_output.bias" in stored,
        dense_bias="blk.0.ffn_up.bias" in stored,
        tied_head="output.weight" not in stored,
    )
