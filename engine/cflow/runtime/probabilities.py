"""From logits to probabilities: the log-softmax and the KL divergence, for one position.

    ln p[t] = logits[t] - ln sum(exp(logits))

Whatever reports a probability, a perplexity or a KL computes it here, so they all agree.
"""

import math

import numpy as np
from numpy.typing import NDArray

from cflow.quants.formats import Floats

LogProbabilities = NDArray[np.float64]  # [vocab]


def log_softmax(logits: Floats) -> LogProbabilities:
    """ln p of every token."""
    return logits.astype(np.float64) - _log_sum_exp(logits)


def log_probability(logits: Floats, token: int) -> float:
    """ln p of one token, which is `log_softmax(logits)[token]` without the others."""
    return float(logits[token]) - _log_sum_exp(logits)


def kl_divergence(log_p: LogProbabilities, log_q: LogProbabilities) -> float:
    """The Kullback-Leibler divergence of q from p: sum(p * ln(p / q)), in nats."""
    kl = float((np.exp(log_p) * (log_p - log_q)).sum())
    return max(kl, 0.0)  # rounding can leave it just below 0


def _log_sum_exp(logits: Floats) -> float:
    largest = logits.max()
    shifted = logits - largest  # so that exp cannot overflow
    return float(largest) + math.log(np.exp(shifted, out=shifted).sum())
