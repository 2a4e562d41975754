"""A draft model: a smaller model with the same tokenizer, whose likeliest tokens are guesses."""

from bisect import bisect
from collections import deque
from collections.abc import Callable
from statistics import median_low
from weakref import WeakKeyDictionary

import numpy as np

from cflow.errors import require
from cflow.quants.formats import Floats
from cflow.runtime.draft.policy import Chance, StepCosts, best_count
from cflow.runtime.executor import Executor
from cflow.runtime.slots import History, Slots
from cflow.runtime.storage import choose_storage
from cflow.text.chat import common_prefix
from cflow.weights.model import Model

_CONFIDENCES = (0.2, 0.4, 0.6, 0.8, 0.95)  # the borders between the kinds of guess
_ASSUMED_CHANCES = (0.3, 0.45, 0.6, 0.75, 0.9, 0.97)  # for each of those kinds
_HOPED_CHANCE = 0.8  # of any guess, until some have been checked
_MOST_PADDING = 256  # rows that rounding a vocabulary up to a convenient size may add
_IDLE_FADING = 0.997  # what past guesses still count after a step in which none was made


class DraftModel:
    """What an engine keeps of a draft model between calls: its weights in RAM, and its KV cache."""

    def __init__(self, model: Model, target: Model, target_executor: Executor) -> None:
        self.model = model
        self.shared_ids = min(model.spec.vocab_size, target.spec.vocab_size)  # the rest is padding
        given = target_executor.options
        self.context = model.spec.context_within(given.context)
        shared = ("threads", "sequences", "kv_cache", "ram_bytes")
        keywords = {name: getattr(given, name) for name in shared}
        options = choose_storage(model, keywords | {"storage": "ram", "context": self.context})
        target_executor.crew.forget_programs()  # those of an earlier draft model
        executor = Executor(model, options, crew=target_executor.crew)
        self.slots = Slots(executor)
        self._histories: WeakKeyDictionary[History, History] = WeakKeyDictionary()

    def history_beside(self, target: History) -> History:
        """The draft model's copy of a sequence, which is kept so that a chat's earlier turns are
        not computed again."""
        return self._histories.setdefault(target, History())

    def readable(self, ids: list[int]) -> list[int]:
        """The ids, with 0 for any row of the target's padding that the draft model lacks. That can
        only make its guesses worse."""
        return [token if token < self.shared_ids else 0 for token in ids]


class ModelDrafter:
    """A drafter that asks a draft model. Each guess costs a step of that model, so it decides after
    each whether to go on.

    The probability that the draft model gives its guess is its confidence. Each range of
    confidences has its own chance of being right.
    """

    def __init__(
        self, draft: DraftModel, target: History, step_costs: StepCosts, clock: Callable[[], float]
    ) -> None:
        self._draft, self._target = draft, target
        self._step_costs, self._clock = step_costs, clock
        self._own = draft.history_beside(target)
        self._own.mark = target.mark
        # So many ids are surely the same in both.
        self._agreed = common_prefix(self._own.ids, draft.readable(target.ids))
        self._any_guess = Chance(_HOPED_CHANCE)
        self._by_confidence = [Chance(assumed) for assumed in _ASSUMED_CHANCES]
        self._guess_costs = deque([0.0] * 3, 7)  # in the target's plain steps; hopeful at first
        self._open: deque[tuple[int, Chance]] = deque()  # guesses not yet known right or wrong

    def guess(self, most: int) -> list[int]:
        most = min(most, self._draft.context + 1 - len(self._target.ids))
        self._open.clear()
        if not self._step_costs.plain_seconds:  # there is nothing yet to weigh a guess against
            return []
        while (count := self._best_count(most)) > len(self._open):
            self._guess_one()
        if not self._open:
            self._any_guess.fade(_IDLE_FADING)  # the text may change, so try again some time
        return [token for token, _ in self._open][:count]

    def observe(self, token: int) -> None:
        if self._open:
            guess, chance = self._open.popleft()
            chance.observe(token == guess)
            self._any_guess.observe(token == guess)
            if token != guess:
                self._open.clear()

    def _best_count(self, most: int) -> int:
        """The guesses that have been made are paid for, whether they are checked or not."""
        made, each = len(self._open), median_low(self._guess_costs)
        chances = [chance.value for _, chance in self._open]
        chances += [self._any_guess.value] * (most - made)
        costs = [cost + each * max(k, made) for k, cost in enumerate(self._step_costs.costs)]
        return best_count(chances, costs)

    def _guess_one(self) -> None:
        own, slots = self._own, self._draft.slots
        if self._open:
            own.extend([self._open[-1][0]])
        else:
            self._catch_up()
        is_one_step, started = slots.lacks_one_token(own), self._clock()
        logits = slots.next_logits([own])[0][: self._draft.shared_ids]
        token = int(logits.argmax())
        kind = bisect(_CONFIDENCES, _probability_of_best(logits))
        self._open.append((token, self._by_confidence[kind]))
        if is_one_step:
            self._guess_costs.append((self._clock() - started) / self._step_costs.plain_seconds)

    def _catch_up(self) -> None:
        """Drop the wrong guesses, and add the tokens that have come since."""
        own, since = self._own, self._draft.readable(self._target.ids[self._agreed :])
        kept = common_prefix(own.ids[self._agreed :], since)
        self._draft.slots.truncate(own, self._agreed + kept)
        own.extend(since[kept:])
        self._agreed += len(since)


def _probability_of_best(logits: Floats) -> float:
    return float(1 / np.exp(np.maximum(logits - logits.max(), np.float32(-80))).sum())


def check_draft(draft: Model, target: Model) -> None:
    """Refuse a draft model whose tokens are not the target's, or whose state cannot go back. A
    family's sizes may share a tokenizer, and pad their tables to different numbers of rows."""
    name, remedy = draft.spec.name, "Choose a smaller model of the same family, or draft='lookup'."
    vocabularies = [model.tokenizer.get_vocab() for model in (draft, target) if model.tokenizer]
    fewer, more = sorted((draft.spec.vocab_size, target.spec.vocab_size))
    require(
        more - fewer <= _MOST_PADDING or any(len(words) <= fewer for words in vocabularies),
        f"The draft model {name} has a vocabulary of {draft.spec.vocab_size:,} tokens, but "
        f"{target.spec.name} has {target.spec.vocab_size:,}. {remedy}",
    )
    if len(vocabularies) == 2:  # a GGUF's tokenizer names its rows of padding too
        shorter, longer = sorted(vocabularies, key=len)
        require(
            shorter.items() <= longer.items(),
            f"The draft model {name} has another tokenizer than {target.spec.name}. {remedy}",
        )
    require(
        draft.spec.graph.rewind_positions,
        f"The draft model {name} has a state that cannot take back a wrong guess. {remedy}",
    )
