"""A projection in torch."""

from torch import Tensor

from cflow.blocks.projection.node import Projection
from cflow.blocks.torch_maths import Pass, Weights, linear, scaled


def forward(node: Projection, weights: Weights, run: Pass, x: Tensor) -> Tensor:
    return linear(weights, "matrix", scaled(x, node.scale))
