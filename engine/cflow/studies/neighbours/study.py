"""What a study is given, and what it gives back: an answer, a verdict and their curves."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from cflow.host.files import PathLike
from cflow.measure.ratios import take_turns, typical
from cflow.measure.workload import EngineRunner, Workload
from cflow.runtime.engine import engine_with
from cflow.weights.model import Model
from cflow.weights.sources import Progress

Curves = dict[str, list[tuple[Any, float]]]


@dataclass(frozen=True)
class Budget:
    quick: bool = True
    progress: Progress | None = None
    corpus: PathLike = "tinystories"
    validation: PathLike = "tinystories-valid"

    def check(self) -> None:
        """Gives the caller a chance to cancel."""
        if self.progress:
            self.progress(0, 1)


@dataclass(frozen=True)
class Plot:
    x: str
    y: str
    curves: Curves
    log: str = ""  # which of "x" and "y" are logarithmic
    marks: list[tuple[float, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Study:
    claim: str
    source: str  # what its authors report
    ours: str
    method: str
    verdict: str
    plots: list[Plot]


def speeds_in_turns(
    budget: Budget, runs: Sequence[tuple[Model, Workload, dict[str, Any]]]
) -> list[list[float]]:
    """Tokens a second of each run, round by round. Each turn first refills the caches."""
    with ExitStack() as stack:
        runners = []
        for model, work, options in runs:
            budget.check()
            engine = stack.enter_context(engine_with(model, options | {"context": work.context}))
            runners.append(_warmed(EngineRunner(engine, work)))
        return take_turns(runners, 4 if budget.quick else 14)


def curve(x: Iterable[Any], y: Iterable[float]) -> list[tuple[Any, float]]:
    return list(zip(x, y, strict=True))


def typical_speeds(speeds: Sequence[Sequence[float]]) -> list[float]:
    return [typical(rounds) for rounds in speeds]


def _warmed(runner: EngineRunner) -> Callable[[], float]:
    def run() -> float:
        runner()
        runner.vary()
        return runner()

    return run
