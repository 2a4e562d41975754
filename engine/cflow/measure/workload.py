"""What a benchmark times, and how our own engine runs it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from cflow.fields import Meta, check_fields
from cflow.measure.timer import decoding, time_tokens
from cflow.quants.formats import Floats
from cflow.runtime.disk.expert_cache import frames_for
from cflow.runtime.disk.read_queue import ExpertCounts
from cflow.runtime.engine import Engine
from cflow.runtime.executor import Executor
from cflow.weights.sources import Progress

_MOST_FILLING_TOKENS = 64


@dataclass(frozen=True)
class Workload:
    """The work to time: `tokens` random tokens after `depth` others, singly or as one prompt."""

    tokens: Annotated[int, Meta(ge=1, le=1 << 20)] = 128
    depth: Annotated[int, Meta(ge=0, le=1 << 20)] = 0
    prefill: bool = False

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def context(self) -> int:
        return self.depth + self.tokens

    def ids(self, vocab_size: int) -> list[int]:
        """Random tokens, which choose varied experts. A model's own output might repeat a few."""
        return np.random.default_rng(0).integers(vocab_size, size=self.context).tolist()

    def __str__(self) -> str:
        depth = f" at depth {self.depth}" if self.depth else ""
        return f"{'prefill' if self.prefill else 'decode'} of {self.tokens} tokens{depth}"


class EngineRunner:
    """A workload on an engine. A call runs it once, and gives tokens a second over all sequences.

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
            lap = time_tokens(self._steps(executor))
        if self.engine.options.expert_cache_bytes:
            self.vary()
        return lap.tokens_per_second

    def last_logits(self) -> Floats:
        """Compute the timed tokens of the first sequence, and give the logits after them. Ask
        before any timed run: a recurrent state or a window cannot go back to the depth exactly,
        which changes the numbers of later runs, but not their work."""
        tokens = [self._token(at, 0) for at in range(self.work.depth, self.work.context)]
        with self.engine.take_over() as executor:
            steps = [step.copy() for step in executor.forward(tokens, len(tokens) - 1)]
            return np.concatenate(steps)[-1]

    def vary(self) -> None:
        """Choose other tokens, so that a short workload does not keep its experts in the cache."""
        self.ids = self._generator.integers(self.vocab_size, size=len(self.ids)).tolist()

    def warm_up(self) -> None:
        """Fill the expert cache, if there is one."""
        fill_expert_cache(self.engine, self, math.ceil(_MOST_FILLING_TOKENS / self.work.tokens))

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


def fill_expert_cache(
    engine: Engine, run: Callable[[], object], most_runs: int, progress: Progress | None = None
) -> None:
    """Repeat `run`, which decodes, until the cache is about as warm as in a long text. Until it
    has been filled twice over, it may still hold what came before."""
    if not engine.options.expert_cache_bytes:
        return
    frames, before = frames_for(engine.executor.decoder.plan), engine.expert_counts
    for done in range(most_runs):
        if progress:
            progress(done, most_runs)
        run()
        counts = engine.expert_counts - before
        if counts.misses + counts.guessed >= 2 * frames:
            return


def hit_rate_since(engine: Engine, before: ExpertCounts) -> float | None:
    """The expert cache's hit rate since those counts, or None if the engine has no cache."""
    counts = engine.expert_counts - before
    return counts.hit_rate if engine.options.expert_cache_bytes and counts.needed else None


def about_expert_cache(hit_rate: str) -> str:
    return (
        f"The expert cache hit {hit_rate}. It was warm, and every turn had new random tokens. A "
        "real text chooses other experts: cflow.expert_hits gives its hit rate."
    )
