"""What a row of the scorecard is, and what its test is given."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cflow.measure.compare import Configuration, compare
from cflow.measure.estimate import Ratio
from cflow.model.presets import preset
from cflow.studies.scorecard import MEASURED, Finding
from cflow.studies.timing_models import cloned_model
from cflow.weights.model import Model
from cflow.weights.sources import Progress


@dataclass
class Lab:
    """What the claims share: a time budget, and one model too large for the caches."""

    quick: bool
    progress: Progress | None

    @functools.cached_property
    def model(self) -> Model:
        shape = {"layers": 8, "dense_width": 4096} if self.quick else {}
        return cloned_model(preset("standard", size="deep", **shape), "q4_0")

    @property
    def about(self) -> str:
        spec = self.model.spec
        return f"{spec.layers} layers of width {spec.width} with random weights"

    @property
    def seconds(self) -> float:
        """How long one comparison takes."""
        return 0.4 if self.quick else 4.0

    def gain(self, control: Configuration, other: Configuration) -> Ratio:
        """The speed of `other` over that of `control`."""
        return compare(control, other, seconds=self.seconds, progress=self.progress).ratio


class Row(NamedTuple):
    claim: str
    source: str  # what its authors report
    test: Callable[[Lab], Finding]
    basis: str = MEASURED
