"""Taking the state away: as Python, as JSON, as a picture or as a report."""

import tempfile
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from cflow.errors import CflowError
from cflow_lab.figures.dag import dag_file
from cflow_lab.figures.markup import heading, notice
from cflow_lab.subject import Subject
from cflow_lab.views.base import View
from cflow_lab.widgets.download import Download


class ShareView(View):
    def _build(self) -> list[Any]:
        assert self._host
        self._code, self._error = widgets.HTML(), widgets.HTML()
        upload = widgets.FileUpload(
            accept=".json", description="Load a state", layout={"width": "auto"}
        )
        upload.observe(lambda change: self._load(change.new), "value")
        state = Download(
            "Save the state as JSON", "state.json", lambda: self._current.settings.to_json()
        )
        report = Download("Download a report as HTML", "report.html", self._host.report)
        dag = Download("Download the DAG as SVG", "dag.svg", self._dag)
        return [self._code, widgets.HBox([state, upload, report, dag]), self._error]

    def _dag(self) -> str:
        subject = self._current
        return dag_file(subject.spec._graph, subject.traffic.critical_path, subject.bits)

    def _refresh(self, subject: Subject) -> None:
        title = heading(
            "This Python reproduces the current settings",
            "Click it to select it.",
        )
        self._code.value = f"{title}<pre>{escape(subject.as_python())}</pre>"

    def _load(self, files: Any) -> None:
        assert self._host
        self._error.value = ""
        for file in files:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "state.json"
                path.write_bytes(file["content"])
                try:
                    self._host.load(path)
                except CflowError as error:
                    self._error.value = notice(str(error).replace(str(path), file["name"]))
