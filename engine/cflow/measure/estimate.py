"""A measured value with its confidence interval. Every interval comes from `mean_of`."""

import functools
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

CONFIDENCE = 0.95
MOST_BATCHES = 10  # so that, in a long text, a batch spans whole documents
LARGEST_EXPONENT = 700  # a float overflows soon after e ** 700


@dataclass(frozen=True)
class Estimate:
    """A measured value. The true one lies between `low` and `high`, by default 19 times in 20."""

    value: float
    low: float
    high: float

    def __repr__(self) -> str:
        return f"{self.value:.3g} ({self.low:.3g} to {self.high:.3g})"


class Ratio(Estimate):
    """An Estimate that prints as a factor."""

    def __repr__(self) -> str:
        return f"{self.value:.2f}× ({self.low:.2f} to {self.high:.2f})"


def mean_of(samples: Sequence[ArrayLike], confidence: float = CONFIDENCE) -> Estimate:
    """The mean of all the values in some independent samples, with Student's interval.

    A sample is one value, or a group of values that may be alike, such as a document's losses. The
    standard error comes from how far each sample's sum lies from what its size would predict.
    """
    sums = np.array([np.sum(sample) for sample in samples], float)
    sizes = np.array([np.size(sample) for sample in samples])
    mean = float(sums.sum() / sizes.sum())
    if len(samples) < 2:
        return Estimate(mean, -math.inf, math.inf)
    spread = float((sums - mean * sizes).std(ddof=1) / sizes.mean())
    margin = student_quantile(len(samples) - 1, confidence) * spread / math.sqrt(len(samples))
    return Estimate(mean, mean - margin, mean + margin)


def ratio_from_log(log: Estimate) -> Ratio:
    """The ratio whose logarithm was estimated."""
    return Ratio(*(math.exp(x) if x < LARGEST_EXPONENT else math.inf for x in astuple(log)))


def batches_of(values: ArrayLike) -> list[NDArray[np.float64]]:
    """Nearly independent samples from a series in which neighbours are alike.

    A hard passage makes many tokens in a row hard, so a thousand tokens tell less than a thousand
    independent samples would, and the textbook interval is too narrow. The method of batch means
    cuts the series into a few long runs, and takes those as the samples.
    """
    series = np.asarray(values, float)
    count = min(max(math.isqrt(len(series)) // 2, 2), MOST_BATCHES)
    return np.array_split(series, min(count, len(series)))


def mean_with_interval(values: Sequence[float]) -> Estimate:
    """The mean of a series of values that are never negative, with its interval by batch means.

    A few large values make up much of such a mean, so the interval is that of the mean's logarithm.
    It then reaches further up than down, and never below 0.
    """
    mean, batches = float(np.mean(values)), mean_of([run.mean() for run in batches_of(values)])
    if not mean:
        return Estimate(0.0, 0.0, batches.high)
    factor = math.exp((batches.high - batches.value) / mean)
    return Estimate(mean, mean / factor, mean * factor)


@functools.cache
def student_quantile(freedom: int, confidence: float = CONFIDENCE) -> float:
    """The t for which Student's distribution has that share between -t and t, by bisection."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _share_within(angle, freedom) < confidence else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _share_within(angle: float, freedom: int) -> float:
    """The share of Student's distribution between -t and t. With t = √freedom · tan(angle), the
    density is proportional to cos(angle) ** (freedom - 1). Integrating that by parts lowers the
    power by two at a time."""
    sine, cosine = math.sin(angle), math.cos(angle)
    share, term = (2 * angle / math.pi, 2 * sine * cosine / math.pi)
    if freedom % 2 == 0:
        share, term = 0.0, sine
    for power in range(freedom % 2, freedom - 1, 2):
        share += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return share
