"""Tiling makes two changes to a row-major matrix. This makes them one at a time."""

from dataclasses import dataclass

from cflow.analysis.misses import matvec_misses
from cflow.measure.compare import compare
from cflow.measure.estimate import Ratio
from cflow.model.isolated import one_matrix
from cflow.studies.timing_models import in_memory
from cflow.weights.random import random_model
from cflow.weights.sources import Progress
from cflow.weights.tiles import PAPER_TILE, ROW_MAJOR, Tile

ROWS, COLUMNS = 2048, 32768
# A tile as wide as the matrix has its rows interleaved in panels, and its columns are not cut.
LAYOUTS: dict[str, Tile] = {
    "row-major": ROW_MAJOR,
    "panels": (PAPER_TILE[0], COLUMNS),
    "panels in tiles": PAPER_TILE,
}


@dataclass(frozen=True)
class LayoutResult:
    name: str
    l1_misses: int  # simulated
    gain: Ratio | None  # measured: its speed over that of the layout before it, if there is one


def panels_and_tiles(
    *, quant: str, activations: str, progress: Progress | None = None
) -> list[LayoutResult]:
    """Every layout gets one thread and one read stream, so that only the order of bytes differs."""
    model = in_memory(random_model(one_matrix(ROWS, COLUMNS), quant=quant))
    options = {"model": model, "threads": 1, "read_streams": 1, "activations": activations}
    results: list[LayoutResult] = []
    for name, tile in LAYOUTS.items():
        if progress:
            progress(len(results), len(LAYOUTS))
        gain = None
        if results:
            before = options | {"tile": LAYOUTS[results[-1].name]}
            gain = compare(before, options | {"tile": tile}, seconds=1).ratio
        misses = matvec_misses(ROWS, COLUMNS, tile=tile, quant=quant, activations=activations)
        results.append(LayoutResult(name, misses.l1, gain))
    return results
