"""A confidence interval for the mean of a series in which neighbours are alike.

A hard passage makes many tokens in a row hard, so a thousand tokens tell less than a thousand
independent samples would, and the textbook interval is too narrow. The method of batch means cuts
the series into a few long runs, whose means are nearly independent, and takes those as the sample.
"""

import math
from collections.abc import Sequence

import numpy as np

from cflow.measure.estimate import Estimate, student_quantile

_MOST_BATCHES = 10  # so that, in a long text, a batch spans whole documents


def mean_with_interval(values: Sequence[float]) -> Estimate:
    """The mean of values that are never negative, with its 95% interval.

    A few large values make up much of such a mean, so the interval is Student's on the logarithm
    of the mean. It then reaches further up than down, and never below 0.
    """
    series = np.asarray(values, float)
    mean = float(series.mean())
    if len(series) < 2:
        return Estimate(mean, 0.0, math.inf)
    if not mean:
        return Estimate(0.0, 0.0, 0.0)
    batches = min(max(math.isqrt(len(series)) // 2, 2), _MOST_BATCHES)
    means = [batch.mean() for batch in np.array_split(series, batches)]
    standard_error = float(np.std(means, ddof=1)) / math.sqrt(batches)
    factor = math.exp(student_quantile(batches - 1) * standard_error / mean)
    return Estimate(mean, mean / factor, mean * factor)
