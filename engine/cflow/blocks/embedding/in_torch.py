"""The embedding in torch."""

from torch import Tensor
from torch.nn import functional

from cflow.blocks.embedding.node import Embedding
from cflow.blocks.torch_maths import Pass, Weights, scaled


def forward(node: Embedding, weights: Weights, run: Pass, ids: Tensor) -> Tensor:
    y = functional.embedding(ids, weights["table"])
    return scaled(y + weights["positions"][: ids.shape[1]] if node.positions else y, node.scale)
