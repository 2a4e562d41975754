"""Prompt lookup: guess that the text goes on as it did when its last few tokens came before."""

from cflow.runtime.draft.policy import Chance, StepCosts, best_count

_LONGEST_KEY = 3  # tokens in an n-gram of the index
_LONG_MATCH = 12  # longer matches are all trusted alike


class Lookup:
    """A drafter that copies from the match: the earlier place that ends most like the text does
    now.

    A long match is more often right than a short one, so each length has its own chance. Those are
    learnt at no cost: every token shows whether a guess would have been right, made or not.
    """

    def __init__(self, ids: list[int], step_costs: StepCosts) -> None:
        self._step_costs = step_costs
        self._ids: list[int] = []
        self._after: dict[tuple[int, ...], int] = {}  # an n-gram -> where it last ended
        self._source = 0  # the position after the match, from which guesses are copied
        self._length = 0  # of the match, or 0 if there is none
        # At first, a match of 1 token is taken to go on 11% of the time, and one of 4 tokens 67%.
        self._chances = [Chance(n**2 / (n**2 + 8)) for n in range(_LONG_MATCH + 1)]
        for token in ids:
            self._append(token)

    def guess(self, most: int) -> list[int]:
        if not self._length:
            return []
        # If a guess is right, then the match is one token longer for the next.
        chances = (self._chance(self._length + n).value for n in range(most))
        count = best_count(chances, self._step_costs.costs)
        # A copy that reaches the end of the text goes on with its own beginning.
        period = len(self._ids) - self._source
        return [self._ids[self._source + n % period] for n in range(count)]

    def observe(self, token: int) -> None:
        if self._length:
            self._chance(self._length).observe(token == self._ids[self._source])
        self._append(token)

    def _chance(self, length: int) -> Chance:
        return self._chances[min(length, _LONG_MATCH)]

    def _append(self, token: int) -> None:
        ids = self._ids
        goes_on = self._length and ids[self._source] == token
        self._source, self._length = (self._source + 1, self._length + 1) if goes_on else (0, 0)
        ids.append(token)
        for length in range(1, min(_LONGEST_KEY, len(ids)) + 1):
            key = tuple(ids[-length:])
            if length > self._length and key in self._after:
                self._source, self._length = self._after[key], length
            self._after[key] = len(ids)
