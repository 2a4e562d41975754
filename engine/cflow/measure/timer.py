"""The timer of tokens. Every measured speed is tokens over wall time, Python's part included."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cflow.runtime.engine import Engine
from cflow.runtime.executor import Executor

PlacedToken = tuple[int, int]  # a token, and its position in the context


class Lap(NamedTuple):
    """One stretch of timed work."""

    tokens: int
    seconds: float

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


def time_tokens(steps: Iterable[int], seconds: float = math.inf) -> Lap:
    """Run `steps` until they end or `seconds` have passed, but at least one of them.

    Taking an item from `steps` must do the work of one step, and give the tokens that it made.
    """
    tokens, spent, started = 0, 0.0, time.perf_counter()
    for count in steps:
        tokens, spent = tokens + count, time.perf_counter() - started
        if spent >= seconds:
            break
    return Lap(tokens, spent)


def decoding(executor: Executor, tokens: Iterable[PlacedToken]) -> Iterator[int]:
    """Steps for `time_tokens`, each of which decodes one token."""
    for token, position in tokens:
        executor.decode(token, position)
        yield 1


def decode_speed(engine: Engine, tokens: Iterable[PlacedToken], seconds: float = math.inf) -> float:
    """Tokens a second in decoding these, until they end or `seconds` have passed."""
    with engine.take_over() as executor:
        return time_tokens(decoding(executor, tokens), seconds).tokens_per_second


def placed_tokens(windows: Iterable[list[int]]) -> list[PlacedToken]:
    """What is decoded to read a text's windows one token at a time."""
    return [(token, position) for ids in windows for position, token in enumerate(ids[:-1])]
