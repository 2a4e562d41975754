"""How GGUF names the Llama family's tensors, and how it orders their rows."""

import numpy as np
from numpy.typing import NDArray

from cflow.model.hyperparameters import head_dim_of
from cflow.model.nodes import Tensor
from cflow.model.spec import ModelSpec

_NAMES = {
    "embedding": "token_embd",
    "head.norm": "output_norm",
    "head.table": "output",
    "attention.norm": "attn_norm",
    "attention.query": "attn_q",
    "attention.key": "attn_k",
    "attention.value": "attn_v",
    "attention.out": "attn_output",
    "attention.query_norm": "attn_q_norm",
    "attention.key_norm": "attn_k_norm",
    "dense.norm": "ffn_norm",
    "dense.gate": "ffn_gate",
    "dense.up": "ffn_up",
    "dense.down": "ffn_down",
    "experts.norm": "ffn_norm",
    "experts.router": "ffn_gate_inp",
    "experts.gate": "ffn_gate_exps",
    "experts.up": "ffn_up_exps",
    "experts.down": "ffn_down_exps",
}


def gguf_name(tensor: Tensor) -> str:
    words = tensor.name.removesuffix("_bias").split(".")
    block = f"blk.{words.pop(1)}." if len(words) == 3 else ""
    return f"{block}{_NAMES['.'.join(words)]}.{'bias' if tensor.kind == 'bias' else 'weight'}"


def gguf_rows(tensor: Tensor, spec: ModelSpec, architecture: str) -> NDArray[np.int64]:
    """Where GGUF keeps each of our rows. For "llama", and not for Qwen, its RoPE turns neighbours,
    so each head's queries and keys have their two halves interleaved."""
    rows = np.arange(tensor.shape[0])
    rotated = tensor.name.removesuffix("_bias").endswith((".query", ".key"))
    if architecture != "llama" or not rotated:
        return rows
    half = head_dim_of(spec) // 2
    return rows.reshape(-1, half, 2).transpose(0, 2, 1).reshape(-1)
