"""A sum in torch."""

from torch import Tensor

from cflow.blocks.sum.node import Sum
from cflow.blocks.torch_maths import Pass, Weights, scaled


def forward(node: Sum, weights: Weights, run: Pass, *inputs: Tensor) -> Tensor:
    first, *rest = map(scaled, inputs, node.each_factor)
    total = scaled(sum(rest, first), node.scale)
    return weights["scalar"] * total if node.scalar else total
