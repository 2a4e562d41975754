"""A fair A/B: two configurations take many short turns, and the answer may be "no difference"."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from cflow.errors import check_number, require
from cflow.measure.ratios import (
    FASTER,
    NO_DIFFERENCE,
    SLOWER,
    Ratio,
    change,
    paired_ratio,
    take_turns,
)
from cflow.measure.workload import EngineRunner, Workload
from cflow.model.model import Model
from cflow.model.weights import Progress
from cflow.runtime.engine import Engine, engine_with

Configuration = Model | Engine | Mapping[str, Any]
_TURN_SECONDS, _BLOCKS, _CONTEXT = 0.015, 12, 64


@dataclass(frozen=True)
class Comparison:
    """Measured. `ratio` is b's speed over a's, with its 95% interval."""

    a_tokens_per_second: float
    b_tokens_per_second: float
    ratio: Ratio

    @property
    def verdict(self) -> str:
        return {FASTER: "b is faster", SLOWER: "a is faster"}.get(change(self.ratio), NO_DIFFERENCE)

    def __repr__(self) -> str:
        speeds = f"a {self.a_tokens_per_second:,.1f} tok/s, b {self.b_tokens_per_second:,.1f} tok/s"
        return (
            f"{self.verdict.capitalize()}: b runs at {self.ratio} the speed of a (measured; "
            f"{speeds})"
        )


def compare(
    a: Configuration, b: Configuration, *, seconds: float = 4.0, progress: Progress | None = None
) -> Comparison:
    """Each side is a Model, an Engine, or a dict of "model" and the Engine's options."""
    check_number("seconds", seconds, 0, above=True)
    with ExitStack() as stack:
        return compare_runs(_runner(a, stack), _runner(b, stack), seconds, progress)


def compare_runs(
    a: Callable[[], float], b: Callable[[], float], seconds: float, progress: Progress | None = None
) -> Comparison:
    """Turns that are close in time share their noise, so they are not independent. They are
    therefore pooled into a few blocks, and the interval comes from the blocks' medians."""
    medians: list[list[float]] = [[], []]
    for block in range(_BLOCKS):
        if progress:
            progress(block, _BLOCKS)
        speeds: list[list[float]] = [[], []]
        deadline = time.perf_counter() + seconds / _BLOCKS
        while not speeds[0] or time.perf_counter() < deadline:
            for side, turns in zip(speeds, take_turns([a, b], 2), strict=True):
                side += turns
        typical = statistics.median(speeds[0])
        medians[0].append(typical)
        medians[1].append(typical * statistics.median(y / x for x, y in zip(*speeds, strict=True)))
    return Comparison(
        statistics.median(medians[0]),
        statistics.median(medians[1]),
        paired_ratio(medians[1], medians[0]),
    )


def short_runner(engine: Engine) -> Callable[[], float]:
    """A turn of a few tokens, after one more that wakes the workers and refills the caches."""
    warm_up = EngineRunner(engine, Workload(1))
    speed = max(warm_up() for _ in range(3)) / engine._options.sequences
    most = min(_CONTEXT, engine._options.context)
    turn = EngineRunner(engine, Workload(max(1, min(round(speed * _TURN_SECONDS), most))))

    def run() -> float:
        if speed * _TURN_SECONDS > 1:  # a slower token is too large for any cache
            warm_up()
        turn.vary()
        return turn()

    return run


def _runner(configuration: Configuration, stack: ExitStack) -> Callable[[], float]:
    if isinstance(configuration, Engine):
        return short_runner(configuration)
    options = (
        dict(configuration) if isinstance(configuration, Mapping) else {"model": configuration}
    )
    require(
        "model" in options, 'A configuration needs a model, as in {"model": model, "threads": 1}.'
    )
    model = options.pop("model")
    return short_runner(stack.enter_context(engine_with(model, {"context": _CONTEXT} | options)))
