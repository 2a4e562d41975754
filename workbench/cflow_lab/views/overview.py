"""The first screen: the DAG, the bytes, the misses, the live speed and the text."""

from functools import partial
from typing import Any

import ipywidgets as widgets

import cflow
from cflow.analysis.misses import Misses
from cflow.errors import CflowError
from cflow.measure.this_machine import known_machine
from cflow.model.spec import ModelSpec
from cflow.model.tiles import ROW_MAJOR, Tile, tile_name
from cflow.model.weights import Progress
from cflow_lab.figures.dag import dag_panel
from cflow_lab.figures.misses import misses_panel, widest_activations_bytes
from cflow_lab.figures.speed import speed_figure, speed_heading, speed_note, text_panel
from cflow_lab.figures.traffic import traffic_panel
from cflow_lab.snapshot import Snapshot
from cflow_lab.subject import Subject
from cflow_lab.views.base import View
from cflow_lab.views.panel import Panel, button

_COLUMNS = {
    "grid_template_columns": "minmax(0, 4fr) minmax(0, 4.4fr) minmax(0, 6fr)",
    "grid_gap": "0 16px",
}


def _undelayed(spec: ModelSpec) -> ModelSpec | None:
    try:
        return spec.replace(dense_delay=0, expert_delay=0)
    except CflowError:  # a stored graph cannot be rewired
        return None


class DagView(View):
    def _build(self) -> list[Any]:
        self._beside = widgets.Checkbox(description="add the DAG without delays", indent=False)
        self._beside.observe(lambda _: self._refresh(self._current), "value")
        self._panel = Panel().add_class("cf-dag")
        return [self._panel, self._beside]

    def _refresh(self, subject: Subject) -> None:
        plain = _undelayed(subject.spec)
        differs = plain is not None and plain._graph != subject.spec._graph
        self._beside.disabled = not differs
        self._beside.tooltip = "" if differs else "δd = δe = 0 gives this same graph."
        html = dag_panel(subject.spec._graph, subject.traffic, subject.bits)
        if plain and differs and self._beside.value:
            traffic = cflow.traffic(plain, bits=subject.bits)
            html += dag_panel(plain._graph, traffic, subject.bits, label="Without delays")
        self._panel.draw(html)


class TrafficView(View):
    def _refresh(self, subject: Subject) -> None:
        plain = _undelayed(subject.spec)
        ticks = cflow.traffic(plain, bits=subject.bits) if plain else None
        self._panel.draw(traffic_panel(subject.spec._graph, subject.traffic, ticks, subject.bits))


class TilesView(View):
    _row_major: tuple[object, Misses] | None = None  # moving a tile's size does not change it

    def _refresh(self, subject: Subject) -> None:
        self._panel.compute("Simulating the caches", partial(self._simulate, subject))

    def _simulate(self, subject: Subject, progress: Progress) -> str:
        tile = (subject.settings.tile_rows, subject.settings.tile_columns)
        options = subject.engine_options
        del options["tile"]

        def misses(layout: Tile, half: int) -> Misses:
            def report(done: int, total: int) -> None:
                progress(half * total + done, 2 * total)

            return cflow.misses(subject.model, tile=layout, progress=report, **options)

        tiled = misses(tile, 0)
        key = subject.spec, subject.model.quant, options
        if self._row_major is None or self._row_major[0] != key:
            self._row_major = key, misses(ROW_MAJOR, 1)
        size = widest_activations_bytes(subject.spec._graph, options["activations"])
        return misses_panel(tiled, self._row_major[1], tile_name(tile), size, cflow.machine())


class Overview(View):
    """`beside`, `predict` and `note` are for the workbench to put in its column of controls."""

    def _build(self) -> list[Any]:
        dag = DagView(None)
        traffic = TrafficView(None).add_class("cf-traffic")
        tiles = TilesView(None).add_class("cf-misses")
        self._parts = [dag, traffic, tiles]
        dag.children, self.beside = [dag._panel], dag._beside
        self._speed = Panel(chart=True).add_class("cf-speed")
        self._speed_note = Panel()
        self._text = widgets.HTML()
        self._add_prediction = button("Add the predicted speed", self._measure_machine)
        self._add_prediction.tooltip = "Measures this computer for the cost model"
        self.predict = Panel(self._add_prediction)
        live = widgets.VBox([self._speed, self._speed_note])
        row = widgets.GridBox([traffic, tiles, live], layout=_COLUMNS)
        self.show_live(Snapshot())
        return [dag, row, self._text]

    def _refresh(self, subject: Subject) -> None:
        for part in self._parts:
            part._show(subject)

    def show_live(self, snapshot: Snapshot) -> None:
        self._speed.draw((speed_heading(snapshot), speed_figure(snapshot)))
        self._speed_note.draw(speed_note(snapshot))
        self._text.value = text_panel(snapshot)
        if known_machine() and self._add_prediction.layout:  # a closed widget has no layout
            self._add_prediction.layout.display = "none"

    def _measure_machine(self) -> None:
        def job(progress: Progress) -> str:
            cflow.measure_machine(progress=progress)
            return ""

        self.predict.compute("Measuring this computer", job, timed=True)
