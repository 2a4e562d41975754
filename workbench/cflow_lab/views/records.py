"""Views that open on a recorded run: the quality study and the scorecard."""

import json
from typing import Any

import cflow
from cflow.experiments.recorded import recorded
from cflow.model.weights import Progress
from cflow_lab.figures.quality import quality_chart, rewiring_chart
from cflow_lab.figures.scorecard import scorecard_panel
from cflow_lab.shelf import Subject
from cflow_lab.views.base import Panel, View, button
from cflow_lab.widgets.download import Download


class QualityView(View):
    def _build(self) -> list[Any]:
        self._panels = [Panel(chart=True), Panel(chart=True)]
        return self._panels

    def _refresh(self, subject: Subject) -> None:
        self._panels[0].draw(quality_chart(recorded("quality"), subject.checkpoint))
        self._panels[1].draw(rewiring_chart(recorded("quality")))


class ScorecardView(View):
    def _build(self) -> list[Any]:
        self._card = recorded("claims")
        self._panel = Panel()
        self._panel.draw(scorecard_panel(self._card, "Recorded"))
        download = Download(
            "Download as JSON", "claims.json", lambda: json.dumps(self._card, indent=2)
        )
        return [
            Panel(button("Test the claims on this computer (a minute)", self._test), download),
            self._panel,
        ]

    def _test(self) -> None:
        def job(progress: Progress) -> str:
            self._card = cflow.claims(quick=True, progress=progress).to_json()
            return scorecard_panel(self._card, "Just now,")

        self._panel.compute("Testing the claims", job, timed=True)
