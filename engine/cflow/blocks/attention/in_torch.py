"""Attention in torch."""

import torch
from torch import Tensor
from torch.nn import functional

from cflow.blocks.attention.node import Attention
from cflow.blocks.torch_maths import Pass, Weights, linear, rms_norm


def forward(node: Attention, weights: Weights, run: Pass, x: Tensor) -> Tensor:
    time = x.shape[1]
    positions = torch.arange(time)
    cos, sin = torch.from_numpy(node.rope_table(time)).to(x).tensor_split(2, dim=1)

    def heads(role: str) -> Tensor:  # [batch, head, time, head_dim]
        y = linear(weights, role, x)
        if f"{role}_norm" in weights:
            y = rms_norm(y, weights[f"{role}_norm"], node.norm_eps)
        return y.unflatten(-1, (-1, node.head_dim)).transpose(1, 2)

    def rotate(y: Tensor) -> Tensor:
        half = node.rope_dims // 2
        a, b, rest = y.split([half, half, node.head_dim - 2 * half], dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)

    mask = None
    if node.window and node.window < time:
        distance = positions[:, None] - positions
        mask = ((distance >= 0) & (distance < node.window)).to(x.device)
    mixed = functional.scaled_dot_product_attention(
        rotate(heads("query")),
        rotate(heads("key")),
        heads("value"),
        attn_mask=mask,
        is_causal=mask is None,
        scale=node.score_scale,
        enable_gqa=node.kv_heads != node.heads,
    )
    return linear(weights, "out", mixed.transpose(1, 2).flatten(2))
