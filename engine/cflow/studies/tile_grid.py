"""One wide matrix in many tile shapes: does its speed follow its misses?"""

import statistics
from dataclasses import dataclass
from itertools import product

from cflow.analysis.misses import matvec_misses
from cflow.analysis.model_bytes import streamed_bytes
from cflow.measure.compare import compare
from cflow.model.isolated import one_matrix
from cflow.studies.timing_models import in_memory
from cflow.weights.random import random_model
from cflow.weights.sources import Progress

_GRID = list(product((16, 64, 128, 512), (64, 256, 1024, 4096, 16384)))
_MATRIX = (1024, 16384)


@dataclass(frozen=True)
class TilePoint:
    tile: tuple[int, int]
    l1_misses: int  # simulated
    gb_per_second: float  # measured


def tile_grid(*, quant: str, activations: str, progress: Progress | None = None) -> list[TilePoint]:
    """Each shape takes turns with the default one, so that a slow spell of the machine does not
    show up as a slow tile."""
    model = in_memory(random_model(one_matrix(*_MATRIX), quant=quant))
    size = streamed_bytes(model.spec.graph, model.layout())
    options = {"model": model, "threads": 1, "read_streams": 1, "activations": activations}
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
