"""Tiles: what sits in L1, which shape is best, and where the bytes lie in a file."""

from typing import Any

import ipywidgets as widgets

from cflow.experiments.tile_grid import tile_grid
from cflow.formats.container import GROUP_LAYERS
from cflow.model.layout import Layout, stage_major
from cflow.model.tiles import ROW_MAJOR
from cflow.model.weights import Progress
from cflow_lab.figures import l1_walk
from cflow_lab.figures.layout import layout_panel
from cflow_lab.figures.tile_map import tile_maps
from cflow_lab.subject import Subject
from cflow_lab.views.base import View
from cflow_lab.views.panel import Panel, button


class TilesTab(View):
    def _build(self) -> list[Any]:
        return [WalkView(self._host), LayoutView(self._host), TileMapView(self._host)]

    def _refresh(self, subject: Subject) -> None:
        for part in self.children:
            part._show(subject)


class WalkView(View):
    def _build(self) -> list[Any]:
        self._frames: list[Any] = []
        self._frame = widgets.IntSlider(20, max=l1_walk.FRAMES - 1, description="step")
        play = widgets.Play(20, max=l1_walk.FRAMES - 1, interval=200)
        widgets.jslink((play, "value"), (self._frame, "value"))
        self._frame.observe(lambda _: self._refresh(self._current), "value")
        self._panel = Panel(play, self._frame)
        return [self._panel]

    def _refresh(self, subject: Subject) -> None:
        def job(_: Progress) -> str:
            if not self._frames:
                walks = l1_walk.walk(ROW_MAJOR), l1_walk.walk(l1_walk.TILE)
                self._frames = list(zip(*walks, strict=True))
            return l1_walk.walk_panel(*self._frames[self._frame.value])

        self._panel.compute("Simulating", job)


class TileMapView(View):
    def _build(self) -> list[Any]:
        self._maps = Panel(button("Simulate and time every tile shape", self._start), chart=True)
        return [self._maps]

    def _refresh(self, subject: Subject) -> None:
        self._maps.clear(
            "It takes one wide matrix of 1024×16384, with the current weights and activations, "
            "and about ten seconds."
        )

    def _start(self) -> None:
        subject = self._current
        options = {
            "quant": subject.settings.quant,
            "activations": subject.engine_options["activations"],
        }
        self._maps.compute(
            "Timing tile shapes",
            lambda progress: tile_maps(tile_grid(progress=progress, **options)),
            timed=True,
        )


class LayoutView(View):
    def _refresh(self, subject: Subject) -> None:
        graph, tile = subject.spec._graph, subject.settings.tile
        quant_of = subject.model._weights.source.quant_of
        layouts = {
            ".cflow": Layout.of(graph, quant_of, tile),
            ".vflow": Layout.of(graph, quant_of, tile, stage_major(graph, GROUP_LAYERS)),
        }
        self._panel.draw(layout_panel(graph, layouts))
