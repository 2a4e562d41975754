"""Single decode steps at one position of the context, timed without reading a prompt first."""

import statistics
import time

import numpy as np

from cflow.errors import check_int, check_number, require
from cflow.measure.timeline import Timeline, trace_token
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
        self._generator = np.random.default_rng(0)
        # The system maps every page that was never written to one shared page of zeros. Attention
        # would find that page in L1, however long the context was.
        with self.engine.take_over() as executor:
            executor.kv_cache.fill(0)

    def step(self) -> float:
        """The seconds that one step spends in compiled code."""
        with self.engine.take_over() as executor:
            executor.decode(self._next_token(), self.position)
            return executor.step_seconds

    def speed(self, seconds: float) -> float:
        """Tokens a second, from the median of the steps that fit in `seconds`, or of just one."""
        deadline = time.perf_counter() + check_number("seconds", seconds, 0)
        steps = [self.step()]
        while time.perf_counter() < deadline:
            steps.append(self.step())
        return 1 / statistics.median(steps)

    def trace(self) -> Timeline:
        """One step, with every task recorded. Take a `step` first if the workers are asleep."""
        with self.engine.take_over() as executor:
            return trace_token(executor, self._next_token(), self.position)

    def _next_token(self) -> int:
        """One token over and over would choose the same experts, and keep them in the cache."""
        return int(self._generator.integers(self.engine.model.spec.vocab_size))
