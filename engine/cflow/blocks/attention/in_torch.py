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

    def heads(role: str, gain: Tensor | None) -> Tensor:  # [batch, head, time, head_dim]
        y = linear(weights, role, x)
        if gain is not None:
            y = rms_norm(y, gain, node.norm_eps)
        return y.unflatten(-1, (-1, node.head_dim)).transpose(1, 2)

    def rotate(y: Tensor) -> Tensor:
        half = node.rope_dims // 2
        a, b, rest = y.split([half, half, node.head_dim - 2 * half], dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)

    queries = rotate(heads("query", weights.get("query_norm")))
    if node.query_growth:
        queries = queries * torch.from_numpy(node.query_scales(time)).to(x)
    if not node.kv_from:
        ones = torch.ones(node.head_dim, device=x.device) if node.value_norm else None
        run.states[node.name] = (
            rotate(heads("key", weights.get("key_norm"))),
            heads("key" if node.keys_as_values else "value", ones),
        )
    keys, values = run.states[node.kv_from or node.name]

    mask = None
    if node.sinks or node.reach < time:
        distance = positions[:, None] - positions
        mask = ((distance >= 0) & (distance < node.reach)).to(x.device)
        if node.sinks:  # one more position of zeros, whose score comes from the mask
            keys, values = (functional.pad(y, (0, 0, 0, 1)) for y in (keys, values))
            added = torch.where(mask, 0.0, -torch.inf).expand(node.heads, -1, -1)
            sinks = weights["sinks"][:, None, None].expand(-1, time, 1)
            mask = torch.cat([added, sinks], dim=-1).to(queries)
    mixed = functional.scaled_dot_product_attention(
        queries,
        keys,
        values,
        attn_mask=mask,
        is_causal=mask is None,
        scale=node.score_scale,
        enable_gqa=node.kv_heads != node.heads,
    )
    mixed = mixed.transpose(1, 2).flatten(2)
    if node.output_gate:
        mixed = mixed * linear(weights, "gate", x).sigmoid()
    return linear(weights, "out", mixed)
