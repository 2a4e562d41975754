"""Routed experts: y = Σ share[e] * FFN_e(x), over the top_k experts that the router chooses."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from cflow.blocks.dense.node import FeedForward
from cflow.errors import check_int
from cflow.model.maths import Floats, Weights, linear, softmax
from cflow.model.nodes import Size, Tensor
from cflow.model.versions import added_later

if TYPE_CHECKING:
    from cflow.model.hyperparameters import Hyperparameters
    from cflow.weights.layout import Entry


@dataclass(frozen=True, kw_only=True)
class Experts(FeedForward):
    """The sum of p[e] * FeedForward_e(x) over the top_k of p = softmax(router x).

    Two nodes with the same weights can divide the chosen experts between them, so that some are
    added later than others. Each then runs `top_k` of them, and counts the other node's as
    `stronger` or `weaker`.
    """

    experts: Size
    top_k: int
    renormalise: bool  # whether the chosen p are scaled to add up to 1
    stronger: int = added_later(0)  # chosen experts that rank above this node's
    weaker: int = added_later(0)  # and below them

    kind, title, purpose = "experts", "experts", "a few small FFNs, of many"
    knobs, delay_knob = ("expert_delay", "top_k", "on_time_experts", "routing"), "expert_delay"
    is_routed = True
    file_stage = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int(f"top_k of {self.name!r}", self.top_k, 1, self.experts, "the number of experts")
        check_int(f"stronger of {self.name!r}", self.stronger, 0, self.experts - self.top_k)
        spare = self.experts - self.top_k - self.stronger
        check_int(f"weaker of {self.name!r}", self.weaker, 0, spare)

    @classmethod
    def defaults(cls, spec: Hyperparameters, layer: int, given: dict[str, Any]) -> dict[str, Any]:
        return {"hidden": spec.expert_width}

    def apply(self, w: Weights, x: Floats) -> Floats:
        scores = linear(w, "router", x)  # [position, expert]
        ranking = np.argsort(-scores, kind="stable")[:, : self.chosen]  # the strongest first
        shares = np.take_along_axis(softmax(scores), ranking, axis=1)
        if self.renormalise:
            shares /= shares.sum(axis=1, keepdims=True)
        own = slice(self.stronger, self.stronger + self.top_k)
        ranking, shares = ranking[:, own], shares[:, own]

        y = np.zeros((len(x), self.width), np.float32)
        for expert in np.unique(ranking):
            positions, ranks = np.nonzero(ranking == expert)
            its_weights = {role: w[role][expert] for role in self._projections()}
            result = super().apply(its_weights, x[positions])
            y[positions] += shares[positions, ranks, None] * result
        return y

    @property
    def chosen(self) -> int:
        """How many experts the router chooses in all."""
        return self.stronger + self.top_k + self.weaker

    def tensors(self) -> dict[str, Tensor]:
        router = Tensor(f"{self.weights}.router", (self.experts, self.input_width), "router")
        return super().tensors() | {"router": router} | self._projections()

    def _matrix(self, role: str, shape: tuple[int, int]) -> Tensor:
        return Tensor(f"{self.weights}.{role}", shape, "matrix", self.experts, feed_forward=True)

    def readers(self) -> list[Tensor]:
        return [self.tensors()["router"], *super().readers()]

    def weight_bytes(self, entries: Iterable[Entry]) -> int:
        """A token reads the norm, the router and top_k experts."""
        return sum(e.size_bytes * (self.top_k if e.fused.experts else 1) for e in entries)

    @property
    def paper_weights(self) -> int:
        return self.top_k * super().paper_weights

    @property
    def lane(self) -> str:
        return "late experts" if self.stronger else "experts"

    def summary(self) -> str:
        which = f"{self.top_k} of {self.experts} experts"
        if self.chosen > self.top_k:
            rank = "weakest" if self.stronger else "strongest"
            which = f"the {rank} {self.top_k} of {self.chosen} chosen"
        return f"{which}, each {super().summary()}"
