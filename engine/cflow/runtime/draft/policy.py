"""How many tokens to guess: as many as give the most tokens for the time that a step takes.

A step that checks k guesses always gives one token. It gives a second if the first guess is right,
a third if the second is right too, and so on:

    tokens(k) = 1 + p₁ + p₁p₂ + ... + p₁p₂...pₖ

The policy picks the k with the largest tokens(k) / cost(k). That may be 0, which is plain decoding.
It learns both the chances and the costs as it goes. Neither can change the output, only its speed.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from statistics import median_low

MAX_GUESSES = 7  # with the token before them, they make a step of 8 rows
_LEAST_HOPE = 0.08  # what an untimed guess is taken to cost at least, in plain steps
_SAMPLES = 7
_RETRIAL_STEPS = 500
_PRIOR_WEIGHT = 8  # a chance that was assumed counts as so many observations
_FADING = 0.99  # what an observation still counts after one more has been made


def best_count(chances: Iterable[float], costs: Sequence[float]) -> int:
    """The number of guesses that gives the most tokens for its cost. `chances` are p₁, p₂, ..., and
    costs[k] is the cost of a step with k guesses."""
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

    Steps get slower as the context grows, and whenever another process wants the CPU. So a step is
    only compared with a plain step beside it, and a cost is the median of several such ratios.
    """

    def __init__(self) -> None:
        self._sizes = [_Size() for _ in range(MAX_GUESSES + 1)]
        self._previous: tuple[int, float] | None = None  # the latest step's guesses and seconds
        self._steps = 0
        self.plain_seconds = 0.0  # what a plain step would take now, going by the latest step
        self._update()

    def begin(self) -> None:
        """Begin a new text, whose first step cannot be compared with the previous one."""
        self._previous = None

    @property
    def most_guesses(self) -> int:
        """The most that the next step may guess. It is 0 when a plain step is needed for
        comparison. Without one now and then, a long run of right guesses would never show that its
        steps cost too much."""
        latest = self._previous[0] if self._previous else 0
        return 0 if latest and self._sizes[latest].is_due else MAX_GUESSES

    def observe(self, guesses: int, seconds: float) -> None:
        previous, self._previous = self._previous, None
        size = self._sizes[guesses]
        size.steps += 1
        if (guesses and size.steps == 1) or seconds <= 0:  # a first step also makes its plan
            return
        if previous and (previous[0] == 0) != (guesses == 0):
            (_, plain_seconds), (count, its_seconds) = sorted([previous, (guesses, seconds)])
            self._sizes[count].add_sample(its_seconds / plain_seconds)
            self._update()
        else:  # a step is in one sample at most, so that one stall cannot spoil two
            self._previous = guesses, seconds
        self._steps += 1
        if self._steps % _RETRIAL_STEPS == 0:
            for size, cost in zip(self._sizes, self.costs, strict=True):
                size.try_again(cost)
            self._update()
        self.plain_seconds = seconds / self.costs[guesses]

    def _update(self) -> None:
        """Work out the cost of each size. A size that has not been timed is hoped to cost no more
        for each guess than the one before it. One more guess never makes a step cheaper."""
        costs = [1.0]
        for count, size in enumerate(self._sizes[1:], 1):
            before = costs[-1]
            hoped = before + max(_LEAST_HOPE, (before - 1) / max(count - 1, 1))
            costs.append(max(before, size.cost(hoped)))
        self.costs = costs  # all at once, so that Ctrl-C cannot leave half a list


class _Size:
    """The timed costs of one size of step. After each, it waits twice as long to be timed again."""

    def __init__(self) -> None:
        self._samples: deque[float | None] = deque([None], _SAMPLES)  # None is the hoped cost
        self.steps = self._sampled_at = 0
        self._wait_steps = 1

    def cost(self, hoped: float) -> float:
        return median_low(hoped if sample is None else sample for sample in self._samples)

    @property
    def is_due(self) -> bool:
        return self.steps - self._sampled_at >= self._wait_steps

    def try_again(self, cost: float) -> None:
        """Reset the cost to the hoped one, until a new sample confirms the old. A size that seems
        too costly is never run, so one unlucky timing would otherwise last for ever."""
        self._samples = deque([None, cost], _SAMPLES)
        self._wait_steps = 1

    def add_sample(self, cost: float) -> None:
        self._samples.append(cost)
        self._sampled_at = self.steps
        self._wait_steps *= 2
