"""A fair A/B: two configurations take many short turns, and the answer may be "no difference"."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from cflow.errors import check_callback, check_number, require
from cflow.measure.crossover import both_ways, can_swap
from cflow.measure.estimate import CONFIDENCE, Ratio
from cflow.measure.ratios import (
    FASTER,
    NO_DIFFERENCE,
    SLOWER,
    change,
    paired_ratio,
    take_turns,
    typical,
)
from cflow.measure.steps import StepTimer
from cflow.measure.workload import EngineRunner, Workload, about_expert_cache, hit_rate_since
from cflow.model.hyperparameters import settings_of
from cflow.runtime.engine import Engine, engine_with, options_of
from cflow.weights.model import Model
from cflow.weights.sources import Progress

Side = Model | Engine | Mapping[str, Any]
Run = Callable[[], float]  # one turn, which gives its speed
Block = tuple[float, float]  # the speeds of a and b, over a few turns
_TURN_SECONDS, _BLOCKS, _CONTEXT = 0.015, 12, 64
_MOST_DIFFERENCES = 4


@dataclass(frozen=True)
class Comparison:
    """The measured speeds of two sides. `ratio` is b's speed over a's, with its 95% interval."""

    a_tokens_per_second: float
    b_tokens_per_second: float
    ratio: Ratio
    differences: str = ""  # between the two sides, in words
    hit_rates: tuple[float | None, float | None] = (None, None)  # of a's expert cache, and b's

    @property
    def verdict(self) -> str:
        return {FASTER: "b is faster", SLOWER: "a is faster"}.get(change(self.ratio), NO_DIFFERENCE)

    def __repr__(self) -> str:
        verdict = "no clear difference" if self.verdict == NO_DIFFERENCE else self.verdict
        speeds = f"a {self.a_tokens_per_second:,.1f} tok/s, b {self.b_tokens_per_second:,.1f} tok/s"
        result = f"Measured: {verdict}.\nb runs at {self.ratio} the speed of a ({speeds})."
        sides = zip("ab", self.hit_rates, strict=True)
        hits = " and ".join(f"{rate:.0%} in {side}" for side, rate in sides if rate is not None)
        return "\n".join(
            filter(None, [result, self.differences, hits and about_expert_cache(hits)])
        )


def compare(
    a: Side, b: Side, *, seconds: float = 4.0, progress: Progress | None = None
) -> Comparison:
    """Time two sides in turns. Each side is a Model, an Engine, or a dict of "model" and the
    Engine's options."""
    check_callback("progress", progress)
    check_number("seconds", seconds, 0, above=True)
    with ExitStack() as stack:
        first, second = _engine(a, stack, beside=_model_of(b)), _engine(b, stack)
        result = _compare_engines(
            first, second, lambda x, y: (short_runner(x), short_runner(y)), seconds, progress
        )
    return dataclasses.replace(result, differences=_differences(*map(_settings, (first, second))))


def compare_at(
    a: Engine,
    b: Engine,
    positions: tuple[int, int],
    *,
    seconds: float = 4.0,
    progress: Progress | None = None,
) -> Comparison:
    """As `compare`, but each side decodes at its own fixed position of the context."""
    check_number("seconds", seconds, 0, above=True)
    at_a, at_b = positions
    result = _compare_engines(
        a, b, lambda x, y: (step_runner(x, at_a), step_runner(y, at_b)), seconds, progress
    )
    sides = {"position": at_a} | _settings(a), {"position": at_b} | _settings(b)
    return dataclasses.replace(result, differences=_differences(*sides))


def _compare_engines(
    a: Engine,
    b: Engine,
    runners: Callable[[Engine, Engine], tuple[Run, Run]],
    seconds: float,
    progress: Progress | None,
) -> Comparison:
    """The comparison of two engines. `runners` makes the two sides' turns, from the engines or from
    copies in swapped memory."""
    if not can_swap(a, b, seconds):
        runs = runners(a, b)
        a_before, b_before = a.expert_counts, b.expert_counts
        result = compare_runs(*runs, seconds, progress)
        hit_rates = hit_rate_since(a, a_before), hit_rate_since(b, b_before)
        return dataclasses.replace(result, hit_rates=hit_rates)
    with closing(both_ways(a, b)) as halves:
        return _compare_halves((runners(x, y) for x, y in halves), seconds, progress)


def compare_runs(a: Run, b: Run, seconds: float, progress: Progress | None = None) -> Comparison:
    return _compare_halves([(a, b), (a, b)], seconds, progress)


def _compare_halves(
    halves: Iterable[tuple[Run, Run]], seconds: float, progress: Progress | None
) -> Comparison:
    """The comparison over two halves of the time. Turns that are close in time share their noise,
    so they are not independent. They are therefore pooled into a few blocks, and the interval comes
    from the blocks' medians."""
    blocks: list[Block] = []
    for a, b in halves:
        for _ in range(_BLOCKS // 2):
            if progress:
                progress(len(blocks), _BLOCKS)
            blocks.append(time_block(a, b, seconds / _BLOCKS))
    return comparison_of(blocks)


def comparison_of(blocks: Sequence[Block], confidence: float = CONFIDENCE) -> Comparison:
    first, second = zip(*blocks, strict=True)
    return Comparison(
        typical(first), typical(second), paired_ratio(second, first, confidence=confidence)
    )


def time_block(a: Run, b: Run, seconds: float) -> Block:
    """a's median speed, and that times the median ratio of neighbouring turns."""
    speeds: list[list[float]] = [[], []]
    deadline = time.perf_counter() + seconds
    while not speeds[0] or time.perf_counter() < deadline:
        for side, turns in zip(speeds, take_turns([a, b], 2), strict=True):
            side += turns
    of_a = statistics.median(speeds[0])
    return of_a, of_a * statistics.median(y / x for x, y in zip(*speeds, strict=True))


def short_runner(engine: Engine) -> Run:
    """A turn of a few tokens, after one more that wakes the workers and refills the caches."""
    one_token = EngineRunner(engine, Workload(1))
    speed = max(one_token() for _ in range(3)) / engine.options.sequences
    most = min(_CONTEXT, engine.options.context)
    turn = EngineRunner(engine, Workload(max(1, min(round(speed * _TURN_SECONDS), most))))
    turn.warm_up()

    def run() -> float:
        if speed * _TURN_SECONDS > 1:  # a slower token is too large for any cache
            one_token()
        turn.vary()
        return turn()

    return run


def step_runner(engine: Engine, position: int) -> Run:
    """As `short_runner`, but every step is at `position`."""
    if engine.options.expert_cache_bytes:
        EngineRunner(engine, Workload(1)).warm_up()
    return turns_of(StepTimer(engine, position))


def turns_of(timer: StepTimer) -> Run:
    """A timer's turns. The other side's turn evicts our weights from the caches, so a quick step is
    first taken untimed. A slower one is too large for any cache."""
    step_seconds = 1 / timer.speed(0)

    def run() -> float:
        nonlocal step_seconds
        if step_seconds < _TURN_SECONDS:
            timer.step()
        speed = timer.speed(_TURN_SECONDS)
        step_seconds = min(step_seconds, 1 / speed)  # a busy moment must not end the warming
        return speed

    return run


def _model_of(side: Side) -> Model | None:
    """The model of a side that has no engine yet."""
    model = side.get("model") if isinstance(side, Mapping) else side
    return model if isinstance(model, Model) else None


def _engine(side: Side, stack: ExitStack, beside: Model | None = None) -> Engine:
    if isinstance(side, Engine):
        return side
    options = dict(side) if isinstance(side, Mapping) else {"model": side}
    require(
        "model" in options, 'A configuration needs a model, as in {"model": model, "threads": 1}.'
    )
    model = options.pop("model")
    return stack.enter_context(engine_with(model, {"context": _CONTEXT} | options, beside))


def _settings(engine: Engine) -> dict[str, Any]:
    model = engine.model
    return settings_of(model.spec) | {"quant": model.quant} | options_of(engine)


def _differences(*sides: Mapping[str, Any]) -> str:
    names = [name for name in sides[0] if sides[0][name] != sides[1][name]][:_MOST_DIFFERENCES]
    first, second = (", ".join(f"{name}={side[name]!r:.40}" for name in names) for side in sides)
    return f"a has {first}; b has {second}." if names else ""
