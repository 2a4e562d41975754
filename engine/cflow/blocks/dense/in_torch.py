"""A feed-forward network in torch."""

from torch import Tensor

from cflow.blocks.dense.node import CLAMP, GATED_CLAMPED, GATED_TWICE, STEEPNESS, FeedForward
from cflow.blocks.torch_maths import FUNCTIONS, Pass, Weights, linear


def forward(node: FeedForward, weights: Weights, run: Pass, x: Tensor) -> Tensor:
    function = FUNCTIONS[node.function]
    first = linear(weights, "gate" if node.gated else "up", x)
    is_clamped = node.gated == GATED_CLAMPED
    hidden = function(first.clamp(max=CLAMP) * STEEPNESS if is_clamped else first)
    if node.gated:
        up = linear(weights, "up", x)
        if node.gated == GATED_TWICE:
            up = function(up)
        elif is_clamped:
            up = (up.clamp(-CLAMP, CLAMP) + 1) / STEEPNESS
        hidden = hidden * up
    if "output_gate" in weights:
        hidden = hidden * linear(weights, "output_gate", x).sigmoid()
    factors = run.observer(node, first, hidden) if run.observer else None
    return linear(weights, "down", hidden if factors is None else hidden * factors)
