"""Ratios with confidence intervals, from runs that took turns on a noisy machine."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

Result = TypeVar("Result")
CONFIDENCE = 0.95
FASTER, SLOWER, NO_DIFFERENCE = "faster", "slower", "no difference"
# Two copies of one configuration lie differently in memory, and that alone is worth about this.
_SMALLEST_DIFFERENCE = 0.02


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float
    high: float

    def __repr__(self) -> str:
        return f"{self.value:.2f}× ({self.low:.2f} to {self.high:.2f})"


def change(speed: Ratio) -> str:
    """What a ratio of speeds shows. Its interval must exclude 1, by a gap that is worth having."""
    if speed.low > 1 and speed.value > 1 + _SMALLEST_DIFFERENCE:
        return FASTER
    if speed.high < 1 and 1 / speed.value > 1 + _SMALLEST_DIFFERENCE:
        return SLOWER
    return NO_DIFFERENCE


def take_turns(contenders: Sequence[Callable[[], Result]], rounds: int) -> list[list[Result]]:
    """Each round runs every contender once, and the order is reversed from round to round, so that
    a slow spell or a drift falls on all alike."""
    results: list[list[Result]] = [[] for _ in contenders]
    for number in range(rounds):
        for index in range(len(contenders))[:: -1 if number % 2 else 1]:
            results[index].append(contenders[index]())
    return results


def paired_ratio(above: Sequence[float], below: Sequence[float]) -> Ratio:
    """The geometric mean of the rounds' ratios, with Student's 95% interval."""
    logs = [math.log(a / b) for a, b in zip(above, below, strict=True)]
    centre = statistics.fmean(logs)
    margin = student_quantile(len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    return Ratio(math.exp(centre), math.exp(centre - margin), math.exp(centre + margin))


def student_quantile(freedom: int) -> float:
    """Two-sided, at CONFIDENCE: exact for 1 and 2 degrees of freedom, then Fisher's expansion."""
    if freedom == 1:
        return math.tan(math.pi * CONFIDENCE / 2)
    if freedom == 2:
        return CONFIDENCE * math.sqrt(2 / (1 - CONFIDENCE**2))
    z = statistics.NormalDist().inv_cdf(0.5 + CONFIDENCE / 2)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))
