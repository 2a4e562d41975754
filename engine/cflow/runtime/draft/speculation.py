"""Speculative decoding: guess the next few tokens cheaply, and check them all in one step.

A step spends most of its time reading the weights, so a few more rows cost little. Its rows are the
latest token and the guesses, and each row gives the logits for the token after it. Tokens are then
sampled one by one, exactly as in plain decoding. Whenever a sample equals the guess, the logits for
the next one are there already. The first sample that differs makes the remaining rows useless.

So the guesses decide only when logits are computed, and never which token is sampled.
"""

import time
from collections import deque
from contextlib import suppress
from typing import Literal, Protocol

from cflow.errors import CflowError, brief
from cflow.quants.formats import Floats
from cflow.runtime.draft.model import DraftModel, ModelDrafter, check_draft
from cflow.runtime.draft.policy import StepCosts
from cflow.runtime.draft.prompt_lookup import Lookup
from cflow.runtime.executor import Executor, NotFiniteError
from cflow.runtime.slots import History, Slots
from cflow.weights.model import Model

Draft = Literal["lookup"] | Model | None
Source = Literal["lookup"] | DraftModel  # a draft that has been checked and made ready


class Drafter(Protocol):
    """A source of guesses at the next tokens."""

    def guess(self, most: int) -> list[int]:
        """The next tokens, as many as are worth checking. That may be none."""

    def observe(self, token: int) -> None:
        """Note the token that really came next."""


class Speculator:
    """What one engine keeps between calls: the costs of its steps, and its latest draft model."""

    def __init__(self, model: Model, executor: Executor) -> None:
        self._model, self._executor = model, executor
        self._draft_model: DraftModel | None = None
        self.step_costs = StepCosts()
        self.clock = time.perf_counter

    def prepare(self, draft: Draft) -> Source | None:
        """Check the user's `draft`. None means plain decoding, which is all that a model can do
        if its state cannot go back: a wrong guess would stay in it."""
        source: Source
        if draft is None:
            return None
        if isinstance(draft, Model):
            if self._draft_model is None or self._draft_model.model is not draft:
                check_draft(draft, self._model)
                self._draft_model = None  # the new one may need its memory
                self._draft_model = DraftModel(draft, self._model, self._executor)
            source = self._draft_model
        elif isinstance(draft, str) and draft == "lookup":
            source = "lookup"
        else:
            raise CflowError(
                "draft must be None, 'lookup', or a smaller Model from cflow.load, "
                f"not {brief(draft)}."
            )
        return source if self._model.spec.graph.rewind_positions else None

    def drafter(self, source: Source, history: History) -> Drafter:
        self.step_costs.begin()
        if isinstance(source, DraftModel):
            return ModelDrafter(source, history, self.step_costs, self.clock)
        return Lookup(history.ids, self.step_costs)


class Speculation:
    """One call's guesses. They are kept here and not in the history, so a caller that stops early
    leaves nothing behind. Call its methods inside `with slots.turn()`."""

    def __init__(
        self, speculator: Speculator, source: Source, slots: Slots, history: History
    ) -> None:
        self._slots, self._history = slots, history
        self._drafter = speculator.drafter(source, history)
        self._step_costs, self._clock = speculator.step_costs, speculator.clock
        self._ahead: deque[tuple[int, Floats]] = deque()  # each guess, and the logits after it

    def next_logits(self, room: int) -> Floats:
        """The logits for the next token, after which at most `room` more will be wanted."""
        slots, history = self._slots, self._history
        if slots.lacks_one_token(history):  # and not a whole prompt
            guesses = self._drafter.guess(min(room, self._step_costs.most_guesses))
            started = self._clock()
            if guesses:
                with suppress(NotFiniteError):  # if a guess is not to blame, the plain step raises
                    later = slots.look_ahead(history, guesses)
                    self._ahead.extend(zip(guesses, later, strict=True))
            else:
                slots.next_logits([history])
            self._step_costs.observe(len(guesses), self._clock() - started)
        return slots.next_logits([history])[0]

    def append(self, token: int) -> bool:
        """Add the token that was sampled, and say whether it had been guessed."""
        self._drafter.observe(token)
        if self._ahead and self._ahead[0][0] == token:
            self._history.accept(*self._ahead.popleft())
            return True
        self._ahead.clear()
        return self._history.append(token)
