"""The usual way to prune with data, and so the control for the gates.

A channel adds its activation times its column of the down projection to the residual stream. The
size of that product ranks the channels, as in Wanda (Sun and others, 2023). Once the least have
been removed, a factor for each of the others is trained, so that they can make up for the loss.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from cflow.blocks.dense.node import FeedForward
from cflow.text.corpus import Text
from cflow.training.data import batches
from cflow.training.loop import Trainer
from cflow.training.module import GraphModule
from cflow.training.objectives.cross_entropy import cross_entropy
from cflow.training.objectives.gates import BATCH
from cflow.training.optimiser import adam
from cflow.training.weights import module_of
from cflow.weights.model import Model
from cflow.weights.sources import Progress

ByChannel = dict[str, np.ndarray]  # by the name of a node's weights: a value for each channel
_RATE = 0.05


def rank_and_rescale(
    model: Model,
    text: Text,
    choose: Callable[[ByChannel], ByChannel],
    steps: int,
    progress: Progress | None,
) -> ByChannel:
    """A factor for each channel, 0 if `choose`, given their importance, does not keep it.

    It reads the very batches that the gates would: a sixth to rank, and the rest to train.
    """
    module = module_of(model).requires_grad_(False)
    all_batches = batches(model, text, steps, batch=BATCH)
    ranking = max(1, steps // 6)
    kept = choose(importance(module, all_batches[:ranking]))
    masks = {name: torch.from_numpy(mask) for name, mask in kept.items()}
    # Training the logarithm keeps a factor above 0.
    logs = {name: torch.zeros(len(mask), requires_grad=True) for name, mask in masks.items()}

    def factors(name: str) -> Tensor:
        return logs[name].exp() * masks[name]

    module.observer = lambda node, *_: factors(node.weights)
    update = adam(logs.values(), _RATE, steps - ranking)
    Trainer(module, [cross_entropy], update).run(all_batches[ranking:], progress)
    return {name: factors(name).detach().numpy() for name in logs}


@torch.no_grad()
def importance(module: GraphModule, some_batches: list[Tensor]) -> ByChannel:
    """The norm of a channel's activations times that of its outgoing weights, against the mean
    of its layer."""
    squares: dict[str, Tensor] = {}
    outgoing: dict[str, str] = {}

    def add_squares(node: FeedForward, _: Tensor, activations: Tensor) -> None:
        total = activations.square().flatten(0, -2).sum(0)
        squares[node.weights] = squares.get(node.weights, 0) + total
        outgoing[node.weights] = node.tensors()["down"].name

    module.observer = add_squares
    for ids in some_batches:
        module(ids[:, :-1])
    weights = module.named_weights()
    scores = {}
    for name, total in squares.items():
        norms = weights[outgoing[name]].norm(dim=-2).reshape(-1, len(total))  # [expert, channel]
        sizes = total.sqrt() * norms.mean(0)
        scores[name] = (sizes / sizes.mean()).numpy()
    return scores
