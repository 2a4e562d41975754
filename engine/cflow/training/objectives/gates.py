"""Cache-constrained training: hard-concrete gates on FFN channels (Louizos and others, 2018).

A gate is a stretched, clipped sigmoid of log α plus noise, so it is often exactly 0 or 1 and yet
has a gradient. The loss gains a hinge on how far the expected bytes pass the budget.
"""

import math

import numpy as np
import torch
from torch import Tensor

from cflow.blocks.dense.node import FeedForward
from cflow.text.corpus import Text
from cflow.training.data import batches
from cflow.training.loop import Trainer
from cflow.training.objectives import ForwardPass
from cflow.training.objectives.cross_entropy import cross_entropy
from cflow.training.optimiser import adam
from cflow.training.weights import module_of
from cflow.weights.model import Model
from cflow.weights.sources import Progress

BETA = 2 / 3
GAMMA = -0.1
ZETA = 1.1
BATCH = 2  # windows of text in a step
_HINGE_WEIGHT, _START, _TRAVEL = 4.0, 2.0, 18.0


def learn_gates(
    model: Model,
    text: Text,
    channel_bytes: dict[str, float],
    budget_bytes: int,
    steps: int,
    progress: Progress | None,
) -> dict[str, np.ndarray]:
    """log α for each channel, by the name of the node's weights. Only the gates are trained."""
    module = module_of(model).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    widths = {n.weights: n.hidden for n in model.spec.graph.nodes if isinstance(n, FeedForward)}
    log_alphas = {
        name: torch.full((width,), _START, requires_grad=True) for name, width in widths.items()
    }

    def sample(node: FeedForward, values: Tensor, _: Tensor) -> Tensor:
        # Each token gets noise of its own, which steadies the gradient of a short run.
        noise = torch.rand(values.shape, generator=generator).logit(1e-6)
        return _stretched(((noise + log_alphas[node.weights]) / BETA).sigmoid())

    def hinge(_: ForwardPass) -> Tensor:
        shift = BETA * math.log(-GAMMA / ZETA)  # P(gate > 0) = sigmoid(log α - shift)
        expected = torch.stack(
            [channel_bytes[n] * (a - shift).sigmoid().sum() for n, a in log_alphas.items()]
        )
        return _HINGE_WEIGHT * (expected.sum() / budget_bytes - 1).relu()

    module.observer = sample
    update = adam(log_alphas.values(), min(_TRAVEL / steps, 0.5))
    trainer = Trainer(module, [cross_entropy, hinge], update)
    trainer.run(batches(model, text, steps, batch=BATCH), progress)
    return {name: log_alpha.detach().numpy() for name, log_alpha in log_alphas.items()}


def settled(log_alpha: np.ndarray) -> np.ndarray:
    """A gate's value once training is over. It is 0 only at log α <= -2.4."""
    return _stretched(torch.from_numpy(log_alpha).sigmoid()).numpy()


def _stretched(value: Tensor) -> Tensor:
    return (value * (ZETA - GAMMA) + GAMMA).clamp(0, 1)
