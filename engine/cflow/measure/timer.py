"""The timer of tokens. Every measured speed is tokens over wall time, Python's part included."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cflow.runtime.executor import Executor


class Turn(NamedTuple):
    """One stretch of timed work."""

    tokens: int
    seconds: float

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


def time_tokens(steps: Iterable[int], seconds: float = math.inf) -> Turn:
    """Run `steps` until they end or `seconds` have passed, but at least one of them.

    Taking an item from `steps` must do the work of one step, and give the tokens that it made.
    """
    tokens, spent, started = 0, 0.0, time.perf_counter()
    for count in steps:
        tokens, spent = tokens + count, time.perf_counter() - started
        if spent >= seconds:
            break
    return Turn(tokens, spent)


def decoding(executor: Executor, tokens: Iterable[tuple[int, int]]) -> Iterator[int]:
    """Steps for `time_tokens`, which decode each (token, position)."""
    for token, position in tokens:
        executor.decode(token, position)
        yield 1
