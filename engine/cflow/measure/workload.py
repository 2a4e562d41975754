"""What a benchmark times, and how our own engine runs it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cflow.errors import check_int, use_plain_numbers
from cflow.measure.timer import decoding, time_tokens
from cflow.runtime.disk.expert_cache import frames_for
from cflow.runtime.disk.read_queue import ExpertCounts
from cflow.runtime.engine import Engine
from cflow.runtime.executor import Executor

_MOST_FILLING_TOKENS = 64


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
    """Calling it runs the workload once, and gives tokens per second over all sequences.

    An expert cache would remember the experts of tokens that came again. So with one, every call
    leaves new `ids` for the next.
    """

    def __init__(self, engine: Engine, work: Workload) -> None:
        self.engine, self.work = engine, work
        self.sequences = range(engine.options.sequences)
        self.vocab_size = engine.model.spec.vocab_size
        self.ids = work.ids(self.vocab_size)
        self._generator = np.random.default_rng(1)
        with engine.take_over() as executor:
            for sequence in self.sequences:
                self._read_prompt(executor, range(work.depth), sequence)

    def __call__(self) -> float:
        with self.engine.take_over() as executor:
            turn = time_tokens(self._steps(executor))
        if self.engine.options.expert_cache_bytes:
            self.vary()
        return turn.tokens_per_second

    def vary(self) -> None:
        """Other tokens next time, so that a short workload does not keep its experts in cache."""
        self.ids = self._generator.integers(self.vocab_size, size=len(self.ids)).tolist()

    def _steps(self, executor: Executor) -> Iterator[int]:
        positions = range(self.work.depth, self.work.context)
        if self.work.prefill:
            for sequence in self.sequences:
                self._read_prompt(executor, positions, sequence)
                yield len(positions)
        elif len(self.sequences) == 1:
            yield from decoding(executor, ((self.ids[at], at) for at in positions))
        else:
            for position in positions:
                executor.forward_batch([self._token(position, n) for n in self.sequences])
                yield len(self.sequences)

    def _token(self, position: int, sequence: int) -> tuple[int, int, int]:
        return (self.ids[position] + sequence) % self.vocab_size, position, sequence

    def _read_prompt(self, executor: Executor, positions: range, sequence: int) -> None:
        tokens = [self._token(position, sequence) for position in positions]
        for _ in executor.forward(tokens, len(tokens) - 1):
            pass


def fill_expert_cache(runner: EngineRunner) -> None:
    """Run until the cache is as warm as in a long text, or nearly. Until it has been filled twice
    over, it may still hold what came before."""
    engine = runner.engine
    if not engine.options.expert_cache_bytes:
        return
    frames, before = frames_for(engine.executor.decoder.plan), engine.expert_counts
    for _ in range(0, _MOST_FILLING_TOKENS, runner.work.tokens):
        runner()
        counts = engine.expert_counts - before
        if counts.misses + counts.guessed >= 2 * frames:
            return


def hit_rate_since(engine: Engine, before: ExpertCounts) -> float | None:
    """None if the engine has no expert cache."""
    counts = engine.expert_counts - before
    return counts.hit_rate if engine.options.expert_cache_bytes and counts.needed else None


def about_expert_cache(hit_rate: str) -> str:
    return (
        f"The expert cache hit {hit_rate}. It was warm, and every turn had new random tokens. A "
        "real text chooses other experts: cflow.expert_hits gives its hit rate."
    )
