"""The measured timeline of one token."""

import json
from typing import Any

import cflow
from cflow.model.weights import Progress
from cflow_lab.figures.timeline import timeline_panel
from cflow_lab.subject import Subject
from cflow_lab.views.base import View
from cflow_lab.views.panel import Panel, button
from cflow_lab.widgets.download import Download


class TimelineView(View):
    def _build(self) -> list[Any]:
        self._trace: dict[str, Any] = {}
        self._download = Download(
            "Download for Perfetto", "token.json", lambda: json.dumps(self._trace)
        )
        self._panel = Panel(button("Record a token", self._start), self._download)
        return [self._panel]

    def _refresh(self, subject: Subject) -> None:
        self._download.layout.display = "none"
        self._panel.clear("Record a token to see every task on every thread.")

    def _start(self) -> None:
        subject = self._current

        def job(progress: Progress) -> str:
            with subject.engine(32, progress) as engine:
                timeline = cflow.timeline(engine)
            predicted = subject.predicted(16).seconds
            progress(1, 1)
            self._trace = timeline._trace_events()
            self._download.layout.display = None
            path = subject.traffic.critical_path
            graph, mode = subject.spec._graph, engine.storage_mode
            return timeline_panel(timeline, graph, path, subject.bits, predicted, mode)

        self._panel.compute("Recording", job, timed=True)
