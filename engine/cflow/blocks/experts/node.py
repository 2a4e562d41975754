"""Routed experts: y = Σ share[e] * FFN_e(x), over the top_k experts that the router chooses."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from cflow.blocks.dense.node import FeedForward
from cflow.errors import check_int
from cflow.fields import Share
from cflow.model.maths import Floats, Weights, linear, rms_norm, sigmoid, softmax
from cflow.model.nodes import Scale, Size, Tensor
from cflow.model.versions import added_later

if TYPE_CHECKING:
    from cflow.model.hyperparameters import Hyperparameters
    from cflow.weights.layout import Entry

# With a `cache_bias`, a use of an expert counts half as much for every 32 tokens that have passed,
# as it does in the engine's expert cache. FADING[n] is what it counts after n more tokens.
HALF_LIFE_TOKENS = 32
REMEMBERED_POSITIONS = 8 * HALF_LIFE_TOKENS
FADING = np.rint(2 ** (16 - np.arange(REMEMBERED_POSITIONS) / HALF_LIFE_TOKENS)).astype(np.int32)


@dataclass(frozen=True, kw_only=True)
class Experts(FeedForward):
    """The sum of p[e] * FeedForward_e(x) over the top_k of p = softmax(router x).

    Families vary this in a few ways, each of which is a field:

        scores = router x + router_bias        with `router_norm`, x is normalised apart for this
        p      = softmax(scores), or sigmoid(scores)
        chosen = the top_k of p. A `choice_bias` is added for the choice alone
        share  = p / (Σ of the chosen p) * expert_scales * routed_scale

    Two nodes with the same weights can divide the chosen experts between them, so that some are
    added later than others. Each then runs `top_k` of them, and counts the other node's as
    `stronger` or `weaker`.

    With a `cache_bias` the router prefers the experts that the tokens before have used most, since
    an expert cache is likely to hold those. It never looks into the real cache, whose contents
    depend on its size and on timing. The bonus is for the choice alone, and changes no share:

        cached = the `cached_experts` with the most uses so far, of which the older count less
        bonus  = cache_bias * (the largest score - the smallest)
        chosen = the strongest few, and then the best by scores + bonus * cached
    """

    experts: Size
    top_k: int
    renormalise: bool  # whether the chosen p are scaled to add up to 1
    stronger: int = added_later(0)  # chosen experts that rank above this node's
    weaker: int = added_later(0)  # and below them
    router_function: Literal["softmax", "sigmoid"] = added_later("softmax")
    router_norm: bool = added_later(False)  # Gemma 4's: an RMS norm, divided by sqrt(input_width)
    router_bias: bool = added_later(False)
    choice_bias: bool = added_later(False)  # added to the sigmoids, or before a softmax
    routed_scale: Scale = added_later(1.0)
    expert_scales: bool = added_later(False)
    expert_bias: bool = added_later(False)  # whether the experts' projections have biases
    norm_of: str | None = added_later(None)  # the `weights` of a block whose norm it shares
    cache_bias: Share = added_later(0.0)
    cached_experts: Size | None = added_later(None)  # None: half of them

    kind, title, purpose = "experts", "experts", "a few small FFNs, of many"
    knobs = "expert_delay", "top_k", "on_time_experts", "routing", "cache_bias", "cached_experts"
    delay_knob = "expert_delay"
    is_routed = True
    file_stage = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int(f"top_k of {self.name!r}", self.top_k, 1, self.experts, "the number of experts")
        check_int(f"stronger of {self.name!r}", self.stronger, 0, self.experts - self.top_k)
        spare = self.experts - self.top_k - self.stronger
        check_int(f"weaker of {self.name!r}", self.weaker, 0, spare)
        if not self.cache_bias:  # then the size means nothing, and must not set two graphs apart
            object.__setattr__(self, "cached_experts", None)
        why = "the number of experts"
        check_int(f"cached_experts of {self.name!r}", self.cache_size, 1, self.experts, why)

    @classmethod
    def defaults(cls, spec: Hyperparameters, layer: int, given: dict[str, Any]) -> dict[str, Any]:
        norm_of = f"dense.{layer}" if spec.shared_expert else None
        return {"hidden": spec.expert_width, "norm_of": norm_of}

    def forward(self, w: Weights, *inputs: Floats) -> Floats:
        if not self.router_norm:
            return super().forward(w, *inputs)
        own = rms_norm(inputs[0], w["router_norm"], self.norm_eps) * self.router_input_scale
        return self.mix(w, self.normalise(w, inputs[0]), linear(w, "router", own))

    def apply(self, w: Weights, x: Floats) -> Floats:
        return self.mix(w, x, linear(w, "router", x))

    def choose(self, w: Weights, scores: Floats) -> NDArray[np.int64]:
        """Each position's experts, the strongest first. A tie goes to the lower index."""
        orders = self._best_first(w, scores)
        ranking = orders[:, : self.chosen].copy()
        if not self.cache_bias:
            return ranking
        for position, (own, order) in enumerate(zip(scores, orders, strict=True)):
            bonus = self.cache_bias * np.ptp(own) * self.cached_after(ranking[:position])
            kept, preferred = order[: self.always_chosen], self._best_first(w, own + bonus)
            chosen = np.concatenate([kept, preferred[~np.isin(preferred, kept)]])[: self.chosen]
            ranking[position] = order[np.isin(order, chosen)]
        return ranking

    def _best_first(self, w: Weights, scores: Floats) -> NDArray[np.int64]:
        priorities = sigmoid(scores) if self.is_sigmoid else scores  # a softmax keeps the order
        if self.choice_bias:
            priorities = priorities + w["choice_bias"]
        return np.argsort(-priorities, kind="stable")

    def cached_after(self, history: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which experts count as cached after these choices, which are [position, rank]. Experts
        that tie for the last place are all left out, and so are those that were never used."""
        latest = history[::-1][:REMEMBERED_POSITIONS]
        uses = np.zeros(self.experts + 1, np.int64)  # the extra one is never used
        np.add.at(uses, latest, FADING[: len(latest), None])
        return np.greater(uses[:-1], np.sort(uses)[-1 - self.cache_size])

    def shares(self, w: Weights, scores: Floats, ranking: NDArray[np.int64]) -> Floats:
        """The weight of each chosen expert in the sum."""
        p = sigmoid(scores) if self.is_sigmoid else softmax(scores)
        shares = np.take_along_axis(p, ranking, axis=1)
        if self.renormalise:
            shares /= shares.sum(axis=1, keepdims=True) + self.divisor_eps
        if self.expert_scales:
            shares *= w["expert_scales"][ranking]
        return shares * self.routed_scale

    def mix(self, w: Weights, x: Floats, scores: Floats) -> Floats:
        """The output, given the router's scores as [position, expert]."""
        ranking = self.choose(w, scores)
        own = slice(self.stronger, self.stronger + self.top_k)
        ranking, shares = ranking[:, own], self.shares(w, scores, ranking)[:, own]

        y = np.zeros((len(x), self.width), np.float32)
        for expert in np.unique(ranking):
            positions, ranks = np.nonzero(ranking == expert)
            its_weights = {role: w[role][expert] for role in self.expert_tensors()}
            result = super().apply(its_weights, x[positions])
            y[positions] += shares[positions, ranks, None] * result
        return y

    @property
    def is_sigmoid(self) -> bool:
        return self.router_function == "sigmoid"

    @property
    def divisor_eps(self) -> float:
        """What renormalising adds to its divisor. Sigmoids may all be 0, but a softmax may not."""
        return 1e-6 if self.is_sigmoid else 0.0

    @property
    def router_input_scale(self) -> float:
        """The factor that follows the router's own norm."""
        return 1 / math.sqrt(self.input_width)

    @property
    def chosen(self) -> int:
        """How many experts the router chooses in all."""
        return self.stronger + self.top_k + self.weaker

    @property
    def cache_size(self) -> int:
        """How many experts count as cached."""
        return self.cached_experts or max(self.experts // 2, 1)

    @property
    def always_chosen(self) -> int:
        """How many of the strongest are chosen whatever is cached: two, but at most half."""
        return min(2, self.chosen // 2)

    @property
    def keeps_state(self) -> bool:
        return bool(self.cache_bias)

    def state_bytes(self, context: int, value_bytes: int = 0) -> int:
        """A biased router keeps the experts that it chose at each position, as int32."""
        return 4 * self.chosen * context if self.keeps_state else 0

    def tensors(self) -> dict[str, Tensor]:
        tensors = super().tensors()
        if self.norm_of:
            for role, tensor in tensors.items():
                tensors[role] = replace(tensor, name=f"{self.norm_of}.{role}")
        if self.router_norm:
            tensors |= self._vector("router_norm", self.input_width, "gain")
        tensors |= self._router("router", self.experts)
        if self.router_bias:
            tensors |= self._vector("router_bias", self.experts, "bias")
        if self.choice_bias:
            tensors |= self._vector("choice_bias", self.experts, "bias")
        if self.expert_scales:
            tensors |= self._vector("expert_scales", self.experts, "gain")
        return tensors | self.expert_tensors()

    def expert_tensors(self) -> dict[str, Tensor]:
        """The tensors of which each expert has its own. They make up its record."""
        projections = self._projections(bias=self.expert_bias)
        return {role: replace(t, experts=self.experts) for role, t in projections.items()}

    def readers(self) -> list[Tensor]:
        router = [] if self.router_norm else [self.tensors()["router"]]
        return [*router, *super().readers()]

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
        if self.cache_bias:
            which += f", with a bias of {self.cache_bias:g} for {self.cache_size} cached ones"
        return f"{which}, each {super().summary()}"
