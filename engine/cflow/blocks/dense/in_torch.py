"""A feed-forward network in torch."""

from torch import Tensor

from cflow.blocks.dense.node import GATED_TWICE, FeedForward
from cflow.blocks.torch_maths import FUNCTIONS, Pass, Weights, linear


def forward(node: FeedForward, weights: Weights, run: Pass, x: Tensor) -> Tensor:
    function = FUNCTIONS[node.function]
    first = linear(weights, "gate" if node.gated else "up", x)
    hidden = function(first)
    if node.gated:
        up = linear(weights, "up", x)
        hidden = hidden * (function(up) if node.gated == GATED_TWICE else up)
    factors = run.observer(node, first, hidden) if run.observer else None
    return linear(weights, "down", hidden if factors is None else hidden * factors)
