"""A norm in torch."""

from torch import Tensor

from cflow.blocks.norm.node import Norm
from cflow.blocks.torch_maths import Pass, Weights


def forward(node: Norm, weights: Weights, run: Pass, x: Tensor) -> Tensor:
    return x  # every block is given its input normalised
