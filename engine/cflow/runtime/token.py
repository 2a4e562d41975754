"""`Token`: what generation yields, with a log-probability that is computed when it is read."""

import math
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import SupportsFloat

from cflow.quants.formats import Floats
from cflow.runtime.probabilities import log_probability

_WAITING_BYTES = 16 << 20


@dataclass(frozen=True)
class Token:
    """One generated token, with the text that it adds."""

    id: int
    text: str  # "" if the model has no tokenizer, or the token finishes no character
    sequence: int = 0  # which prompt of a batch it continues
    drafted: bool = field(default=False, compare=False)  # it was guessed, and the guess accepted
    _log_probability: SupportsFloat = field(default=math.nan, compare=False, repr=False)

    @property
    def log_probability(self) -> float:
        """ln p(this token | those before it), in the model's own distribution: before the
        temperature, a penalty or any other option has changed it."""
        return float(self._log_probability)


class LazyLogProbability:
    """A log-probability that is computed when `float` asks for it. That takes an exponential of
    every logit, and few callers read it. So the logits are kept, and are dropped with the token if
    nothing asks.

    A caller may keep any number of tokens. Only the latest few megabytes of logits wait, and a
    token that outlives its place in that queue has its number computed then.
    """

    def __init__(self, logits: Floats, token: int) -> None:
        self._value: float | tuple[Floats, int] = logits, token
        _waiting.append(weakref.ref(self))
        while len(_waiting) > max(8, _WAITING_BYTES // logits.nbytes):
            if oldest := _waiting.popleft()():
                float(oldest)

    def __float__(self) -> float:
        value = self._value
        if isinstance(value, tuple):
            value = self._value = log_probability(*value)
        return value

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        """Copy or pickle the number alone."""
        return float, (float(self),)


_waiting: deque[weakref.ref[LazyLogProbability]] = deque()
