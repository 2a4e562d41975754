"""Timers of single decode steps at one position of the context.

Without an expert cache or lookahead, every token costs the same, so random ones will do. With
them, a token's time depends on which experts it and the tokens before it chose. So the cache is
filled first, and a trained model can decode real text.
"""

from collections.abc import Iterator
from itertools import cycle, islice

import numpy as np

from cflow.errors import check_int, check_number, require
from cflow.measure.timeline import Timeline, trace_token
from cflow.measure.timer import PlacedToken, decode_speed
from cflow.measure.workload import fill_expert_cache
from cflow.runtime.disk.read_queue import ExpertCounts
from cflow.runtime.draft.policy import MAX_GUESSES
from cflow.runtime.engine import Engine
from cflow.text.corpus import Text, documents_of
from cflow.text.prompts import document_ids
from cflow.weights.sources import Progress

_PASSAGE_TOKENS = 32  # decoded one after another, up to the timer's position
_MOST_PROMPT_TOKENS = 256
_TEXT_TOKENS = 4096  # far more than any cache remembers
_WARM_UP_TOKENS = 32


class StepTimer:
    """A timer of random tokens, which reads no prompt first. A step takes as long whatever values
    the KV cache holds, so zeros stand in for a prompt.

    Like any other call on the Engine, each step ends a generation that is under way.
    """

    def __init__(self, engine: Engine, position: int) -> None:
        require(
            isinstance(engine, Engine), f"StepTimer takes an Engine, not {type(engine).__name__}."
        )
        last = engine.options.context - 1
        self.position = check_int("position", position, 0, last, "it must lie within the context")
        self.engine = engine
        self._tokens = self._random_tokens(engine.model.spec.vocab_size, self.position)
        # The system maps every page that was never written to one shared page of zeros. Attention
        # would find that page in L1, however long the context was.
        with self.engine.take_over() as executor:
            executor.kv_cache.fill(0)

    def step(self) -> None:
        """One step that is not timed. It wakes the workers and fills the caches."""
        with self.engine.take_over() as executor:
            executor.decode(*next(self._tokens))

    def speed(self, seconds: float) -> float:
        """Tokens a second, over the steps that it takes to fill `seconds`."""
        check_number("seconds", seconds, 0)
        return decode_speed(self.engine, self._tokens, seconds)

    def trace(self) -> Timeline:
        """One step, with every task recorded. Take a `step` first if the workers are asleep."""
        with self.engine.take_over() as executor:
            return trace_token(executor, *next(self._tokens))

    @staticmethod
    def _random_tokens(vocab_size: int, position: int) -> Iterator[PlacedToken]:
        """Endless random tokens. One token over and over would keep its experts in the cache."""
        generator = np.random.default_rng(0)
        while True:
            for token in generator.integers(vocab_size, size=256).tolist():
                yield token, position


class CachedTimer(StepTimer):
    """A timer for an engine with an expert cache or lookahead, which counts what they did."""

    def warm_up(self, progress: Progress) -> None:
        """Decode until the cache is warm. No figure counts these steps."""
        self.step()
        fill_expert_cache(self.engine, self.step, _WARM_UP_TOKENS - 1, progress)
        self._warm_counts = self.engine.expert_counts

    @property
    def expert_counts(self) -> ExpertCounts:
        """The hits, misses and guesses since the warm-up."""
        return self.engine.expert_counts - self._warm_counts


class TextTimer(CachedTimer):
    """A timer that reads the start of a text as a prompt, and decodes the rest a passage at a time.
    Every passage takes the place of the last, so that the context stays as long as it was set."""

    def __init__(self, engine: Engine, position: int, text: Text) -> None:
        super().__init__(engine, position)
        start = max(position + 1 - _PASSAGE_TOKENS, min(position, 1))
        ids = (token for one in documents_of(text) for token in document_ids(engine.model, one))
        tokens = cycle(list(islice(ids, _TEXT_TOKENS)))
        self._tokens = zip(tokens, cycle(range(start, position + 1)))
        prompt = [(next(tokens), at, 0) for at in range(min(start, _MOST_PROMPT_TOKENS))]
        with engine.take_over() as executor:
            for _ in executor.forward(prompt, len(prompt) - 1) if prompt else ():
                pass


def use_every_size_of_step(engine: Engine, progress: Progress) -> None:
    """Take one step of each size that drafting uses. The first of a size makes a plan and may
    compile, which must not be timed."""
    for rows in range(2, min(1 + MAX_GUESSES, engine.options.context) + 1):
        progress(0, 1)
        engine.logits([0] * rows)
