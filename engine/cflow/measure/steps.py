"""Single decode steps at one position of the context, timed without reading a prompt first."""

from collections.abc import Iterator

import numpy as np

from cflow.errors import check_int, check_number, require
from cflow.measure.timeline import Timeline, trace_token
from cflow.measure.timer import decoding, time_tokens
from cflow.runtime.engine import Engine


class StepTimer:
    """A step takes as long whatever values the KV cache holds, so zeros stand in for a prompt.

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
        with self.engine.take_over() as executor:
            return time_tokens(decoding(executor, self._tokens), seconds).tokens_per_second

    def trace(self) -> Timeline:
        """One step, with every task recorded. Take a `step` first if the workers are asleep."""
        with self.engine.take_over() as executor:
            return trace_token(executor, *next(self._tokens))

    @staticmethod
    def _random_tokens(vocab_size: int, position: int) -> Iterator[tuple[int, int]]:
        """One token over and over would choose the same experts, and keep them in the cache."""
        generator = np.random.default_rng(0)
        while True:
            for token in generator.integers(vocab_size, size=256).tolist():
                yield token, position
