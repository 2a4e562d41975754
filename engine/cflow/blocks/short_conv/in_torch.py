"""A gated short convolution in torch."""

from torch import Tensor

from cflow.blocks.short_conv.node import ShortConv
from cflow.blocks.torch_maths import Pass, Weights, causal_convolution, linear


def forward(node: ShortConv, weights: Weights, run: Pass, x: Tensor) -> Tensor:
    b, c, u = linear(weights, "expand", x).chunk(3, dim=-1)
    mixed = causal_convolution(b * u, weights["convolution"], weights.get("convolution_bias", 0))
    return linear(weights, "out", c * mixed)
