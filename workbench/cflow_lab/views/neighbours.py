"""The three neighbouring designs. Each study opens on its recorded run, and can be run here."""

from functools import partial
from typing import Any

import ipywidgets as widgets

from cflow.experiments.neighbours import DESIGNS, TRAINING, run_study
from cflow.experiments.neighbours.study import Budget
from cflow.experiments.recorded import recorded
from cflow_lab.figures.studies import study_chart
from cflow_lab.views.base import View
from cflow_lab.views.panel import Panel, button


class _DesignView(View):
    _design = ""

    def _build(self) -> list[Any]:
        self._panels: dict[str, Panel] = {}
        for name in DESIGNS[self._design]:
            again = (
                []
                if name in TRAINING
                else [button("Run a short version here", partial(self._run, name))]
            )
            self._panels[name] = Panel(*again, chart=True)
            self._panels[name].draw(study_chart(recorded("neighbours")[name], "Recorded"))
        return list(self._panels.values())

    def _run(self, name: str) -> None:
        self._panels[name].compute(
            "Measuring",
            lambda progress: study_chart(run_study(name, Budget(progress=progress)), "Just now,"),
            timed=True,
        )


class SiliconView(_DesignView):
    _design = "silicon"


class ResidentView(_DesignView):
    _design = "resident"


class HactView(_DesignView):
    _design = "hact"


class NeighboursTab(View):
    def _build(self) -> list[Any]:
        self._kinds = {"SiliconLLM": SiliconView, "Cache-resident": ResidentView, "HACT": HactView}
        self._choice = widgets.ToggleButtons(options=list(self._kinds))
        self._place = widgets.VBox()
        self._choice.observe(lambda _: self._open(), "value")
        self._open()
        return [self._choice, self._place]

    def _open(self) -> None:
        """A design's view is built when it is first chosen, and keeps what was measured in it."""
        kind = self._kinds[self._choice.value]
        if not any(isinstance(view, kind) for view in self._place.children):
            self._place.children += (kind(self._host),)
        for view in self._place.children:
            view.layout.display = None if isinstance(view, kind) else "none"
