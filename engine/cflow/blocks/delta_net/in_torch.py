"""Gated DeltaNet in torch."""

import torch
from torch import Tensor
from torch.nn import functional

from cflow.blocks.delta_net.node import LENGTH_EPS, DeltaNet
from cflow.blocks.torch_maths import Pass, Weights, causal_convolution, linear, rms_norm


def forward(node: DeltaNet, weights: Weights, run: Pass, x: Tensor) -> Tensor:
    expanded = torch.cat([linear(weights, role, x) for role in ("query", "key", "value")], -1)
    mixed = functional.silu(causal_convolution(expanded, weights["convolution"])).float()
    q, k, v = mixed.split([node.key_width, node.key_width, node.value_width], -1)
    step = functional.softplus(linear(weights, "decay", x).float() + weights["step_bias"])
    beta = linear(weights, "strength", x).float().sigmoid()
    with torch.autocast(x.device.type, enabled=False):
        values = v.unflatten(-1, (node.value_heads, -1)).transpose(1, 2)
        log_alpha = (-weights["rate"].abs() * step).mT
        y = _delta_rule(_unit(node, q), _unit(node, k), values, log_alpha, beta.mT[..., None])
    y = y.transpose(1, 2).flatten(2) * node.key_dim**-0.5
    normed = rms_norm(y, weights["value_norm"], node.norm_eps)
    return linear(weights, "out", normed * functional.silu(linear(weights, "gate", x)))


def _unit(node: DeltaNet, x: Tensor) -> Tensor:
    """Queries or keys of length 1, as [batch, value head, position, key_dim]."""
    heads = x.unflatten(-1, (node.key_heads, -1)).transpose(1, 2)[:, node.key_head_of.tolist()]
    return heads * (heads.square().sum(-1, keepdim=True) + LENGTH_EPS).rsqrt()


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, log_alpha: Tensor, beta: Tensor) -> Tensor:
    """q S at all positions at once, without ever making S.

    S[t] = Σ faded[t, j] * outer(k[j], δ[j]) over j <= t, where faded[t, j] is the product of the
    α that come after j. So each δ is linear in the earlier ones, and all of them together are the
    solution of one triangular system.
    """
    total = log_alpha.double().cumsum(-1)  # float32 would lose the differences of long sums
    faded = (total[..., :, None] - total[..., None, :]).float().tril().exp().tril()
    system = beta * faded * (k @ k.mT)  # its diagonal is taken to be 1
    delta = torch.linalg.solve_triangular(system, beta * v, upper=False, unitriangular=True)
    y: Tensor = (faded * (q @ k.mT)) @ delta
    return y
