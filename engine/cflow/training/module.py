"""One torch module that runs any graph. Each kind's own code is its `in_torch.py`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cflow.blocks.dense.node import FeedForward
from cflow.blocks.torch_maths import Observer, Pass, normalise
from cflow.model import nodes
from cflow.model.graph import Graph


class GraphModule(nn.Module):
    """A graph with trainable weights."""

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
            if isinstance(node, FeedForward) and node.ternary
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
        run = Pass(self.observer)
        for node in self.graph.nodes:
            weights = {role: named[tensor.name] for role, tensor in node.tensors().items()}
            inputs = [values[name] for name in node.inputs] or [ids]
            if isinstance(node, nodes.Block):
                run.before_norm = inputs[0]
                inputs[0] = normalise(node, weights, inputs[0])
            values[node.name] = y = node.home("in_torch").forward(node, weights, run, *inputs)
        return values, torch.stack(run.imbalances).mean() if run.imbalances else y.new_zeros(())


def _initial(tensor: nodes.Tensor, generator: torch.Generator) -> nn.Parameter:
    if tensor.kind in ("gain", "bias"):
        return nn.Parameter(torch.full(tensor.full_shape, float(tensor.kind == "gain")))
    if tensor.kind not in ("matrix", "router", "positions"):
        return nn.Parameter(_initial_table(tensor, generator))
    deviation = 0.5 / math.sqrt(tensor.shape[1])
    return nn.Parameter(torch.randn(tensor.full_shape, generator=generator) * deviation)


def _initial_table(tensor: nodes.Tensor, generator: torch.Generator) -> Tensor:
    """Mamba's first values: rates from 1 to 16, and steps of 0.001 to 0.1 after the softplus."""
    uniform = torch.rand(tensor.shape, generator=generator)
    if tensor.kind == "rates":
        return torch.linspace(1, 16, tensor.shape[0])
    return (1e-3 * 100**uniform).expm1().log() if tensor.kind == "steps" else uniform - 0.5


def _ternary(weight: Tensor) -> Tensor:
    """Rounded going forward, while the gradient passes straight through."""
    scale = weight.detach().abs().mean(-1, keepdim=True).clamp(min=1e-6)
    rounded = (weight.detach() / scale).round().clamp(-1, 1) * scale.half().float()
    return rounded + (weight - weight.detach())
