"""The first screen: the DAG, the bytes, the misses, the live speed and the text."""

from typing import Any

import ipywidgets as widgets

import cflow
from cflow.errors import CflowError
from cflow.experiments.recorded import recorded_perplexity
from cflow.model.spec import ModelSpec
from cflow.model.tiles import ROW_MAJOR, tile_name
from cflow.model.weights import Progress
from cflow_lab.decoder import Snapshot
from cflow_lab.figures.dag import dag_panel
from cflow_lab.figures.misses import misses_panel, widest_activations_bytes
from cflow_lab.figures.speed import speed_figure, speed_heading, speed_note, text_panel
from cflow_lab.figures.style import small
from cflow_lab.figures.traffic import traffic_panel
from cflow_lab.shelf import BITS, Subject
from cflow_lab.views.base import Panel, View


def _undelayed(spec: ModelSpec) -> ModelSpec | None:
    try:
        return spec.replace(dense_delay=0, expert_delay=0)
    except CflowError:  # a stored graph cannot be rewired
        return None


class DagView(View):
    def _build(self) -> list[Any]:
        self._beside = widgets.Checkbox(description="show it without delays too", indent=False)
        self._beside.observe(lambda _: self._refresh(self._current), "value")
        self._panel = Panel().add_class("cf-dag")
        return [self._panel, self._beside]

    def _refresh(self, subject: Subject) -> None:
        bits = BITS[subject.settings.quant]
        plain = _undelayed(subject.spec) if self._beside.value else None
        specs = filter(None, (subject.spec, plain))
        self._panel.draw(
            "".join(dag_panel(spec._graph, cflow.traffic(spec, bits=bits), bits) for spec in specs)
        )


class TrafficView(View):
    def _build(self) -> list[Any]:
        self._panel = Panel().add_class("cf-traffic")
        return [self._panel]

    def _refresh(self, subject: Subject) -> None:
        bits = BITS[subject.settings.quant]
        plain = _undelayed(subject.spec)
        self._panel.draw(
            traffic_panel(
                subject.spec._graph,
                subject.traffic,
                cflow.traffic(plain, bits=bits) if plain else None,
                bits,
            )
        )


class TilesView(View):
    def _build(self) -> list[Any]:
        self._row_major: tuple[object, Any] = (
            None,
            None,
        )  # moving a tile's size does not change it
        self._panel = Panel().add_class("cf-misses")
        return [self._panel]

    def _refresh(self, subject: Subject) -> None:
        tile = (subject.settings.tile_rows, subject.settings.tile_columns)
        options = subject.engine_options

        def job(progress: Progress) -> str:
            def simulate(layout: Any, half: int) -> Any:
                return cflow.misses(
                    subject.model,
                    **options | {"tile": layout},
                    progress=lambda done, total: progress(half * total + done, 2 * total),
                )

            tiled = simulate(tile, 0)
            key = (subject.spec, subject.model.quant, options | {"tile": None})
            if self._row_major[0] != key:
                self._row_major = key, simulate(ROW_MAJOR, 1)
            size = widest_activations_bytes(subject.spec._graph, options["activations"])
            return misses_panel(tiled, self._row_major[1], tile_name(tile), size, cflow.machine())

        self._panel.compute("Simulating the caches", job)


class Overview(View):
    def _build(self) -> list[Any]:
        self._parts = [kind(None) for kind in (DagView, TrafficView, TilesView)]
        self._speed_note = Panel()
        self._text = widgets.HTML()
        self.note = widgets.HTML()
        self._speed = Panel(chart=True).add_class("cf-speed")
        dag, traffic, tiles = self._parts
        dag.children = dag.children[:1]
        self.beside = dag._beside
        columns = {
            "grid_template_columns": "minmax(0, 4fr) minmax(0, 4.4fr) minmax(0, 6fr)",
            "grid_gap": "0 16px",
        }
        row = widgets.GridBox(
            [traffic, tiles, widgets.VBox([self._speed, self._speed_note])], layout=columns
        )
        self.show_live(Snapshot())
        return [dag, row, self._text]

    def _refresh(self, subject: Subject) -> None:
        for part in self._parts:
            part._show(subject)
        known = recorded_perplexity(subject.checkpoint, subject.spec)
        quality = f" Perplexity on TinyStories: {known:.2f} (recorded)." if known else ""
        pace = (
            " The text is replayed at reading speed."
            if subject.model.tokenizer
            else " These are token ids."
        )
        self.note.value = small(subject.note + quality + pace)

    def show_live(self, snapshot: Snapshot) -> None:
        self._speed.draw((speed_heading(snapshot), speed_figure(snapshot)))
        self._speed_note.draw(speed_note(snapshot))
        self._text.value = text_panel(snapshot)
