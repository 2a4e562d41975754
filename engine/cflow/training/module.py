"""One torch module that runs any graph. It trains, and it is the engine's parity reference."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cflow.model import nodes
from cflow.model.graph import Graph
from cflow.training.mamba import initial_scan_table, selective_scan

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "relu": functional.relu,
}
Weights = Mapping[str, Tensor]  # by role
# Sees a feed-forward node's values before its activation function and before its down projection.
# It may return a factor for each unit.
Observer = Callable[[nodes.FeedForward, Tensor, Tensor], Tensor | None]


class GraphModule(nn.Module):
    def __init__(self, graph: Graph, seed: int = 0) -> None:
        super().__init__()
        self.graph = graph
        self.observer: Observer | None = None
        self.straight_through = False  # in training, ternary nodes keep float weights behind them
        generator = torch.Generator().manual_seed(seed)
        self.weights = nn.ParameterList(_initial(t, generator) for t in graph.tensors.values())

    def named_weights(self) -> dict[str, Tensor]:
        return dict(zip(self.graph.tensors, self.weights, strict=True))

    def effective_weights(self) -> dict[str, Tensor]:
        """The weights as the forward pass uses them."""
        weights = self.named_weights()
        if self.straight_through:
            weights |= {name: _ternary(weight) for name, weight in self._latent().items()}
        return weights

    @torch.no_grad()
    def unround_ternary(self) -> None:
        """Replace ternary weights by float weights that round to them.

        A row's scale is its mean magnitude, zeros included. Rounding a rounded row again would
        therefore shrink it by the share of its weights that are not zero.
        """
        for weight in self._latent().values():
            share = (weight != 0).float().mean(-1, keepdim=True)
            weight /= share.clamp(min=1e-6)

    def _latent(self) -> dict[str, Tensor]:
        """The matrices of ternary nodes, but for frozen ones, which are used as they are."""
        weights = self.named_weights()
        return {
            tensor.name: weights[tensor.name]
            for node in self.graph.nodes
            if isinstance(node, nodes.FeedForward) and node.ternary
            for tensor in node.tensors().values()
            if tensor.feed_forward and weights[tensor.name].requires_grad
        }

    def load_weights(self, values: Mapping[str, Any]) -> None:
        with torch.no_grad():
            for name, weight in self.named_weights().items():
                weight.copy_(torch.as_tensor(values[name]))

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """ids [batch, time] -> logits [batch, time, vocab], and the routers' mean imbalance."""
        values, imbalance = self.values(ids)
        return values[self.graph.nodes[-1].name], imbalance

    def values(self, ids: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Every node's output by name, and the routers' mean imbalance."""
        self.graph.check_context(ids.shape[1])
        named = self.effective_weights()
        values: dict[str, Tensor] = {}
        imbalances = []
        for node in self.graph.nodes:
            weights = {role: named[tensor.name] for role, tensor in node.tensors().items()}
            inputs = [values[name] for name in node.inputs]
            if isinstance(node, nodes.Block):
                x = _norm(node, weights, inputs[0])
            match node:
                case nodes.Embedding():
                    y = _embedding(node, weights, ids)
                case nodes.Sum():
                    terms = list(map(_scaled, inputs, node.factors or [1] * len(inputs)))
                    y = _scaled(sum(terms[1:], terms[0]), node.scale)
                case nodes.Norm():
                    y = x
                case nodes.Attention():
                    y = _attention(node, weights, x)
                case nodes.Scan():
                    y = selective_scan(node, weights, x)
                case nodes.Dense():
                    y = _feed_forward(node, weights, x, self.observer)
                case nodes.Experts():
                    y, imbalance = _experts(node, weights, x, self.observer)
                    imbalances.append(imbalance)
                case nodes.Head():
                    y = _linear(weights, "table", _scaled(x, node.logit_scale))
                case _:
                    raise NotImplementedError(
                        f"{node.name!r} is of the kind {node.kind!r}, which has no torch code."
                    )
            values[node.name] = y
        return values, torch.stack(imbalances).mean() if imbalances else y.new_zeros(())


def _initial(tensor: nodes.Tensor, generator: torch.Generator) -> nn.Parameter:
    if tensor.kind in ("gain", "bias"):
        return nn.Parameter(torch.full(tensor.shape, float(tensor.kind == "gain")))
    if tensor.kind not in ("matrix", "router", "positions"):
        return nn.Parameter(initial_scan_table(tensor, generator))
    deviation = 0.5 / math.sqrt(tensor.shape[1])
    return nn.Parameter(torch.randn(tensor.full_shape, generator=generator) * deviation)


def _ternary(weight: Tensor) -> Tensor:
    """Rounded going forward, while the gradient passes straight through."""
    scale = weight.detach().abs().mean(-1, keepdim=True).clamp(min=1e-6)
    rounded = (weight.detach() / scale).round().clamp(-1, 1) * scale.half().float()
    return rounded + (weight - weight.detach())


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def _embedding(node: nodes.Embedding, weights: Weights, ids: Tensor) -> Tensor:
    y = functional.embedding(ids, weights["table"])
    return _scaled(y + weights["positions"][: ids.shape[1]] if node.positions else y, node.scale)


def _linear(weights: Weights, role: str, x: Tensor) -> Tensor:
    return functional.linear(x, weights[role], weights.get(f"{role}_bias"))


def _rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Normalises each run of len(gain) values in the last dimension."""
    runs = x.float().unflatten(-1, (-1, len(gain)))
    return functional.rms_norm(runs, gain.shape, gain, eps).flatten(-2)


def _norm(node: nodes.Block, weights: Weights, x: Tensor) -> Tensor:
    if node.norm == "rms":
        return _rms_norm(x, weights["norm"], node.norm_eps)
    return functional.layer_norm(
        x, x.shape[-1:], weights["norm"], weights["norm_bias"], node.norm_eps
    )


def _attention(node: nodes.Attention, weights: Weights, x: Tensor) -> Tensor:
    time = x.shape[1]
    positions = torch.arange(time)
    angles = positions[:, None] * torch.from_numpy(node.rope_frequencies())
    cos, sin = (node.rope_gain * angles.cos()).to(x), (node.rope_gain * angles.sin()).to(x)

    def heads(role: str) -> Tensor:  # [batch, head, time, head_dim]
        y = _linear(weights, role, x)
        if f"{role}_norm" in weights:
            y = _rms_norm(y, weights[f"{role}_norm"], node.norm_eps)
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
    return _linear(weights, "out", mixed.transpose(1, 2).flatten(2))


def _feed_forward(
    node: nodes.FeedForward, weights: Weights, x: Tensor, observer: Observer | None
) -> Tensor:
    function = FUNCTIONS[node.function]
    first = _linear(weights, "gate" if node.gated else "up", x)
    hidden = function(first)
    if node.gated:
        up = _linear(weights, "up", x)
        hidden = hidden * (function(up) if node.gated == nodes.GATED_TWICE else up)
    factors = observer(node, first, hidden) if observer else None
    return _linear(weights, "down", hidden if factors is None else hidden * factors)


def _expert(
    node: nodes.Experts, weights: Weights, tokens: Tensor, observer: Observer | None
) -> Tensor:
    # The CPU back end builds a kernel for every new shape, so round the number of tokens up.
    padded = functional.pad(tokens, (0, 0, 0, -len(tokens) % 64))
    return _feed_forward(node, weights, padded, observer)[: len(tokens)]


def _experts(
    node: nodes.Experts, weights: Weights, x: Tensor, observer: Observer | None
) -> tuple[Tensor, Tensor]:
    tokens = x.flatten(0, 1)
    probabilities = _linear(weights, "router", tokens).float().softmax(-1)
    shares, chosen = probabilities.topk(node.chosen)
    if node.renormalise:
        # With one expert the share is p / p, a constant. Holding the divisor still keeps its
        # value at 1 and leaves the router a gradient.
        total = shares.sum(-1, keepdim=True)
        shares = shares / (total.detach() if node.chosen == 1 else total)
    own = slice(node.stronger, node.stronger + node.top_k)
    shares, chosen = shares[:, own], chosen[:, own]  # [token, top_k]

    order = chosen.flatten().argsort(stable=True)  # (token, expert) pairs, grouped by expert
    counts = chosen.flatten().bincount(minlength=node.experts)
    owners = order // node.top_k
    banks = {role: bank.unbind() for role, bank in weights.items() if bank.dim() == 3}
    outputs = [
        _expert(node, {role: bank[expert] for role, bank in banks.items()}, group, observer)
        for expert, group in enumerate(tokens.index_select(0, owners).split(counts.tolist()))
    ]
    weighted = torch.cat(outputs) * shares.flatten()[order, None]
    y = weighted.new_zeros(len(tokens), node.width).index_add_(0, owners, weighted)
    # The Switch Transformer's balance loss: 1 when every expert gets the same share, else more.
    imbalance = node.experts * (counts / counts.sum() * probabilities.mean(0)).sum()
    return y.unflatten(0, x.shape[:2]), imbalance
