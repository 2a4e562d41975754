"""What interleaving a matrix's rows gains, and what tiling its columns then adds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cflow.measure.ratios import NO_DIFFERENCE, change
from cflow.quants.formats import QUANTS
from cflow.studies.small_studies import COLUMNS, ROWS, LayoutResult, panels_and_tiles
from cflow.weights.tiles import PAPER_TILE, tile_name
from cflow_lab.drawing.answer import Answer, SideBySide
from cflow_lab.drawing.bars import Columns, column_chart
from cflow_lab.drawing.charts import PAGE_WIDTH, Axis
from cflow_lab.drawing.colours import GREY, colour
from cflow_lab.session.jobs import Job
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.views.caches.cache_view import CacheView, machine_text

if TYPE_CHECKING:
    from cflow.host.machine import Machine
    from cflow.measure.estimate import Ratio


@question("Timing three layouts", depends_on=("activations",), timing="paused")
def _three_layouts(subject: Subject, job: Job, quant: str, machine: Machine) -> list[LayoutResult]:
    activations = subject.engine_options["activations"]
    return panels_and_tiles(quant=quant, activations=activations, machine=machine, progress=job)


class PanelsAndTilesView(CacheView):
    def _answer(self) -> Answer:
        quant, activations = self._subject.main_quant, self._subject.engine_options["activations"]
        results = self._session.ask(_three_layouts, quant, self._machine)
        return panels_and_tiles_answer(
            results, quant, QUANTS[quant].activations(activations), self._machine
        )


def panels_and_tiles_answer(
    results: Sequence[LayoutResult], quant: str, activations: str, machine: Machine
) -> Answer:
    """What panels gain, and what tiles add. `results` are those of row-major, of panels, and of
    panels in tiles."""
    _, panels, tiles = results
    assert panels.gain and tiles.gain
    speeds = [1.0, panels.gain.value, panels.gain.value * tiles.gain.value]
    names = [result.name for result in results]
    charts = [
        column_chart(
            [Columns("", dict(zip(names, values, strict=True)), tint)],
            "layout",
            Axis(title),
            width=PAGE_WIDTH / 2,
            height=260,
        )
        for title, values, tint in (
            ("L1 misses (thousands)", [result.l1_misses / 1e3 for result in results], GREY),
            ("speed (row-major = 1)", speeds, colour("measured")),
        )
    ]
    rows = [
        {"layout": result.name, "l1_misses": result.l1_misses, "relative_speed": speed}
        for result, speed in zip(results, speeds, strict=True)
    ]
    return Answer(
        f"Interleaving the rows {_effect(panels.gain)}, and tiling the columns as well "
        f"{_effect(tiles.gain)}",
        f"{quant} weights and {activations} activations. Misses are simulated for "
        f"{machine_text(machine)}, and speed is measured on this computer.",
        [SideBySide(charts)],
        f"One thread multiplies a matrix of {ROWS:,}×{COLUMNS:,} by a vector. The tiles are "
        f"{tile_name(PAPER_TILE)}. Each layout takes turns with the one before it. With their 95% "
        f"intervals, panels run at {panels.gain} the speed of row-major, and panels in tiles at "
        f"{tiles.gain} the speed of panels.",
        rows,
    )


def _effect(gain: Ratio) -> str:
    if change(gain) == NO_DIFFERENCE:
        return "makes no clear difference"
    return f"makes it {gain.value:.2f}× as fast"
