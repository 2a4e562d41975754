"""Timing a model while it really writes.

How many guesses are accepted depends on the text, so random tokens cannot time drafting. The model
writes the first screen's text over and over instead. The clock covers guessing, checking and
sampling, but not the reading of the prompt.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

import cflow
from cflow.errors import require
from cflow.measure.steps import use_every_size_of_step
from cflow.measure.timer import Lap, time_tokens
from cflow.text.prompts import prompt_ids
from cflow_lab.session.drafting import Drafting
from cflow_lab.session.subject import Subject

if TYPE_CHECKING:
    from cflow.weights.sources import Progress


PROMPT_TOKENS, TEXT_TOKENS = 1024, 200


def require_prompt(subject: Subject) -> None:
    require(
        subject.settings.prompt.strip(),
        "The prompt is empty. Type a few words into its box, and press Enter.",
    )


def engine_for_writing(subject: Subject, progress: Progress) -> cflow.Engine:
    """An engine whose context holds the text, and also the position in the settings."""
    needed = subject.model.spec.context_within(len(_prompt(subject)) + TEXT_TOKENS)
    return subject.engine(progress, max(needed, subject.settings.position + 1))


def _prompt(subject: Subject) -> list[int]:
    require_prompt(subject)
    limit = subject.model.spec.context_within(PROMPT_TOKENS)
    return prompt_ids(subject.model, subject.settings.prompt, limit, chat=subject.is_chat)


class WritingTimer:
    """A timer of a model that writes the prompt's text, which also counts the accepted guesses."""

    def __init__(self, subject: Subject, engine: cflow.Engine, progress: Progress) -> None:
        self._subject, self._progress = subject, progress
        self._prompt = _prompt(subject)
        if subject.draft and engine.options.has_exact_steps:
            use_every_size_of_step(engine, progress)
        if isinstance(subject.draft, cflow.Model):  # it catches up in steps of any size
            with cflow.Engine(subject.draft, threads=engine.options.threads) as draft_engine:
                use_every_size_of_step(draft_engine, progress)
        self._sequence = engine.sequence()
        self._text: list[cflow.Token] = []
        self._steps = self._tokens = self._accepted = 0
        self._writing: Iterator[int] | None = None  # the steps of the text that is under way

    def speed(self, seconds: float) -> float:
        """Tokens a second, over as many whole steps as it takes to fill `seconds`."""
        tokens, spent = 0, 0.0
        while not tokens or spent < seconds:
            lap = self._lap(self._writing or self._begin_text(), seconds - spent)
            tokens, spent = tokens + lap.tokens, spent + lap.seconds
        return tokens / spent

    def whole_text_speed(self) -> float:
        """Tokens a second over a whole text. Some passages are easier to guess than others, so less
        is no fair sample."""
        steps = self._begin_text()
        return self._lap(self._cancellable(steps), math.inf).tokens_per_second

    @property
    def drafting(self) -> Drafting | None:
        subject = self._subject
        if not subject.draft:
            return None
        position = len(self._prompt) + len(self._text) // 2
        return Drafting(
            self._tokens / self._steps,
            self._accepted / self._tokens,
            subject.sizes_at(position).kv_cache_bytes,
            tuple(self._text),
        )

    def _cancellable(self, steps: Iterator[int]) -> Iterator[int]:
        for tokens in steps:
            self._progress(0, 1)
            yield tokens

    def _lap(self, steps: Iterator[int], seconds: float) -> Lap:
        lap = time_tokens(steps, seconds)
        require(
            self._tokens,
            "The model wrote too little to be timed. Give it another prompt, or set draft off.",
        )
        return lap

    def _begin_text(self) -> Iterator[int]:
        sequence, subject = self._sequence, self._subject
        kept = min(len(sequence.ids), len(self._prompt) - 1)
        sequence.truncate(kept)
        sequence.append(self._prompt[kept:])
        tokens = sequence.generate(max_tokens=TEXT_TOKENS, draft=subject.draft, **subject.sampling)
        text = [] if self._text else self._text  # only its first writing is kept
        text += islice(tokens, 1)  # reading the prompt has paid for this one
        self._writing = self._steps_of(tokens, text)
        return self._writing

    def _steps_of(self, tokens: Iterator[cflow.Token], text: list[cflow.Token]) -> Iterator[int]:
        """How many tokens each step gave: the guesses that it accepted, and one of the model's."""
        accepted = 0
        for token in tokens:
            text.append(token)
            if token.drafted:
                accepted += 1
            else:
                yield self._counted(accepted + 1, accepted)
                accepted = 0
        if accepted:  # the text ended before the step's own token
            yield self._counted(accepted, accepted)
        self._writing = None

    def _counted(self, tokens: int, accepted: int) -> int:
        self._steps += 1
        self._tokens += tokens
        self._accepted += accepted
        return tokens
