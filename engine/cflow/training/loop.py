"""The training loop. Training, fine-tuning, distilling and pruning all run this one.

They differ in their objectives, which are the terms of the loss, and in their update rule.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cflow.errors import require
from cflow.training.module import GraphModule
from cflow.training.objectives import ForwardPass, Objective
from cflow.training.optimiser import Update
from cflow.training.team import ALONE, Team
from cflow.weights.sources import Progress


class Trainer:
    """The loop that minimises the sum of `objectives`. The first is the one that is reported as the
    loss."""

    def __init__(
        self,
        module: GraphModule,
        objectives: Sequence[Objective],
        update: Update,
        *,
        team: Team = ALONE,
        clip_norm: float = math.inf,
        mixed_precision: bool = False,
        remedy: str = "Check that the weights are not damaged.",  # if the loss becomes NaN
    ) -> None:
        self.module = module
        self.objectives = objectives
        self.update = update
        self.team = team
        self.clip_norm = clip_norm
        self.mixed_precision = mixed_precision
        self.remedy = remedy
        self._shared: Any = module  # in a team, it averages the gradients of all processes
        if team.size > 1:
            self._shared = torch.nn.parallel.DistributedDataParallel(module)

    def steps(self, batches: Iterable[Tensor], first_step: int = 0) -> Iterator[float]:
        """Take one step for each batch of ids [batch, time + 1], and yield its loss."""
        team = self.team
        for step, ids in enumerate(batches, first_step):
            loss, *others = self._terms(self._shared, self.objectives, ids[team.rank :: team.size])
            total = sum(others, loss)
            total.backward()
            norm = torch.nn.utils.clip_grad_norm_(self.module.parameters(), self.clip_norm)
            means = team.mean(loss.item(), total.item(), norm.item())
            require(
                math.isfinite(sum(means)),
                f"The loss became NaN at step {step + 1}: training has diverged. {self.remedy}",
            )
            with self._precision():
                self.update(step)
            yield means[0]

    def run(self, batches: Sequence[Tensor], progress: Progress | None) -> None:
        for done, _ in enumerate(self.steps(batches), 1):
            if progress:
                progress(done, len(batches))

    @torch.no_grad()
    def loss(self, ids: Tensor) -> float:
        """The loss on a batch, without learning from it."""
        return self._terms(self.module, self.objectives[:1], ids)[0].item()

    def _terms(self, module: Any, objectives: Sequence[Objective], ids: Tensor) -> list[Tensor]:
        ids = ids.to(self.team.device)
        inputs, targets = ids[:, :-1], ids[:, 1:]
        with self._precision():
            logits, imbalance = module(inputs)
            forward = ForwardPass(inputs, targets, logits.float(), imbalance)
            return [objective(forward) for objective in objectives]

    def _precision(self) -> torch.autocast:
        """The context in which a step computes. Mixed precision multiplies in bfloat16 where the
        hardware can. Weights stay float32."""
        device = self.team.device.type
        if device == "cuda":
            native = torch.cuda.is_bf16_supported()
        else:
            native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
        return torch.autocast(device, torch.bfloat16, self.mixed_precision and native)
