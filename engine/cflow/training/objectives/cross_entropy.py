"""Learning from the text: loss = -ln q(the token that came next), where q is the model's guess."""

from torch import Tensor
from torch.nn import functional

from cflow.training.objectives import Prediction


def cross_entropy(prediction: Prediction) -> Tensor:
    """In nats per token."""
    return functional.cross_entropy(prediction.logits.flatten(0, 1), prediction.targets.flatten())
