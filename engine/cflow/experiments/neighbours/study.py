"""What a study is given, and what it gives back: an answer, a verdict and the curves behind
them."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cflow.host.files import PathLike
from cflow.host.limits import require_memory
from cflow.host.memory import allocate
from cflow.measure.ratios import take_turns
from cflow.measure.workload import EngineRunner, Workload
from cflow.model.model import Model
from cflow.model.random_weights import random_model
from cflow.model.spec import ModelSpec
from cflow.model.tiles import DEFAULT_TILE
from cflow.model.weights import Packed, Progress, pack_entry
from cflow.runtime.engine import engine_with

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


def medians(speeds: Sequence[Sequence[float]]) -> list[float]:
    return [statistics.median(rounds) for rounds in speeds]


def _warmed(runner: EngineRunner) -> Callable[[], float]:
    def run() -> float:
        runner()
        runner.vary()
        return runner()

    return run


def cloned_model(spec: ModelSpec, quant: str, distinct_experts: int = 32) -> Model:
    """Random weights for timing alone, made quickly: a matrix is a copy of an earlier one of its
    shape, and an expert of one of the first few. Each copy has memory of its own,
    and routers differ."""
    model = random_model(spec, quant=quant)
    layout = model._weights.layout(spec._graph, DEFAULT_TILE)
    source = model._weights.source
    require_memory(
        layout.size_bytes,
        f"A model of {spec.parameters / 1e9:.2g} B parameters",
        "Try on a larger machine.",
    )
    data = allocate(layout.size_bytes, huge_pages=True)
    made = dict[object, np.ndarray]()
    for entry, expert, offset in layout.pieces():
        target = data[offset : offset + entry.size_bytes]
        part = entry.fused.parts[0]
        kind = (part.name.rpartition(".")[2], part.shape, (expert or 0) % distinct_experts)
        if kind in made and part.kind == "matrix":
            np.copyto(target, made[kind])
        else:
            pack_entry(source, entry, expert, DEFAULT_TILE, target)
            made[kind] = target
    return Model(spec, Packed(layout, data))
