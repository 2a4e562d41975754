"""The recorded quality study."""

from typing import Any

from cflow.experiments.recorded import recorded
from cflow_lab.figures.quality import quality_chart, rewiring_chart
from cflow_lab.subject import Subject
from cflow_lab.views.base import View
from cflow_lab.views.panel import Panel


class QualityView(View):
    def _build(self) -> list[Any]:
        self._panels = [Panel(chart=True), Panel(chart=True)]
        return self._panels

    def _refresh(self, subject: Subject) -> None:
        self._panels[0].draw(quality_chart(recorded("quality"), subject.checkpoint))
        self._panels[1].draw(rewiring_chart(recorded("quality")))
