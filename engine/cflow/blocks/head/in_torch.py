"""The output head in torch."""

from torch import Tensor

from cflow.blocks.head.node import Head
from cflow.blocks.torch_maths import Pass, Weights, linear, scaled


def forward(node: Head, weights: Weights, run: Pass, x: Tensor) -> Tensor:
    logits, cap = linear(weights, "table", scaled(x, node.logit_scale)), node.logit_cap
    return cap * (logits / cap).tanh() if cap else logits
