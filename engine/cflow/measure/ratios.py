"""Ratios of speeds with confidence intervals, from runs that took turns on a noisy machine."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import TypeVar

from cflow.measure.estimate import CONFIDENCE, Ratio, mean_of, ratio_from_log

Result = TypeVar("Result")
FASTER, SLOWER, NO_DIFFERENCE = "faster", "slower", "no difference"
# Two copies of one configuration lie differently in memory, and that alone is worth about this.
_SMALLEST_DIFFERENCE = 0.02


def change(speed: Ratio) -> str:
    """What a ratio of speeds shows. Its interval must exclude 1, by a gap that is worth having."""
    if speed.low > 1 and speed.value > 1 + _SMALLEST_DIFFERENCE:
        return FASTER
    if speed.high < 1 and 1 / speed.value > 1 + _SMALLEST_DIFFERENCE:
        return SLOWER
    return NO_DIFFERENCE


def take_turns(contenders: Sequence[Callable[[], Result]], rounds: int) -> list[list[Result]]:
    """Each contender's results, round by round. Each round runs every contender once, and the order
    is reversed from round to round, so that a slow spell or a drift falls on all alike."""
    results: list[list[Result]] = [[] for _ in contenders]
    for number in range(rounds):
        for index in range(len(contenders))[:: -1 if number % 2 else 1]:
            results[index].append(contenders[index]())
    return results


def typical(speeds: Sequence[float]) -> float:
    """The speed to print beside a `paired_ratio`: the geometric mean of the rounds. The ratio of
    two of these is the mean of the rounds' ratios, which is not so for medians."""
    return statistics.geometric_mean(speeds)


def paired_ratio(
    above: Sequence[float], below: Sequence[float], *, confidence: float = CONFIDENCE
) -> Ratio:
    """The geometric mean of the rounds' ratios, with Student's interval."""
    logs = [math.log(a / b) for a, b in zip(above, below, strict=True)]
    return ratio_from_log(mean_of(logs, confidence))
