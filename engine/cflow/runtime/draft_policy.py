"""How many tokens to guess: as many as give the most tokens for the time that a step takes.

A step that checks k guesses always gives one token. It gives a second if the first guess is right,
a third if the second is right too, and so on:

    tokens(k) = 1 + p₁ + p₁p₂ + ... + p₁p₂...pₖ

The policy picks the k with the largest tokens(k) / cost(k). That may be 0, which is plain decoding.
It learns both the chances and the costs as it goes. Neither can change the output, only its speed.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import accumulate
from statistics import median_low

MAX_GUESSES = 7  # with the token before them, they make a step of 8 rows
_HOPED_GUESS_COST = 0.08  # in plain steps. It is low, so that each size of step gets its trial
_SAMPLES = 7
_RETRIAL_STEPS = 200
_PRIOR_WEIGHT = 4  # a chance that was assumed counts as so many observations
_FADING = 0.97  # what an observation still counts after one more has been made


def best_count(chances: Iterable[float], costs: Sequence[float]) -> int:
    """`chances` are p₁, p₂, ..., and costs[k] is the cost of a step with k guesses."""
    best, best_speed = 0, 1 / costs[0]
    tokens = all_right = 1.0
    for count, chance in enumerate(chances, 1):
        all_right *= chance
        tokens += all_right
        if tokens / costs[count] > best_speed:
            best, best_speed = count, tokens / costs[count]
    return best


class Chance:
    """How often one kind of guess has been right of late."""

    def __init__(self, assumed: float) -> None:
        self.value = self._assumed = assumed
        self._right = self._seen = 0.0

    def observe(self, right: bool) -> None:
        self._right += right
        self._seen += 1
        self.fade(_FADING)

    def fade(self, factor: float) -> None:
        """Let the observations count less, which moves the value back to what was assumed."""
        self._right *= factor
        self._seen *= factor
        self.value = (self._right + _PRIOR_WEIGHT * self._assumed) / (self._seen + _PRIOR_WEIGHT)


class StepCosts:
    """What a step with k guesses costs on one engine, where a plain step costs 1.

    Steps get slower as the context grows, and whenever another program wants the CPU. So a step is
    only compared with the one just before it, and a cost is the median of several such ratios.
    """

    def __init__(self) -> None:
        self._hoped = [1 + _HOPED_GUESS_COST * count for count in range(MAX_GUESSES + 1)]
        self._samples = [deque([cost], _SAMPLES) for cost in self._hoped]
        self._previous: tuple[int, float] | None = None
        self._steps = 0
        self._tried = {0}
        self.costs = list(self._hoped)
        self.plain_seconds = 0.0  # what a plain step would take now, going by the latest step

    def begin(self) -> None:
        """A new text begins, so the next step cannot be compared with the previous one."""
        self._previous = None

    def observe(self, guesses: int, seconds: float) -> None:
        if guesses not in self._tried or seconds <= 0:  # a first step also has to make its plan
            self._tried.add(guesses)
            self._previous = None
            return
        previous, self._previous = self._previous, (guesses, seconds)
        if previous and previous[0] != guesses:
            (fewer, fewer_seconds), (more, more_seconds) = sorted([previous, (guesses, seconds)])
            self._previous = None  # or one unlucky step would spoil two samples
            self._samples[more].append(self.costs[fewer] * more_seconds / fewer_seconds)
            self._update()
        self._steps += 1
        if self._steps % _RETRIAL_STEPS == 0:
            # A size that seems too dear is never run, so bad luck in its timing would last for
            # ever. These hopeful samples slowly outvote the old ones, and it is tried again.
            for samples, cost in zip(self._samples, self._hoped, strict=True):
                samples.append(cost)
            self._update()
        self.plain_seconds = seconds / self.costs[guesses]

    def _update(self) -> None:
        """One more guess never makes a step cheaper."""
        self.costs = list(accumulate(map(median_low, self._samples), max))
