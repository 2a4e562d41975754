"""A per-layer embedding in torch."""

from torch import Tensor

from cflow.blocks.layer_embedding.node import LayerEmbedding
from cflow.blocks.torch_maths import FUNCTIONS, Pass, Weights, linear


def forward(node: LayerEmbedding, weights: Weights, run: Pass, x: Tensor, p: Tensor) -> Tensor:
    gate = FUNCTIONS[node.function](linear(weights, "gate", x))
    return linear(weights, "down", gate * p[..., node.columns])
