"""The update rule: Muon for the blocks' matrices, Adam for everything else.

Muon (Jordan et al., 2024) replaces a matrix's momentum by the nearest orthogonal matrix, so that
rare directions are learnt as fast as common ones. On a budget of minutes it gets much further
than Adam alone. torch's own Muon cannot take a bank of experts, which has three dimensions.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from cflow.blocks.embedding.node import Embedding
from cflow.blocks.head.node import Head
from cflow.training.module import GraphModule

MOMENTUM = 0.9
SQUARES_DECAY = 0.99
WEIGHT_DECAY = 0.1
WARM_UP, DECAY = 0.03, 0.6  # shares of the run
Update = Callable[[int], None]  # given the step's number, it applies the gradients and clears them


def rate_factor(step: int, steps: int) -> float:
    """The share of the learning rate at a step. It rises linearly, holds at 1, then falls linearly
    to nearly 0."""
    return min((step + 1) / max(WARM_UP * steps, 1), 1.0, (steps - step) / (DECAY * steps))


def adam(weights: Iterable[Tensor], rate: float, steps: int | None = None) -> Update:
    """Plain Adam, for short runs that keep no checkpoint. Given the run's `steps`, its rate follows
    `rate_factor`. Otherwise it is constant."""
    optimiser = torch.optim.Adam(weights, lr=rate)

    def update(step: int) -> None:
        if steps:
            optimiser.param_groups[0]["lr"] = rate * rate_factor(step, steps)
        optimiser.step()
        optimiser.zero_grad()

    return update


class Optimiser:
    """Muon and Adam together. Its whole state is `state`, a flat dict of tensors, so that a
    checkpoint resumes exactly.

    Frozen weights, which ask for no gradient, have no state.
    """

    def __init__(self, module: GraphModule, weight_decay: float) -> None:
        graph = module.graph
        tables = {node.table for node in graph.nodes if isinstance(node, Embedding | Head)}
        self.weight_decay = weight_decay
        self.weights = {n: w for n, w in module.named_weights().items() if w.requires_grad}
        self.matrices = {n for n, t in graph.tensors.items() if t.kind == "matrix"} - tables
        self.state: dict[str, Tensor] = {}
        for name, weight in self.weights.items():
            self.state[f"mean/{name}"] = torch.zeros_like(weight)
            if name not in self.matrices:
                self.state[f"square/{name}"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, rate: float, step: int) -> None:
        for name, weight in self.weights.items():
            gradient, weight.grad = weight.grad, None
            assert gradient is not None
            mean = self.state[f"mean/{name}"].lerp_(gradient, 1 - MOMENTUM)
            if name in self.matrices:
                rows, columns = weight.shape[-2:]
                update = _orthogonalise(gradient.lerp(mean, MOMENTUM))
                weight.mul_(1 - rate * self.weight_decay)
                weight.sub_(update, alpha=rate * max(1, rows / columns) ** 0.5)
            else:
                square = self.state[f"square/{name}"].lerp_(gradient.square(), 1 - SQUARES_DECAY)
                spread = (square / (1 - SQUARES_DECAY ** (step + 1))).sqrt_().add_(1e-10)
                weight.addcdiv_(mean, spread, value=-0.5 * rate / (1 - MOMENTUM ** (step + 1)))


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which push every singular value towards 1."""
    tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if tall else matrix
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x.mT if tall else x
