"""Which experts stay in RAM from one token to the next, when the rest are on the disk.

The cache is one pool of frames for all layers, and a frame holds one expert. When it is full, the
expert that has been chosen least often makes room. A use counts half as much for every 32 tokens
that have passed, so the cache follows a change of topic. Evicting the least recently used expert
(LRU) does worse: layers take turns, so the oldest expert is often the next to be needed.

This file is only the policy. It has no memory and no threads, so a routing can be replayed on it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from cflow.plan.plan import Plan
from cflow.weights.layout import Layout

Key = tuple[str, int]  # a bank's name, and an expert's number in it
HALF_LIFE_TOKENS = 32


class ExpertCache:
    """A record of which expert each frame holds, and of how much each expert is used."""

    def __init__(self, frames: int) -> None:
        self.frame_of: dict[Key, int] = {}
        self._keys: list[Key | None] = [None] * frames
        # Instead of old uses shrinking, new ones grow: a use at time t counts 2^(t / half-life).
        # An expert's score is the log2 of the sum, which cannot overflow.
        self._now = 0.0
        self._scores: dict[Key, float] = {}  # also of experts that have been evicted
        self._frame_scores = np.full(frames, -math.inf)
        self._holds = np.zeros(frames, np.int64)  # a frame that is held cannot be given away
        self._held_by: dict[Hashable, list[int]] = defaultdict(list)

    def advance(self, tokens: int) -> None:
        self._now += tokens / HALF_LIFE_TOKENS

    def use(self, key: Key, tokens: int = 1) -> int | None:
        """Count that so many tokens chose the expert. Returns its frame, if it has one."""
        if not self._keys:
            return None
        earlier = 2.0 ** (self._scores.get(key, -math.inf) - self._now)
        self._scores[key] = score = self._now + math.log2(earlier + tokens)
        frame = self.frame_of.get(key)
        if frame is not None:
            self._frame_scores[frame] = score
        return frame

    def admit(self, key: Key) -> int | None:
        """Give the expert an empty frame, or else the least used one's. None if all are held."""
        if not self._keys:
            return None
        frame = int(np.where(self._holds, math.inf, self._frame_scores).argmin())
        if self._holds[frame]:
            return None
        if evicted := self._keys[frame]:
            del self.frame_of[evicted]
        self._keys[frame], self.frame_of[key] = key, frame
        self._frame_scores[frame] = self._scores.get(key, -1.0)  # one use scores at least 0
        return frame

    def evict(self, key: Key) -> None:
        if (frame := self.frame_of.pop(key, None)) is not None:
            self._keys[frame], self._frame_scores[frame] = None, -math.inf

    def hold(self, holder: Hashable, frame: int) -> None:
        self._holds[frame] += 1
        self._held_by[holder].append(frame)

    def release(self, holder: Hashable) -> None:
        for frame in self._held_by.pop(holder, ()):
            self._holds[frame] -= 1

    def release_all(self, *, but: Hashable = None) -> None:
        for holder in self._held_by.keys() - {but}:
            self.release(holder)


def replay(routings: Iterable[Mapping[str, Sequence[int]]], frames: int) -> list[tuple[int, int]]:
    """Each token's (hits, misses) in a cache that starts empty, given its experts in each bank."""
    cache, counts = ExpertCache(frames), []
    for routing in routings:
        cache.advance(1)
        hits = misses = 0
        for bank, experts in routing.items():
            found = {(bank, expert): cache.use((bank, expert)) for expert in experts}
            # Hits are held first, so that no miss of this layer takes their frames.
            for key, frame in sorted(found.items(), key=lambda item: item[1] is None):
                hits, misses = hits + (frame is not None), misses + (frame is None)
                if (frame := cache.admit(key) if frame is None else frame) is not None:
                    cache.hold(bank, frame)
            cache.release(bank)
        counts.append((hits, misses))
    return counts


def frame_bytes(layout: Layout) -> int:
    return max((bank.record_bytes for bank in layout.banks.values()), default=0)


def frames_for(plan: Plan) -> int:
    """The cache's size for an engine that decodes with this plan. Guesses need somewhere to go, so
    with lookahead there is a small cache even if none was asked for."""
    layout, options = plan.layout, plan.options
    if not layout.banks:
        return 0
    experts = sum(len(bank.offsets) for bank in layout.banks.values())
    affordable = options.expert_cache_bytes // frame_bytes(layout)
    return min(experts, max(affordable, frames_in_use(plan) if options.lookahead else 0))


def frames_in_use(plan: Plan) -> int:
    """The most experts that a step holds at once: those that it runs, and those that it guesses."""
    needed: dict[int, int] = {}  # by the buffer that they would be read into
    guessed: Counter[str] = Counter()
    for task in plan.tasks:
        if task.fetch and task.guess:
            guessed[task.fetch.bank] += task.fetch.count
        elif task.fetch and task.fetch.assignments:
            needed[task.fetch.target] = task.fetch.count
    return sum(needed.values()) + plan.options.lookahead * max(guessed.values(), default=0)
