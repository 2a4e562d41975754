"""What the cost model takes for granted about a routing: the hit rate, and how good guesses are.

Without a measured routing, the hit rate of a cache that holds a share s of the experts is a range.

    low end     s, which is the best that any cache can do if routers choose at random
    high end    1 - (1 - s)^p, where p = 1.5 sqrt(experts / top_k)

Trained routers have favourites, and neighbouring tokens choose alike. The high end is a curve that
we drew along the highest hit rates that are reported for them. docs/fit.md sets it beside those.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from cflow.analysis.expert_hits import ExpertHits, bank_sizes
from cflow.errors import check_number, require
from cflow.fields import Share, check_fields
from cflow.model.graph import Graph

Range = tuple[float, float]  # the low end, and the high end
GUESS_RATE = 0.8  # the share of lookahead's reads that is taken to be right, unless one is given


@dataclass(frozen=True)
class HitRates:
    """What the cost model takes for granted, in numbers and in sentences."""

    hit_rate: float = 0.0  # the share of the chosen experts that is found in the cache
    guess_rate: float = GUESS_RATE
    assumptions: tuple[str, ...] = ()
    high_hit_rate: float = 0.0  # if the hit rate is not known, and `hit_rate` is only the low end

    @property
    def hit_rate_range(self) -> Range:
        return self.hit_rate, max(self.hit_rate, self.high_hit_rate)

    @property
    def high_end(self) -> "HitRates":
        return dataclasses.replace(self, hit_rate=self.hit_rate_range[1])


@dataclass(frozen=True)
class Beliefs:
    """What the user knows about a model's routing. None stands for our assumption."""

    hit_rate: float | ExpertHits | None = None
    guess_rate: Share | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if self.hit_rate is not None and not isinstance(self.hit_rate, ExpertHits):
            check_number("hit_rate, unless it comes from cflow.expert_hits,", self.hit_rate, 0, 1)

    def check_model(self, graph: Graph) -> None:
        if isinstance(hits := self.hit_rate, ExpertHits):
            chosen: Counter[str] = Counter()
            for node in graph.routed_nodes:
                chosen[node.weights] += node.top_k
            recorded = {bank: len(experts) for bank, experts in hits.routings[0].items()}
            require(
                hits.banks == bank_sizes(graph) and recorded == chosen,
                f"That routing was measured on {hits.model} with other layers, experts or top_k "
                "than this model has. Call cflow.expert_hits on this model, or give a number.",
            )

    def rates(self, frames: float, experts: float, chosen: float, *, lookahead: bool) -> HitRates:
        """The rates for a cache that holds `frames` of the model's `experts`, of which a token
        needs `chosen`. All three may also be given in bytes."""
        share, given = min(frames / experts, 1.0), self.hit_rate
        low, high, sentences = 0.0, 0.0, []
        if frames:
            if isinstance(given, ExpertHits):
                low = given.hit_rate_of_frames(int(frames))
                basis = f"as simulated on the measured routing of {given.counted_tokens:,} tokens"
            elif given is not None:
                low, basis = float(given), "as was given"
            else:
                low, basis = share, "as it would if routers chose at random"
                high = trained_hit_rate(share, min(chosen / experts, 1.0))
            sentences.append(
                f"The expert cache holds {share:.0%} of the experts. Once it is warm, it is taken "
                f"to hit {low:.0%} of the time, {basis}."
            )
        if high > low:
            sentences.append(
                "That is the low end of the range. Trained routers have favourites, and the high "
                f"end is a hit rate of {high:.0%}. It comes from a curve along the hit rates that "
                "github.com/Helldez/BigMoeOnEdge reports for Qwen3, Gemma 4 and gpt-oss. Neither "
                "end was measured on this model: give hit_rate if you know it."
            )
        guess_rate = GUESS_RATE if self.guess_rate is None else float(self.guess_rate)
        if lookahead:
            source = "which is an assumption" if self.guess_rate is None else "as was given"
            sentences.append(
                f"Lookahead reads only while the disk is idle, and {guess_rate:.0%} of its guesses "
                f"are taken to be right, {source}."
            )
        return HitRates(low, guess_rate, tuple(sentences), high)


def trained_hit_rate(cached_share: float, chosen_share: float) -> float:
    """The high end of the hit rate, if the cache holds one share of the experts and a token needs
    the other. A cache that is smaller than a token's needs cannot hit more than it holds."""
    power = 1.5 / math.sqrt(chosen_share)
    return min(1 - math.pow(1 - cached_share, power), cached_share / chosen_share)


def range_text(ends: Range, as_text: Callable[[float], str]) -> str:
    """A range in words, such as "12% to 53%", or one figure if both ends read the same."""
    return " to ".join(dict.fromkeys(map(as_text, ends)))
