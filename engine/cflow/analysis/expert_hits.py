"""How often an expert cache holds the expert that a router chooses.

If routers chose at random, a cache of a share s of the experts could hit s of the time at best;
the engine's policy hits a few points less. That is called uniform routing. Trained routers have
favourites, and neighbouring tokens choose alike, so a real routing usually hits more. `ExpertHits`
replays one through an eviction policy.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from cflow.analysis.expert_replay import ExpertReplay
from cflow.errors import check_int, check_number, require
from cflow.host.units import size_text
from cflow.model.graph import Graph
from cflow.runtime.disk.expert_cache import frame_bytes
from cflow.runtime.disk.policies import DEFAULT_POLICY, Policy
from cflow.weights.model import Model

Choices = Mapping[str, Sequence[int]]  # one token's experts, by node
USUAL_SHARES = tuple(eighths / 8 for eighths in range(9))


class CachePoint(NamedTuple):
    """One size of expert cache, and its hit rate."""

    cache_bytes: int
    share: float  # of all the experts. It is also the hit rate under uniform routing
    hit_rate: float


@dataclass(frozen=True, kw_only=True)
class ExpertHits:
    """A real routing, and the hit rate that it would have in a cache of any size. The routing is
    measured, and the hit rates are simulated."""

    model: str
    routings: tuple[dict[str, list[int]], ...]  # for each token, its experts by bank
    banks: dict[str, int]  # how many experts each has
    frame_bytes: int  # what the cache takes for one expert
    warm_up: int  # so many tokens only fill the cache, and are not counted

    @classmethod
    def of(
        cls, model: Model, choices: Sequence[Choices], *, warm_up: int | None = None
    ) -> "ExpertHits":
        """The hits of these choices. A cache starts empty, so by default the first half of the
        tokens is not counted."""
        graph = model.spec.graph
        require(graph.has_experts, f"{model.spec.name} has no experts, so none can be cached.")
        require(choices, "A hit rate needs the experts of at least one token.")
        warm_up = len(choices) // 2 if warm_up is None else warm_up
        return cls(
            model=model.spec.name,
            routings=tuple(_by_bank(graph, token) for token in choices),
            banks=bank_sizes(graph),
            frame_bytes=frame_bytes(model.layout()),
            warm_up=check_int("warm_up", warm_up, 0, len(choices) - 1, "a token must be left"),
        )

    @property
    def expert_bytes(self) -> int:
        """The size of a cache that holds every expert."""
        return sum(self.banks.values()) * self.frame_bytes

    @property
    def counted_tokens(self) -> int:
        return len(self.routings) - self.warm_up

    def hit_rate(self, cache_bytes: float, *, policy: Policy = DEFAULT_POLICY) -> float:
        """The hit rate of an Engine with this `expert_cache_bytes` and `expert_cache_policy`.

        `policy` may also be "optimal", which knows the future, and which no policy can beat.
        """
        size_bytes = int(check_number("cache_bytes", cache_bytes, 0, 2.0**60))
        return self.hit_rate_of_frames(size_bytes // self.frame_bytes, policy=policy)

    def hit_rate_of_frames(self, frames: int, *, policy: Policy = DEFAULT_POLICY) -> float:
        return self._replay.hit_rates([frames], policy)[0]

    def curve(
        self, shares: Iterable[float] = USUAL_SHARES, *, policy: Policy = DEFAULT_POLICY
    ) -> list[CachePoint]:
        """The hit rate of a cache that holds each of these shares of the experts."""
        experts = sum(self.banks.values())
        sizes = [round(experts * check_number("A share", share, 0, 1)) for share in shares]
        return [
            CachePoint(frames * self.frame_bytes, frames / experts, hit_rate)
            for frames, hit_rate in zip(sizes, self._replay.hit_rates(sizes, policy), strict=True)
        ]

    @cached_property
    def _replay(self) -> ExpertReplay:
        return ExpertReplay(self.routings, self.warm_up)

    def __repr__(self) -> str:
        columns = "{:>12}{:>16}{:>10}"
        rows = (
            columns.format(size_text(size_bytes), f"{share:.0%}", f"{hit_rate:.0%}")
            for size_bytes, share, hit_rate in self.curve()
        )
        title = (
            f"The expert cache of {self.model}, simulated on the measured routing of "
            f"{self.counted_tokens:,} tokens, after {self.warm_up:,} that filled it:"
        )
        return "\n".join([title, columns.format("cache", "of the experts", "hit rate"), *rows])


def bank_sizes(graph: Graph) -> dict[str, int]:
    """The number of experts in each bank. A layout would also count layers that are left out."""
    return {node.weights: node.experts for node in graph.routed_nodes}


def _by_bank(graph: Graph, choices: Choices) -> dict[str, list[int]]:
    """A token's experts by bank, as the cache knows them. Several nodes may share a bank."""
    banks: dict[str, list[int]] = {}
    for node in graph.routed_nodes:
        require(node.name in choices, f"The routing does not say what {node.name!r} chose.")
        banks.setdefault(node.weights, []).extend(choices[node.name])
    return banks
