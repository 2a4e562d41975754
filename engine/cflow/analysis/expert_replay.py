"""Playing a routing through an expert cache, with any policy or with Belady's optimum.

The rules are the engine's. The experts that a token chooses in one bank are a *request*, and are
held together, so none of them can evict another. Each miss takes a frame, unless all are held.

`ExpertCache` does the same for the engine, one read at a time. Here the whole routing is known, so
the policy scores it once, and a compiled loop then tries each size of cache.
"""

import heapq
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from cflow.analysis.lru import Longs
from cflow.runtime.disk.policies import OPTIMAL, ExpertScorer, Key, Policy, check_policy
from cflow.simd.jit import jitted

Scores = NDArray[np.float64]  # one for each use


class ExpertReplay:
    """A routing as one list of uses. The first `warm_up` tokens only fill the cache."""

    def __init__(self, routings: Sequence[Mapping[str, Sequence[int]]], warm_up: int) -> None:
        self._uses: list[tuple[Key, int]] = []  # each with its time
        starts = [0]  # where each request begins, and where the last one ends
        for time, routing in enumerate(routings, 1):
            if time == warm_up + 1:
                self._first_counted = len(self._uses)
            for bank, experts in routing.items():
                self._uses += [((bank, expert), time) for expert in dict.fromkeys(experts)]
                starts.append(len(self._uses))
        numbers: dict[Key, int] = {}  # across all the banks
        numbered = [numbers.setdefault(key, len(numbers)) for key, _ in self._uses]
        self._experts, self._starts = np.array(numbered, np.int64), np.array(starts, np.int64)
        self._built_in_scores: dict[str, Scores] = {}

    def hit_rates(self, sizes: Sequence[int], policy: Policy) -> list[float]:
        """The hit rate of a cache of each of these numbers of frames."""
        scores = self._scores(check_policy("policy", policy, knows_future=True))
        if policy == OPTIMAL:
            # Belady's rule is proven only if a request fits in the cache. For a smaller cache, the
            # optimum of one that just fits is still a bound. With one top-k for all, both are 0.
            largest_request = int(np.diff(self._starts).max())
            sizes = [frames and max(frames, largest_request) for frames in sizes]
        hits = (_hits(self._experts, self._starts, scores, frames) for frames in sizes)
        return [float(hit[self._first_counted :].mean()) for hit in hits]

    def _scores(self, policy: Policy) -> Scores:
        if not isinstance(policy, str):  # a user's function may give other scores next time
            return self._scores_by(policy)
        if policy not in self._built_in_scores:
            scores = self._optimal_scores() if policy == OPTIMAL else self._scores_by(policy)
            self._built_in_scores[policy] = scores
        return self._built_in_scores[policy]

    def _scores_by(self, policy: Policy) -> Scores:
        score = ExpertScorer(policy).score
        return np.array([score(key, time) for key, time in self._uses])

    def _optimal_scores(self) -> Scores:
        """Belady's rule: the farther away an expert's next use is, the lower is its score.

        A miss during the warm-up is free, so an expert is not worth keeping for such a use.
        Otherwise a policy that filled the cache for the counted tokens could beat this one.
        """
        order = np.argsort(self._experts, kind="stable")  # each expert's uses, one after another
        use, following = order[:-1], order[1:]
        pays = (self._experts[use] == self._experts[following]) & (following >= self._first_counted)
        scores = np.full(len(order), -np.inf)
        scores[use[pays]] = -following[pays]
        return scores


@jitted
def _hits(experts: Longs, starts: Longs, scores: Scores, frames: int) -> NDArray[np.bool_]:
    """Whether each use finds its expert in a cache that starts empty."""
    hit = np.zeros(len(experts), np.bool_)
    cached = np.zeros(experts.max() + 1, np.bool_)
    latest_use = np.zeros(len(cached), np.int64)
    heap = [(0.0, 0) for _ in range(0)]  # of (score, use). Numba needs to be shown that type
    empty_frames = frames
    for request in range(len(starts) - 1):
        uses = range(starts[request], starts[request + 1])
        for use in uses:  # this makes their entries in the heap old, which holds these experts
            hit[use], latest_use[experts[use]] = cached[experts[use]], use
        for use in uses:
            while not hit[use] and not empty_frames and heap:
                _, lowest = heapq.heappop(heap)
                if latest_use[experts[lowest]] == lowest:
                    cached[experts[lowest]] = False
                    empty_frames += 1
            if not hit[use] and empty_frames:
                cached[experts[use]] = True
                empty_frames -= 1
        for use in uses:
            if cached[experts[use]]:
                heapq.heappush(heap, (scores[use], use))
    return hit
