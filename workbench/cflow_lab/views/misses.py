"""Cache misses by operator and by cause, beside the counters and the paper."""

from typing import Any

import ipywidgets as widgets

import cflow
from cflow.model.tiles import ROW_MAJOR, tile_name
from cflow.model.weights import Progress
from cflow_lab.figures.misses import breakdown, counters_panel, papers_matrix_panel
from cflow_lab.subject import Subject
from cflow_lab.views.base import View
from cflow_lab.views.panel import Panel, button

MACHINES = [
    ("this computer", ""),
    ("the paper's Xeon E5-2650", "xeon-e5-2650"),
    ("the paper's r6i.8xlarge", "r6i.8xlarge"),
]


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
        choices = widgets.HBox([self._machine, self._warm])
        return [self._paper, widgets.HTML("<hr>"), choices, self._breakdown, self._counters]

    def _refresh(self, subject: Subject) -> None:
        options: dict[str, Any] = subject.engine_options | {
            "machine": self._machine.value or None,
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
            with subject.engine(32, progress) as engine:
                counted = cflow.counters(engine)
            options = subject.engine_options
            simulated = cflow.misses(subject.model, position=8, progress=progress, **options)
            return counters_panel(counted, simulated)

        self._counters.compute("Counting", job, timed=True)


def _papers_matrix(subject: Subject, progress: Progress) -> str:
    tile = (subject.settings.tile_rows, subject.settings.tile_columns)
    options: dict[str, Any] = {
        "activations": "f32",
        "machine": "xeon-e5-2650",
        "progress": progress,
    }
    row_major = cflow.matvec_misses(8192, 32768, tile=ROW_MAJOR, **options)
    tiled = cflow.matvec_misses(8192, 32768, tile=tile, **options)
    return papers_matrix_panel(row_major, tiled, tile_name(tile))
