"""Eviction policies, which decide which expert leaves a full cache.

A policy is a function that is called at each use of an expert, and returns that expert's score.
The cached expert with the lowest score is evicted, and of equal ones the least recently used.

A score stays as it is until the expert's next use. So the cache can keep its experts in a heap,
and neither a use nor an eviction has to look at all of them. A policy is not told what is cached,
so the scores of a routing are the same for every size of cache, and a replay computes them once.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from cflow.blocks.experts.node import HALF_LIFE_TOKENS
from cflow.errors import CflowError, brief, check_choice, require

Key = tuple[str, int]  # a bank's name, and an expert's number in it
_NUMBERS = float, int, Real, np.bool_  # the test for Real is slow, so the usual types come first


class Use(NamedTuple):
    """What a policy is told when a router has chosen an expert."""

    bank: str  # the name of the layer's experts, such as "experts.3"
    expert: int  # its number in that bank
    time: int  # how many tokens have been read, including those of this step
    tokens: int  # how many of this step's tokens chose it. In decoding, that is 1
    notes: dict[str, Any]  # the policy's own, for this expert. They outlast its eviction


Policy = str | Callable[[Use], float]


def lru(use: Use) -> float:
    """The policy that evicts the least recently used expert. Layers take turns, so the oldest
    expert is often the next to be needed. In a cache below one token's experts, it never hits."""
    return use.time


def lrfu(use: Use) -> float:
    """The policy that evicts the least recently and frequently used expert. It counts uses, and a
    use counts half as much after each half-life, so the cache follows a change of topic."""
    now, notes = use.time / HALF_LIFE_TOKENS, use.notes
    notes["count"] = notes.get("count", 0) * 0.5 ** (now - notes.get("then", now)) + use.tokens
    notes["then"] = now
    # At any later time t, the log2 of the faded count is this score less t. That takes the same
    # amount from every expert, so their order holds without an update.
    return math.log2(notes["count"]) + now


POLICIES = {"lrfu": lrfu, "lru": lru}
DEFAULT_POLICY = "lrfu"
OPTIMAL = "optimal"  # Belady's, which needs the future. It is in analysis/expert_replay.py


def check_policy(name: str, policy: Any, *, knows_future: bool = False) -> Policy:
    """Return `policy` if it is a function or the name of a built-in one."""
    if not callable(policy):
        require(
            knows_future or not (isinstance(policy, str) and policy == OPTIMAL),
            "The optimal policy evicts the expert whose next use is farthest away, and an engine "
            "cannot know what later tokens will choose. For that bound on a text, use "
            "cflow.expert_hits(model, text).hit_rate(cache_bytes, policy='optimal').",
        )
        check_choice(name, policy, [*POLICIES, OPTIMAL] if knows_future else POLICIES)
    checked: Policy = policy
    return checked


class ExpertScorer:
    """A policy with its notes on each expert. Whatever the policy does wrong is a CflowError."""

    def __init__(self, policy: Policy) -> None:
        self._policy = POLICIES[policy] if isinstance(policy, str) else policy
        self._notes: dict[Key, dict[str, Any]] = defaultdict(dict)

    def score(self, key: Key, time: int, tokens: int = 1) -> float:
        use = Use(*key, time, tokens, self._notes[key])
        try:
            answer = self._policy(use)
            score = float(answer) if isinstance(answer, _NUMBERS) else math.nan
        except BaseException as error:  # even sys.exit() must not end the engine's thread
            is_main_thread = threading.current_thread() is threading.main_thread()
            if is_main_thread and isinstance(error, KeyboardInterrupt):
                raise
            raise self._error(use, f"raised {error!r}", "Mend it") from error
        if math.isnan(score):
            raise self._error(use, f"returned {brief(answer)}", "It must return one number")
        return score

    def _error(self, use: Use, what: str, remedy: str) -> CflowError:
        name = getattr(self._policy, "__name__", type(self._policy).__name__)
        return CflowError(
            f"The eviction policy {name} {what} for expert {use.expert} of {use.bank}, at time "
            f"{use.time:,}. {remedy}: a policy takes one use, and gives that expert's score."
        )
