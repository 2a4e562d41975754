"""Learning from the text: loss = -ln q(the token that came next), where q is the model's guess."""

from torch import Tensor
from torch.nn import functional

from cflow.training.objectives import ForwardPass


def cross_entropy(forward: ForwardPass) -> Tensor:
    """The mean loss, in nats per token."""
    return functional.cross_entropy(forward.logits.flatten(0, 1), forward.targets.flatten())
