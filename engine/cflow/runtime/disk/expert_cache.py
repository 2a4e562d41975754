"""Which experts stay in RAM from one token to the next, when the rest are on the disk.

The cache is one pool of frames for all layers, and a frame holds one expert. When it is full, the
expert to which the policy has given the lowest score makes room (see `policies.py`). But a frame
that is *held*, because a step is using it or a read is filling it, is never given away. So a policy
decides only how often the cache hits, and cannot change a logit.

This file is only the bookkeeping. The frames' memory and the reads are in `read_queue.py`.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from itertools import count

from cflow.plan.plan import Plan
from cflow.runtime.disk.policies import DEFAULT_POLICY, ExpertScorer, Key, Policy
from cflow.weights.layout import Layout

_Rank = tuple[float, int, Key]  # an expert's score, the number of its latest use, and the expert


class ExpertCache:
    """A record of which expert each frame holds, and of the order in which they would leave."""

    def __init__(self, frames: int, policy: Policy = DEFAULT_POLICY) -> None:
        self.frames = frames
        self.frame_of: dict[Key, int] = {}
        self._keys: list[Key | None] = [None] * frames
        self._empty = list(reversed(range(frames)))
        self._holds = [0] * frames
        self._held_by: dict[Hashable, list[int]] = defaultdict(list)
        self._scorer, self._time, self._uses = ExpertScorer(policy), 0, count()
        self._ranks: dict[Key, _Rank] = {}  # also of experts that have been evicted
        # A heap cannot change an entry. So a new one is added, and the old is skipped when it
        # comes to the top. Even the adding waits until an expert has to be evicted.
        self._heap: list[_Rank] = []
        self._changed: set[int] = set()  # the frames that need a new entry

    def advance(self, tokens: int) -> None:
        self._time += tokens

    def use(self, key: Key, tokens: int = 1) -> int | None:
        """Tell the policy that so many tokens chose the expert. Returns its frame, if any."""
        if not self.frames:
            return None
        self._ranks[key] = self._scorer.score(key, self._time, tokens), next(self._uses), key
        frame = self.frame_of.get(key)
        if frame is not None:
            self._changed.add(frame)
        return frame

    def admit(self, key: Key) -> int | None:
        """Give the expert an empty frame, or else the lowest-ranked one's. None if all are held."""
        frame = self._take_empty()
        if frame is None and (lowest := self._take_lowest()):
            frame = self.frame_of.pop(lowest)
        if frame is not None:
            self._keys[frame], self.frame_of[key] = key, frame
            if key not in self._ranks:  # a guess at an expert that has never been used
                self._ranks[key] = -math.inf, next(self._uses), key
            self._changed.add(frame)
        return frame

    def evict(self, key: Key) -> None:
        if (frame := self.frame_of.pop(key, None)) is not None:
            self._keys[frame] = None
            self._empty.append(frame)

    def hold(self, holder: Hashable, frame: int) -> None:
        self._holds[frame] += 1
        self._held_by[holder].append(frame)

    def release(self, holder: Hashable) -> None:
        for frame in self._held_by.pop(holder, ()):
            self._holds[frame] -= 1
            self._changed.add(frame)

    def release_all(self) -> None:
        for holder in list(self._held_by):
            self.release(holder)

    def _take_empty(self) -> int | None:
        """An empty frame. One whose read was given up may still be held for a while."""
        for place in reversed(range(len(self._empty))):
            if not self._holds[self._empty[place]]:
                return self._empty.pop(place)
        return None

    def _take_lowest(self) -> Key | None:
        """The lowest-ranked expert that is not held. A held one is skipped, and gets a new entry
        once it is released."""
        if len(self._heap) > 4 * self.frames:  # most of its entries are old
            self._heap = sorted(self._ranks[key] for key in self.frame_of)
        for frame in self._changed:
            if not self._holds[frame] and (key := self._keys[frame]):
                heapq.heappush(self._heap, self._ranks[key])
        self._changed.clear()
        while self._heap:
            rank = heapq.heappop(self._heap)
            key = rank[-1]
            is_current = key in self.frame_of and rank is self._ranks[key]
            if is_current and not self._holds[self.frame_of[key]]:
                return key
        return None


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
