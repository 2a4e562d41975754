"""Keeping every expert in use (the Switch Transformer's balance loss).

Left alone, a router sends more tokens to the experts that are already good, and the rest never
learn. The imbalance is 1 when all experts get the same share, and grows as the shares part.
"""

from torch import Tensor

from cflow.training.objectives import ForwardPass

WEIGHT = 0.01


def balance(forward: ForwardPass) -> Tensor:
    return WEIGHT * forward.imbalance
