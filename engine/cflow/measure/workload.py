"""What a benchmark times, and how our own engine runs it."""

import time
from dataclasses import dataclass

import numpy as np

from cflow.errors import check_int, use_plain_numbers
from cflow.runtime.engine import Engine
from cflow.runtime.executor import Executor


@dataclass(frozen=True)
class Workload:
    """`tokens` random tokens after `depth` others: one at a time, or as one prompt."""

    tokens: int = 128
    depth: int = 0
    prefill: bool = False

    def __post_init__(self) -> None:
        use_plain_numbers(self)
        check_int("tokens", self.tokens, 1, 1 << 20)
        check_int("depth", self.depth, 0, 1 << 20)

    @property
    def context(self) -> int:
        return self.depth + self.tokens

    def ids(self, vocab_size: int) -> list[int]:
        """Random tokens choose varied experts. A model's own output might repeat a few."""
        return np.random.default_rng(0).integers(vocab_size, size=self.context).tolist()

    def __str__(self) -> str:
        depth = f" at depth {self.depth}" if self.depth else ""
        return f"{'prefill' if self.prefill else 'decode'} of {self.tokens} tokens{depth}"


class EngineRunner:
    """Calling it runs the workload once, and gives tokens per second over all sequences."""

    def __init__(self, engine: Engine, work: Workload) -> None:
        self.engine, self.work = engine, work
        self.sequences = range(engine.options.sequences)
        self.vocab_size = engine.model.spec.vocab_size
        self.ids = work.ids(self.vocab_size)
        with engine.take_over() as executor:
            for sequence in self.sequences:
                self._read_prompt(executor, range(work.depth), sequence)

    def __call__(self) -> float:
        positions = range(self.work.depth, self.work.context)
        with self.engine.take_over() as executor:
            started = time.perf_counter()
            if self.work.prefill:
                for sequence in self.sequences:
                    self._read_prompt(executor, positions, sequence)
            elif len(self.sequences) == 1:
                for position in positions:
                    executor.decode(self.ids[position], position)
            else:
                for position in positions:
                    executor.forward_batch([self._token(position, n) for n in self.sequences])
            return len(positions) * len(self.sequences) / (time.perf_counter() - started)

    def vary(self) -> None:
        """Other tokens next time, so that a short workload does not keep its experts in cache."""
        self.ids = [(token * 31 + 7) % self.vocab_size for token in self.ids]

    def _token(self, position: int, sequence: int) -> tuple[int, int, int]:
        return (self.ids[position] + sequence) % self.vocab_size, position, sequence

    def _read_prompt(self, executor: Executor, positions: range, sequence: int) -> None:
        tokens = [self._token(position, sequence) for position in positions]
        for _ in executor.forward(tokens, len(tokens) - 1):
            pass
