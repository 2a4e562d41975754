"""What a token reads, where the caches miss, and what tiles do about it."""

from typing import Any

import ipywidgets as widgets
import traitlets

import cflow
from cflow.analysis.misses import Misses
from cflow.formats.container import GROUP_LAYERS
from cflow.measure.counters import Counters
from cflow.quants.formats import QUANTS
from cflow.studies.panels_and_tiles import LayoutResult, panels_and_tiles
from cflow.studies.tile_grid import TilePoint, tile_grid
from cflow.weights.layout import Layout, stage_major
from cflow.weights.tiles import ROW_MAJOR, Tile, tile_name
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.markup import heading
from cflow_lab.session.questions import misses
from cflow_lab.session.results import question
from cflow_lab.session.session import Session
from cflow_lab.session.subject import Subject
from cflow_lab.session.worker import Job
from cflow_lab.views.caches import l1_walk_figure as l1_walk
from cflow_lab.views.caches import misses_figure as figures
from cflow_lab.views.caches.layout_figure import layout_answer
from cflow_lab.views.caches.panels_and_tiles_figure import panels_and_tiles_answer
from cflow_lab.views.caches.tile_map_figure import tile_map_answer
from cflow_lab.views.caches.traffic_figure import traffic_answer
from cflow_lab.widgets.frame import button
from cflow_lab.widgets.panel import Content
from cflow_lab.widgets.tab import Tab
from cflow_lab.widgets.view import View

_MACHINES = [
    ("this computer", ""),
    ("the paper's Xeon E5-2650", "xeon-e5-2650"),
    ("the paper's r6i.8xlarge", "r6i.8xlarge"),
]


@question("Simulating row-major", depends_on={*misses.depends_on} - {"tile_rows", "tile_columns"})
def _row_major_misses(subject: Subject, job: Job) -> Misses:
    return misses.compute(subject, job, ("tile", ROW_MAJOR))


@question("Simulating the paper's matrix", depends_on=())
def _papers_matrix(_: Subject, job: Job, tile: Tile) -> Misses:
    return cflow.matvec_misses(
        8192, 32768, tile=tile, activations="f32", machine="xeon-e5-2650", progress=job
    )


@question("Reading the counters", timing="paused")
def _counters(subject: Subject, job: Job) -> tuple[Counters, Misses]:
    with subject.engine(job, context=32) as engine:
        counted = cflow.counters(engine)
    return counted, cflow.misses(subject.model, position=8, progress=job, **subject.engine_options)


@question("Simulating a small cache", depends_on=())
def _walk(_: Subject, __: Job, tile: tuple[int, int]) -> Any:
    return l1_walk.frames(tile)


@question("Timing tile shapes", depends_on=("activations",), timing="paused")
def _tile_grid(subject: Subject, job: Job, quant: str) -> list[TilePoint]:
    activations = subject.engine_options["activations"]
    return tile_grid(quant=quant, activations=activations, progress=job)


@question("Timing three layouts", depends_on=("activations",), timing="paused")
def _three_layouts(subject: Subject, job: Job, quant: str) -> list[LayoutResult]:
    activations = subject.engine_options["activations"]
    return panels_and_tiles(quant=quant, activations=activations, progress=job)


def _sliders_tile(subject: Subject) -> tuple[int, int]:
    """What the sliders say, also while row-major is ticked."""
    return subject.settings.tile_rows, subject.settings.tile_columns


def _papers_matrix_answer(session: Session) -> Answer:
    tile = _sliders_tile(session.current)
    tiled = session.ask(_papers_matrix, tile)
    row_major = session.ask(_papers_matrix, ROW_MAJOR)
    return figures.papers_matrix_answer(row_major, tiled, tile_name(tile))


class TrafficView(View):
    def _answer(self) -> Answer:
        subject = self._subject
        plain = cflow.traffic(subject.undelayed, bits=subject.bits) if subject.undelayed else None
        kv_bytes, position = subject.configuration.kv_cache_bytes, subject.settings.position
        return traffic_answer(
            subject.graph, subject.traffic, plain, subject.bits, kv_bytes, position
        )


class TilesAgainstRowsView(View):
    def _build(self) -> list[Any]:
        paper = [] if self._alone else [self._panel(lambda: _papers_matrix_answer(self._session))]
        return [self._panel(self._answer), *paper]

    def _answer(self) -> Answer:
        subject, tile = self._subject, _sliders_tile(self._subject)
        changes = [("tile", tile)] if subject.settings.row_major else []
        tiled, row_major = self._session.ask(misses, *changes), self._session.ask(_row_major_misses)
        size = figures.widest_activations_bytes(
            subject.graph, subject.engine_options["activations"]
        )
        return figures.tiles_against_rows_answer(
            tiled, row_major, tile_name(tile), size, cflow.machine()
        )


class MissesView(View):
    def _build(self) -> list[Any]:
        self._machine = widgets.Dropdown(options=_MACHINES, description="caches of")
        self._cold = widgets.Checkbox(description="start from empty caches", indent=False)
        self._redraw_on_change(self._machine, self._cold)
        parts = [
            widgets.HBox([self._machine, self._cold]),
            self._panel(self._answer),
            button("Read this CPU's own miss counters", lambda: self._session.run(_counters)),
            self._panel(self._counted, has_data=False),
        ]
        if self._alone:
            parts.append(self._panel(lambda: _papers_matrix_answer(self._session), has_data=False))
        return parts

    def _answer(self) -> Answer:
        changes: list[tuple[str, Any]] = [("warm", False)] if self._cold.value else []
        if self._machine.value:
            changes.append(("machine", self._machine.value))
        return figures.breakdown_answer(self._session.ask(misses, *changes))

    def _counted(self) -> Content:
        result = self._on_request(_counters)
        return figures.counters_answer(*result) if result else ""


class WalkView(View):
    def _build(self) -> list[Any]:
        self._step = widgets.IntSlider(20, max=l1_walk.FRAMES - 1, description="step")
        play = widgets.Play(20, max=l1_walk.FRAMES - 1, interval=200)
        traitlets.link((play, "value"), (self._step, "value"))
        self._redraw_on_change(self._step)
        return [self._panel(self._answer), widgets.HBox([play, self._step])]

    def _answer(self) -> Answer:
        tile = _sliders_tile(self._subject)
        return l1_walk.walk_answer(self._session.ask(_walk, tile), self._step.value, tile)


class TileMapView(View):
    def _build(self) -> list[Any]:
        start = button("Simulate and time every tile shape", self.begin_alone)
        return [self._panel(self._answer), start]

    def begin_alone(self) -> None:
        with self._session.lock:
            if self._session.subject:
                self._session.run(_tile_grid, self._subject.main_quant)

    def _answer(self) -> Content:
        if points := self._on_request(_tile_grid, self._subject.main_quant):
            return tile_map_answer(points)
        return heading(
            "Which tile shape is best on this CPU?",
            "One wide matrix is timed in 20 shapes, with the current formats of weights and "
            "activations. It takes about ten seconds.",
        )


class PanelsAndTilesView(View):
    def _answer(self) -> Answer:
        quant, activations = self._subject.main_quant, self._subject.engine_options["activations"]
        results = self._session.ask(_three_layouts, quant)
        return panels_and_tiles_answer(results, quant, QUANTS[quant].activations(activations))


class LayoutView(View):
    def _answer(self) -> Answer:
        graph, tile = self._subject.graph, self._subject.settings.tile
        quant_of = self._subject.model.weights.source.quant_of
        layouts = {
            ".cflow": Layout.of(graph, quant_of, tile),
            ".vflow": Layout.of(graph, quant_of, tile, stage_major(graph, GROUP_LAYERS)),
        }
        return layout_answer(graph, layouts)


TAB = Tab(
    "Bytes and caches",
    {
        "traffic": ("Bytes", TrafficView),
        "misses": ("Misses", MissesView),
        "tiles_against_rows": ("Tiles or rows", TilesAgainstRowsView),
        "l1_walk": ("Inside L1", WalkView),
        "tile_map": ("Best tile", TileMapView),
        "layout": ("File layout", LayoutView),
    },
    only_alone={"panels_and_tiles": PanelsAndTilesView},
)
