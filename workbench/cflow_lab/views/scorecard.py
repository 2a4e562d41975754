"""The scorecard. It opens on a recorded run, and can be run here."""

import json
from typing import Any

import cflow
from cflow.errors import check_int
from cflow.experiments.recorded import recorded
from cflow.model.weights import Progress
from cflow_lab.figures.scorecard import scorecard_panel
from cflow_lab.views.base import View
from cflow_lab.views.panel import Panel, button
from cflow_lab.widgets.download import Download


class ScorecardView(View):
    def _build(self) -> list[Any]:
        self._card = recorded("claims")
        test = button("Test the claims on this computer (a minute or two)", self._test)
        download = Download("Download as JSON", "claims.json", self._as_json)
        self._panel = Panel()
        self._panel.draw(scorecard_panel(self._card, "Recorded"))
        self._run = Panel(test, download)  # its progress stands above the long table
        return [self._run, self._panel]

    def _narrow_to(self, number: int) -> None:
        rows = self._card["claims"]
        row = rows[check_int("claim", number, 1, len(rows)) - 1]
        self._panel.draw(scorecard_panel(self._card | {"claims": [row]}, "Recorded"))
        self._run.layout.display = "none"

    def _test(self) -> None:
        def job(progress: Progress) -> str:
            self._card = cflow.claims(quick=True, progress=progress).to_json()
            self._panel.draw(scorecard_panel(self._card, "Just now,"))
            return ""

        self._run.compute("Testing the claims", job, timed=True)

    def _as_json(self) -> str:
        return json.dumps(self._card, indent=2)
