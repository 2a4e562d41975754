"""A measured value with its confidence interval, and Student's quantile, which gives its width."""

import functools
import math
from dataclasses import dataclass

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    """A measured value. The true one lies between `low` and `high`, by default 19 times in 20."""

    value: float
    low: float
    high: float

    def __repr__(self) -> str:
        return f"{self.value:.3g} ({self.low:.3g} to {self.high:.3g})"


@functools.cache
def student_quantile(freedom: int, confidence: float = CONFIDENCE) -> float:
    """The t for which Student's distribution has that share between -t and t, by bisection."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _share_within(angle, freedom) < confidence else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _share_within(angle: float, freedom: int) -> float:
    """With t = √freedom · tan(angle), the density is proportional to cos(angle) ** (freedom - 1).
    Integrating that by parts lowers the power by two at a time."""
    sine, cosine = math.sin(angle), math.cos(angle)
    share, term = (2 * angle / math.pi, 2 * sine * cosine / math.pi)
    if freedom % 2 == 0:
        share, term = 0.0, sine
    for power in range(freedom % 2, freedom - 1, 2):
        share += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return share
