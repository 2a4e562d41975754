"""The terms of the loss. An objective is a function from a `ForwardPass` to one number."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class ForwardPass:
    """What one forward pass was given, and what it made."""

    inputs: Tensor  # ids [batch, time]
    targets: Tensor  # [batch, time]: the id that follows each input in the text
    logits: Tensor  # [batch, time, vocab]
    imbalance: Tensor  # the mean over the routers, or 0 if there are none


Objective = Callable[[ForwardPass], Tensor]
