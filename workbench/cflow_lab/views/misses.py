"""Cache misses, explained: by operator, by tile shape, and one frame at a time."""

from typing import Any

import ipywidgets as widgets

import cflow
from cflow.experiments.tile_grid import tile_grid
from cflow.model.tiles import ROW_MAJOR, tile_name
from cflow.model.weights import Progress
from cflow_lab.figures import l1_walk
from cflow_lab.figures.misses import breakdown, tile_maps
from cflow_lab.figures.style import bar, count_text, heading, key, table
from cflow_lab.shelf import Subject
from cflow_lab.views.base import Panel, View, button
from cflow_lab.views.inside import LayoutView

MACHINES = [
    ("this computer", None),
    ("the paper's Xeon E5-2650", "xeon-e5-2650"),
    ("the paper's r6i.8xlarge", "r6i.8xlarge"),
]
PAPER_MISSES = {"row-major": 19.3e6, "tiled": 2.64e6}


class MissesView(View):
    def _build(self) -> list[Any]:
        self._machine = widgets.Dropdown(options=MACHINES, description="caches of")
        self._warm = widgets.Checkbox(
            True, description="warm: after another token", indent=False, layout={"width": "auto"}
        )
        for control in (self._machine, self._warm):
            control.observe(lambda _: self._refresh(self._current), "value")
        self._breakdown, self._paper = Panel(), Panel()
        self._counters = Panel(button("Read this CPU's counters", self._count))
        return [
            widgets.HBox([self._machine, self._warm]),
            self._breakdown,
            self._counters,
            self._paper,
        ]

    def _refresh(self, subject: Subject) -> None:
        options = subject.engine_options | {
            "machine": self._machine.value,
            "warm": self._warm.value,
        }
        self._counters.clear()
        self._breakdown.compute(
            "Simulating the caches",
            lambda progress: breakdown(cflow.misses(subject.model, progress=progress, **options)),
        )
        self._paper.compute(
            "Simulating the paper's matrix", lambda progress: _papers_matrix(subject, progress)
        )

    def _count(self) -> None:
        subject = self._current

        def job(progress: Progress) -> str:
            with cflow.Engine(
                subject.model, context=32, progress=progress, **subject.engine_options
            ) as engine:
                counted = cflow.counters(engine)
            simulated = cflow.misses(
                subject.model, position=8, progress=progress, **subject.engine_options
            ).levels
            beside = {
                "L1 read misses": f"{simulated[0]:,}",
                "last-level read misses": f"{simulated[-1]:,}",
            }
            shown = {name: f"{count:,.0f}" for name, count in counted.counts.items()}
            shown |= {name: f"unavailable: {why}" for name, why in counted.unavailable.items()}
            return table(
                ["per token", "simulated", "measured"],
                [(name, beside.get(name, ""), text) for name, text in shown.items()],
            )

        self._counters.compute("Counting", job, timed=True)


def _papers_matrix(subject: Subject, progress: Progress) -> str:
    tile = (subject.settings.tile_rows, subject.settings.tile_columns)
    counts = {
        name: cflow.matvec_misses(
            8192, 32768, tile=layout, activations="f32", machine="xeon-e5-2650", progress=progress
        )
        for name, layout in (("row-major", ROW_MAJOR), ("tiled", tile))
    }
    full = 1.02 * max(*PAPER_MISSES.values(), *(misses.l1 for misses in counts.values()))
    bars = (
        bar(
            name,
            {cause: c[0] for cause, c in misses.by_cause.items()},
            full,
            count_text(misses.l1),
            f"The paper: {count_text(PAPER_MISSES[name])}",
            PAPER_MISSES[name],
        )
        for name, misses in counts.items()
    )
    title = heading(
        f"On the paper's own matrix, {tile_name(tile)} tiles cut L1 misses "
        f"{counts['row-major'].l1 / counts['tiled'].l1:.2f}×; it reports 7.29×",
        "Simulated: 8192×32768 in Q4_0, f32 activations, the Xeon's caches. The ticks are the "
        "paper's hardware counts.",
    )
    return f'{title}<div class="cf-bars">{"".join(bars)}</div>{key(["weights", "activations"])}'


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
            self._frames = self._frames or list(
                zip(l1_walk.walk(ROW_MAJOR), l1_walk.walk(l1_walk.TILE), strict=True)
            )
            return l1_walk.walk_panel(*self._frames[self._frame.value])

        self._panel.compute("Simulating", job)


class TilesTab(View):
    def _build(self) -> list[Any]:
        return [WalkView(self._host), TileMapView(self._host), LayoutView(self._host)]

    def _refresh(self, subject: Subject) -> None:
        for part in self.children:
            part._show(subject)
