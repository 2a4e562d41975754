"""Which tile is fastest here, and whether that follows the misses."""

import statistics
from dataclasses import dataclass
from itertools import product
from typing import Any

from cflow.analysis.misses import matvec_misses
from cflow.analysis.subject import one_matrix
from cflow.analysis.traffic import streamed_bytes
from cflow.measure.compare import Comparison, compare
from cflow.model.model import Model
from cflow.model.random_weights import random_model
from cflow.model.tiles import DEFAULT_TILE, tile_name
from cflow.model.weights import Progress
from cflow.runtime.engine import engine_with
from cflow.runtime.options import DEFAULT_PREFETCH_BYTES

_GRID = list(product((16, 64, 128, 512), (64, 256, 1024, 4096, 16384)))
_MATRIX = (1024, 16384)
_TILES = [(32, 256), (128, 128), (512, 256), (32, 1024), (128, 1024), (32, 16384), (128, 4096)]
_PREFETCHES = (0, 2048, 4096, 12288)


@dataclass(frozen=True)
class TilePoint:
    tile: tuple[int, int]
    l1_misses: int  # simulated
    gb_per_second: float  # measured


def tile_grid(*, quant: str, activations: str, progress: Progress | None = None) -> list[TilePoint]:
    """One wide matrix in every tile shape. Each is timed in turns with the default shape, so that a
    slow spell of the machine does not show up as a slow tile."""
    model = in_memory(random_model(one_matrix(*_MATRIX), quant=quant))
    size = streamed_bytes(model.spec._graph, model._weights.layout(model.spec._graph, DEFAULT_TILE))
    options = {"model": model, "threads": 1, "activations": activations}
    results = []
    for index, tile in enumerate(_GRID):
        if progress:
            progress(index, len(_GRID))
        results.append(compare(options, options | {"tile": tile}, seconds=0.1))
    usual = statistics.median(result.a_tokens_per_second for result in results) * size / 1e9
    return [
        TilePoint(
            tile,
            matvec_misses(*_MATRIX, tile=tile, quant=quant, activations=activations).l1,
            usual * result.ratio.value,
        )
        for tile, result in zip(_GRID, results, strict=True)
    ]


def in_memory(model: Model) -> Model:
    """The model with its tiles as its source, so that other tilings are copies of those."""
    packed = model._weights.packed(model.spec._graph, DEFAULT_TILE)
    return Model(model.spec, packed, model.tokenizer, model._card, model._trained_graph)


@dataclass(frozen=True)
class Tuning:
    """Measured. Each candidate took turns with the defaults."""

    trials: tuple[tuple[dict[str, Any], Comparison], ...]

    @property
    def best(self) -> dict[str, Any]:
        """The Engine's options. A default stays unless a candidate is clearly faster."""
        best = {"tile": DEFAULT_TILE, "prefetch_bytes": DEFAULT_PREFETCH_BYTES}
        for change, result in sorted(self.trials, key=lambda trial: trial[1].ratio.value):
            best |= change if result.verdict == "b is faster" else {}
        return best

    def __repr__(self) -> str:
        lines = [
            f"Measured against tiles of {tile_name(DEFAULT_TILE)} and "
            f"prefetch_bytes={DEFAULT_PREFETCH_BYTES}:"
        ]
        for change, result in self.trials:
            ((name, value),) = change.items()
            verdict = {"b is faster": "faster", "a is faster": "slower"}.get(
                result.verdict, result.verdict
            )
            lines.append(f"  {f'{name}={value}':<24}{result.ratio!r:<24}{verdict}")
        keywords = ", ".join(f"{name}={value}" for name, value in self.best.items())
        return "\n".join([*lines, f"Best here: cflow.Engine(model, {keywords})"])


def tune(
    model: Model, *, seconds: float, progress: Progress | None = None, **engine_options: Any
) -> Tuning:
    model = in_memory(model)
    trials = []
    changes: list[dict[str, Any]] = [
        *({"tile": t} for t in _TILES),
        *({"prefetch_bytes": p} for p in _PREFETCHES),
    ]
    with engine_with(model, engine_options | {"context": 64}) as usual:
        for index, change in enumerate(changes):
            if progress:
                progress(index, len(changes))
            trials.append(
                (
                    change,
                    compare(usual, {"model": model, **engine_options, **change}, seconds=seconds),
                )
            )
    return Tuning(tuple(trials))
