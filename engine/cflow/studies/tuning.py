"""Which tile, prefetch distance and read streams are fastest for a model on this computer."""

from dataclasses import dataclass
from typing import Any

from cflow.measure.compare import compare
from cflow.measure.estimate import Ratio
from cflow.measure.ratios import FASTER, change
from cflow.runtime.engine import engine_with
from cflow.studies.timing_models import in_memory
from cflow.weights.model import Model
from cflow.weights.sources import Progress
from cflow.weights.tiles import PAPER_TILE, WIDE_TILE

_TILES = [
    PAPER_TILE,
    WIDE_TILE,
    (32, 256),
    (128, 128),
    (512, 256),
    (32, 1024),
    (32, 16384),
    (128, 4096),
]
_TUNED = ("tile", "prefetch_bytes", "read_streams")
_PREFETCHES = (0, 2304, 4096, 8192, 12288)


@dataclass(frozen=True)
class Tuning:
    """Measured. Each candidate took turns with the defaults."""

    defaults: dict[str, Any]
    trials: tuple[tuple[dict[str, Any], Ratio], ...]

    @property
    def best(self) -> dict[str, Any]:
        """The Engine's options. A default stays unless a candidate is clearly faster."""
        best = dict(self.defaults)
        for option, ratio in sorted(self.trials, key=lambda trial: trial[1].value):
            if change(ratio) == FASTER:
                best |= option
        return best

    def __repr__(self) -> str:
        lines = [f"Measured against {_keywords(self.defaults)}:"]
        for option, ratio in self.trials:
            lines.append(f"  {_keywords(option):<24}{ratio!r:<24}{change(ratio)}")
        return "\n".join([*lines, f"Best here: cflow.Engine(model, {_keywords(self.best)})"])


def tune(
    model: Model, *, seconds: float, progress: Progress | None = None, **engine_options: Any
) -> Tuning:
    model = in_memory(model)
    trials = []
    with engine_with(model, engine_options | {"context": 64}) as usual:
        defaults = {name: getattr(usual.options, name) for name in _TUNED}
        candidates: list[dict[str, Any]] = [{"tile": t} for t in _TILES if t != defaults["tile"]]
        candidates += [{"prefetch_bytes": size} for size in _PREFETCHES]
        candidates.append({"read_streams": 1 if defaults["read_streams"] == 2 else 2})
        for index, option in enumerate(candidates):
            if progress:
                progress(index, len(candidates))
            result = compare(usual, {"model": model, **engine_options, **option}, seconds=seconds)
            trials.append((option, result.ratio))
    return Tuning(defaults, tuple(trials))


def _keywords(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items())
