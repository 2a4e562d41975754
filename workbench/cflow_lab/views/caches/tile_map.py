"""Tile shapes as two heat maps: simulated misses beside measured speed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cflow.studies.small_studies import TilePoint, tile_grid
from cflow.weights.tiles import tile_name
from cflow_lab.drawing.answer import Answer, SideBySide
from cflow_lab.drawing.bars import Cell, heat_map
from cflow_lab.drawing.charts import PAGE_WIDTH, Chart
from cflow_lab.drawing.markup import heading
from cflow_lab.drawing.numbers import number_text
from cflow_lab.session.jobs import Job
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.views.caches.cache_view import CacheView, machine_text
from cflow_lab.widgets.assembly import button
from cflow_lab.widgets.panel import Content

if TYPE_CHECKING:
    from cflow.host.machine import Machine


@question("Timing tile shapes", depends_on=("activations",), timing="paused")
def _tile_grid(subject: Subject, job: Job, quant: str, machine: Machine) -> list[TilePoint]:
    activations = subject.engine_options["activations"]
    return tile_grid(quant=quant, activations=activations, machine=machine, progress=job)


class TileMapView(CacheView):
    def _build(self) -> list[Any]:
        start = button("Simulate and time every tile shape", self.begin_alone)
        return [self._panel(self._answer), start]

    def begin_alone(self) -> None:
        with self._session.lock:
            if self._session.subject:
                self._session.run(_tile_grid, self._subject.main_quant, self._machine)

    def _answer(self) -> Content:
        if points := self._on_request(_tile_grid, self._subject.main_quant, self._machine):
            return tile_map_answer(points, self._machine)
        return heading(
            "Which tile shape is best on this CPU?",
            "One wide matrix is timed in 20 shapes, with the current formats of weights and "
            "activations. It takes about ten seconds.",
        )


def tile_map_answer(points: Sequence[TilePoint], machine: Machine) -> Answer:
    misses = {point.tile: point.l1_misses / 1e3 for point in points}
    speeds = {point.tile: point.gb_per_second for point in points}
    spreads = [max(values.values()) / min(values.values()) for values in (misses, speeds)]
    maps = [
        _map(misses, "thousand L1 misses, simulated", low_is_better=True),
        _map(speeds, "GB/s, measured", low_is_better=False),
    ]
    rows = [
        {
            "tile_rows": point.tile[0],
            "tile_columns": point.tile[1],
            "l1_misses": point.l1_misses,
            "gb_per_second": point.gb_per_second,
        }
        for point in points
    ]
    return Answer(
        f"Across tile shapes, L1 misses vary {spreads[0]:.2f}× and speed varies {spreads[1]:.2f}×",
        f"Misses are simulated for {machine_text(machine)}, and speed is measured on this "
        "computer. Brighter is better.",
        [SideBySide(maps)],
        "One thread multiplies a matrix of 1024×16384 by a vector. Each shape takes turns with the "
        "default one, so that a slow spell of the computer is not mistaken for a slow tile. Each "
        "map's colours run from its own worst value to its own best.",
        rows,
    )


def _map(values: Mapping[tuple[int, int], float], unit: str, *, low_is_better: bool) -> Chart:
    rows, columns = (sorted({tile[side] for tile in values}) for side in (0, 1))
    low, high = min(values.values()), max(values.values())
    worst, best = (high, low) if low_is_better else (low, high)

    def cell(tile: tuple[int, int]) -> Cell:
        text = number_text(values[tile])
        brightness = (values[tile] - worst) / (best - worst) if best != worst else 1
        return Cell(brightness, text, f"{tile_name(tile)} tiles: {text} {unit}")

    return heat_map(
        [[cell((row, column)) for column in columns] for row in rows],
        ("tile columns", list(map(str, columns))),
        ("tile rows", list(map(str, rows))),
        title=unit,
        width=PAGE_WIDTH / 2,
        height=270,
    )
