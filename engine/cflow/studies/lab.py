"""What the test of a claim is given, and the two ways in which it times engines."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from cflow.host.files import PathLike
from cflow.measure.compare import Side, compare
from cflow.measure.estimate import Ratio
from cflow.measure.ratios import take_turns, typical
from cflow.measure.workload import EngineRunner, Workload
from cflow.model.presets import preset
from cflow.runtime.engine import engine_with
from cflow.weights.model import Model
from cflow.weights.sources import Progress
from cflow.weights.timing_models import cloned_model


@dataclass
class Lab:
    """What the tests share: a time budget, texts, and one model too large for the caches."""

    quick: bool
    progress: Progress | None = None
    corpus: PathLike = "tinystories"  # for the tests that train
    validation: PathLike = "tinystories-valid"

    @functools.cached_property
    def model(self) -> Model:
        shape = {"layers": 8, "dense_width": 4096} if self.quick else {}
        return cloned_model(preset("standard", size="deep", **shape), "q4_0")

    def free_model(self) -> None:
        vars(self).pop("model", None)

    @property
    def about(self) -> str:
        """The model, as a method describes it."""
        spec = self.model.spec
        return f"{spec.layers} layers of width {spec.width} with random weights"

    @property
    def seconds(self) -> float:
        """How long one comparison takes."""
        return 0.4 if self.quick else 4.0

    def allow_cancel(self) -> None:
        """Call `progress`, which cancels the test by raising an error."""
        if self.progress:
            self.progress(0, 1)

    def gain(self, control: Side, other: Side) -> Ratio:
        """The speed of `other` over that of `control`. A bare model runs from RAM."""
        sides = (control, other)
        a, b = ({"model": s, "storage": "ram"} if isinstance(s, Model) else s for s in sides)
        return compare(a, b, seconds=self.seconds, progress=self.progress).ratio

    def speeds(self, runs: Sequence[tuple[Model, Workload, dict[str, Any]]]) -> list[list[float]]:
        """Tokens a second of each run, round by round. Each turn first refills the caches."""
        with ExitStack() as stack:
            runners = []
            for model, work, options in runs:
                self.allow_cancel()
                engine = engine_with(model, {"storage": "ram", **options, "context": work.context})
                runners.append(_warmed(EngineRunner(stack.enter_context(engine), work)))
            return take_turns(runners, 4 if self.quick else 14)


def typical_curve(x: Iterable[Any], speeds: Iterable[Sequence[float]]) -> list[tuple[Any, float]]:
    """A point for each run: its place on the x axis, and the typical speed of its rounds."""
    return list(zip(x, map(typical, speeds), strict=True))


def _warmed(runner: EngineRunner) -> Callable[[], float]:
    def run() -> float:
        runner()
        runner.vary()
        return runner()

    return run
