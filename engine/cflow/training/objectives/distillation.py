"""Distillation: learning from another model, the teacher (Hinton and others, 2015).

    loss = KL(p ‖ q) = Σ p(token) · (ln p(token) - ln q(token))

p is the teacher's distribution of the next token, and q is the student's. The text tells a
student only which token came next. The teacher tells it how likely every token was.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from cflow.training.module import GraphModule
from cflow.training.objectives import ForwardPass


@dataclass(frozen=True)
class Distillation:
    """The objective of predicting as a teacher does."""

    teacher: GraphModule

    def __call__(self, forward: ForwardPass) -> Tensor:
        """The mean KL divergence, in nats per token."""
        with torch.no_grad():
            log_p = self.teacher(forward.inputs)[0].float().log_softmax(-1)
        log_q = forward.logits.log_softmax(-1)  # [batch, time, vocab]
        return (log_p.exp() * (log_p - log_q)).sum(-1).mean()
