"""Branch-predictable activations: a penalty on the entropy of whether each FFN unit fires.

A kernel that skipped silent units would branch on each. A unit that nearly always fires, or
nearly never, makes a branch that the CPU can predict. Our kernels do not branch, so the
predictor here is simulated.
"""

import numpy as np
import torch
from torch import Tensor

from cflow.blocks.dense.node import Dense, FeedForward
from cflow.errors import require
from cflow.text.corpus import Text
from cflow.training.data import batches
from cflow.training.loop import Trainer
from cflow.training.objectives import ForwardPass
from cflow.training.objectives.cross_entropy import cross_entropy
from cflow.training.optimiser import adam
from cflow.training.weights import module_of, weights_of
from cflow.weights.model import Model
from cflow.weights.sources import Arrays, Progress

_SOFTNESS = 0.1  # of the step that stands for "fires", so that it has a gradient
_RATE = 3e-4  # at 1e-3, tuning harms a shipped checkpoint even without a penalty


def binary_entropy(p: Tensor) -> Tensor:
    """The entropy of an event of probability `p`, in bits."""
    p = p.clamp(1e-6, 1 - 1e-6)
    return -(p * p.log2() + (1 - p) * (1 - p).log2())


def tune_firing(
    model: Model, text: Text, weight: float, steps: int, progress: Progress | None = None
) -> Model:
    require("dense_delay" in model.spec.graph.knobs, f"{model.spec.name} has no dense FFN.")
    module = module_of(model)
    entropies = []

    def watch(node: FeedForward, values: Tensor, _: Tensor) -> None:
        if isinstance(node, Dense):
            entropies.append(binary_entropy((values / _SOFTNESS).sigmoid().mean((0, 1))).mean())

    def penalty(_: ForwardPass) -> Tensor:
        mean = torch.stack(entropies).mean()
        entropies.clear()
        return weight * mean

    module.observer = watch
    trainer = Trainer(module, [cross_entropy, penalty], adam(module.parameters(), _RATE, steps))
    trainer.run(batches(model, text, steps), progress)
    return Model(model.spec, Arrays(weights_of(module)), model.tokenizer, model.card)


@torch.no_grad()
def firing_trace(model: Model, text: Text, windows: int = 8) -> np.ndarray:
    """Whether each unit of each dense FFN fired, as [token, unit]."""
    module = module_of(model)
    layers = []
    module.observer = lambda node, values, _: (
        layers.append(values.flatten(0, 1) > 0) if isinstance(node, Dense) else None
    )
    module(batches(model, text, 1, batch=windows)[0][:, :-1])
    return torch.cat(layers, dim=1).numpy()


def mean_entropy(trace: np.ndarray) -> float:
    return float(binary_entropy(torch.from_numpy(trace.mean(axis=0))).mean())


def mispredictions(trace: np.ndarray) -> np.ndarray:
    """For each token, the share of units whose branch is guessed wrong. Each unit has a two-bit
    saturating counter of its own, which is the best case."""
    counters = np.ones(trace.shape[1], np.int8)
    wrong = []
    for fired in trace:
        wrong.append(np.mean((counters >= 2) != fired))
        counters = np.clip(counters + np.where(fired, 1, -1), 0, 3)
    return np.array(wrong)
