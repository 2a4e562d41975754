"""The functions that the forward passes in torch share. Values are [batch, position, width]."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor
from torch.nn import functional

from cflow.blocks.dense.node import FeedForward
from cflow.model.nodes import Block

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "relu": functional.relu,
}
Weights = Mapping[str, Tensor]  # by role
# An observer sees a feed-forward node's values before its activation function and before its down
# projection. It may return a factor for each unit.
Observer = Callable[[FeedForward, Tensor, Tensor], Tensor | None]


@dataclass
class Pass:
    """What training gives to one forward pass, and takes from it, besides the nodes' values."""

    observer: Observer | None = None
    imbalances: list[Tensor] = field(default_factory=list)  # one for each router
    before_norm: Tensor | None = None  # the input of the block that is running
    states: dict[str, tuple[Tensor, ...]] = field(default_factory=dict)  # which a node may borrow


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def linear(weights: Weights, role: str, x: Tensor) -> Tensor:
    return functional.linear(x, weights[role], weights.get(f"{role}_bias"))


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """The RMS norm of each run of len(gain) values in the last dimension."""
    runs = x.float().unflatten(-1, (-1, len(gain)))
    return functional.rms_norm(runs, gain.shape, gain, eps).flatten(-2)


def normalise(node: Block, weights: Weights, x: Tensor) -> Tensor:
    if node.norm == "none":
        return x
    if node.norm == "rms":
        return rms_norm(x, weights["norm"], node.norm_eps)
    return functional.layer_norm(
        x, x.shape[-1:], weights["norm"], weights["norm_bias"], node.norm_eps
    )


def causal_convolution(x: Tensor, table: Tensor, bias: Tensor | int = 0) -> Tensor:
    """A weighted sum of each channel's last few values. `table` is flat, as [tap, channel]."""
    taps = table.view(-1, x.shape[-1])
    earlier = functional.pad(x, (0, 0, len(taps) - 1, 0))
    first, *rest = (earlier[:, k : k + x.shape[1]] * taps[k] for k in range(len(taps)))
    return sum(rest, bias + first)
