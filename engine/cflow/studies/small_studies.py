"""Four studies that take seconds. Each tries several settings, and compares their speeds.

- `tune`: which tile, prefetch distance and read streams are fastest for a model on this computer?
- `panels_and_tiles`: tiling makes two changes to a row-major matrix. What is each one worth?
- `tile_grid`: in many shapes of tile, does the speed of one wide matrix follow its misses?
- `delay_gains`: where do the delays start to pay, by the cost model?
"""

import statistics
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, TypeVar

from cflow.analysis.cost import Prediction
from cflow.analysis.misses import matvec_misses
from cflow.analysis.model_bytes import streamed_bytes
from cflow.host.machine import Machine
from cflow.measure.compare import compare
from cflow.measure.estimate import Ratio
from cflow.measure.prediction import predict
from cflow.measure.ratios import FASTER, change
from cflow.model.isolated import one_matrix
from cflow.model.spec import ModelSpec
from cflow.runtime.engine import engine_with
from cflow.weights.model import Model
from cflow.weights.random import random_model
from cflow.weights.sources import Progress
from cflow.weights.tiles import PAPER_TILE, ROW_MAJOR, WIDE_TILE, Tile
from cflow.weights.timing_models import in_memory

Item = TypeVar("Item")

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
    """The measured speed of each candidate over that of the defaults, with which it took turns."""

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


def tuned_by_default() -> ModelSpec:
    """The shape that is tuned when no model is named."""
    # Importing it wires several large graphs, which the workbench's first screen would wait for.
    from cflow.studies.geometries import GEOMETRIES

    return GEOMETRIES["smollm2-135m"]


def tune(
    model: Model, *, seconds: float, progress: Progress | None = None, **engine_options: Any
) -> Tuning:
    """Compare each candidate for one option with the engine's defaults, for `seconds` each."""
    model = in_memory(model)
    trials = []
    with engine_with(model, engine_options | {"context": 64}) as usual:
        defaults = {name: getattr(usual.options, name) for name in _TUNED}
        candidates: list[dict[str, Any]] = [{"tile": t} for t in _TILES if t != defaults["tile"]]
        candidates += [{"prefetch_bytes": size} for size in _PREFETCHES]
        candidates.append({"read_streams": 1 if defaults["read_streams"] == 2 else 2})
        for option in _with_progress(candidates, progress):
            result = compare(usual, {"model": model, **engine_options, **option}, seconds=seconds)
            trials.append((option, result.ratio))
    return Tuning(defaults, tuple(trials))


ROWS, COLUMNS = 2048, 32768
# A tile as wide as the matrix has its rows interleaved in panels, and its columns are not cut.
LAYOUTS: dict[str, Tile] = {
    "row-major": ROW_MAJOR,
    "panels": (PAPER_TILE[0], COLUMNS),
    "panels in tiles": PAPER_TILE,
}


@dataclass(frozen=True)
class LayoutResult:
    """The misses and the speed of one of the LAYOUTS."""

    name: str
    l1_misses: int  # simulated
    gain: Ratio | None  # measured: its speed over that of the layout before it, if there is one


def panels_and_tiles(
    *,
    quant: str,
    activations: str,
    machine: Machine | None = None,
    progress: Progress | None = None,
) -> list[LayoutResult]:
    """Make the two changes of tiling one at a time, and measure each against the layout before."""
    options = _options_for_one_matrix((ROWS, COLUMNS), quant, activations)
    results: list[LayoutResult] = []
    for name, tile in _with_progress(LAYOUTS.items(), progress):
        gain = None
        if results:
            before = options | {"tile": LAYOUTS[results[-1].name]}
            gain = compare(before, options | {"tile": tile}, seconds=1).ratio
        misses = matvec_misses(
            ROWS, COLUMNS, tile=tile, quant=quant, activations=activations, machine=machine
        )
        results.append(LayoutResult(name, misses.l1, gain))
    return results


_GRID = list(product((16, 64, 128, 512), (64, 256, 1024, 4096, 16384)))
_MATRIX = (1024, 16384)


@dataclass(frozen=True)
class TilePoint:
    """The misses and the speed of one shape of tile."""

    tile: tuple[int, int]
    l1_misses: int  # simulated
    gb_per_second: float  # measured


def tile_grid(
    *,
    quant: str,
    activations: str,
    machine: Machine | None = None,
    progress: Progress | None = None,
) -> list[TilePoint]:
    """Simulate and time one matrix in each shape of tile.

    Each shape takes turns with the default one, so that a slow spell of the machine does not show
    up as a slow tile.
    """
    options = _options_for_one_matrix(_MATRIX, quant, activations)
    size = streamed_bytes(options["model"].spec.graph, options["model"].layout())
    results = [
        compare(options, options | {"tile": tile}, seconds=0.1)
        for tile in _with_progress(_GRID, progress)
    ]
    usual = statistics.median(result.a_tokens_per_second for result in results) * size / 1e9
    return [
        TilePoint(
            tile,
            matvec_misses(
                *_MATRIX, tile=tile, quant=quant, activations=activations, machine=machine
            ).l1,
            usual * result.ratio.value,
        )
        for tile, result in zip(_GRID, results, strict=True)
    ]


def delay_gains(
    model: Model | ModelSpec, machine: Machine, options: dict[str, Any], progress: Progress
) -> tuple[Prediction, list[list[float]]]:
    """The prediction without delays, and gains[δe][δd] over it.

    Without experts there is only the row δe = 0, and without a dense FFN only the column δd = 0.
    The machine is an imagined one, and has as much RAM as the model needs.
    """
    machine = machine.replace(ram_bytes=None)
    spec = model.spec if isinstance(model, Model) else model
    delays = range(min(spec.layers, 3) + 1)
    dense_delays = delays if "dense_delay" in spec.graph.knobs else range(1)
    expert_delays = delays if spec.graph.has_experts else range(1)

    @cache
    def predicted(dense: int, expert: int) -> Prediction:
        progress(expert, len(expert_delays))
        delayed = model.replace(dense_delay=dense, expert_delay=expert)
        return predict(delayed, machine=machine, **options)

    plain = predicted(0, 0)
    return plain, [
        [plain.seconds / predicted(d, e).seconds for d in dense_delays] for e in expert_delays
    ]


def _keywords(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


def _options_for_one_matrix(shape: tuple[int, int], quant: str, activations: str) -> dict[str, Any]:
    """A random matrix on one thread and one read stream, so that tiles differ only in order."""
    model = in_memory(random_model(one_matrix(*shape), quant=quant))
    return {"model": model, "threads": 1, "read_streams": 1, "activations": activations}


def _with_progress(items: Collection[Item], progress: Progress | None) -> Iterator[Item]:
    """The items, with a report to `progress` before each."""
    for index, item in enumerate(items):
        if progress:
            progress(index, len(items))
        yield item
