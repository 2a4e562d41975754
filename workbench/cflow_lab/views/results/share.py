"""Save and share: the settings, a report, the DAG, and the Python that reproduces them."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from cflow import CflowError
from cflow_lab.drawing.dag import dag, dag_answer
from cflow_lab.drawing.markup import escape, heading, notice, small
from cflow_lab.session.python_source import python_script
from cflow_lab.session.settings import Settings
from cflow_lab.widgets.compatibility import take_uploads
from cflow_lab.widgets.download import Download
from cflow_lab.widgets.view import View


class ShareView(View):
    def _build(self) -> list[Any]:
        self._refusal = ""
        self._loading: tuple[str, Settings] | None = None  # a file's name, and what it holds
        self._upload = widgets.FileUpload(accept=".json", description="Load settings")
        self._upload.observe(lambda _: self._uploaded(), "value")
        self._buttons = widgets.HBox(layout={"flex_flow": "row wrap"})
        return [self._buttons, self._panel(self._message), self._panel(self._answer)]

    def connect(
        self, state: Callable[[], str], load: Callable[[Path], Settings], report: Callable[[], str]
    ) -> None:
        self._load = load
        self._buttons.children = [
            Download("Save settings", "state.json", state),
            self._upload,
            Download("Download a report", "report.html", report),
            Download("Download the DAG", "dag.svg", self._dag_file),
        ]

    def _answer(self) -> str:
        title = heading("This Python reproduces the current settings", "Click it to select it.")
        return f"{title}<pre>{escape(python_script(self._subject))}</pre>"

    def _message(self) -> str:
        """Whether the uploaded settings were loaded, in words. A file that reads well may still be
        refused when its model is opened."""
        if self._loading and self._loading[1] == self._subject.settings and not self._session.error:
            return small(f"Loaded {self._loading[0]}.")
        return self._refusal and notice(self._refusal)

    def _dag_file(self) -> str:
        from cflow_lab.drawing.picture_files import svg_file  # the first screen does not need it

        subject = self._subject
        picture = dag(subject.graph, subject.traffic.critical_path, spec=subject.spec)
        return svg_file([dag_answer(subject.spec, subject.traffic, picture, subject.sizes.by_node)])

    def _uploaded(self) -> None:
        for name, content in take_uploads(self._upload):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "state.json"
                path.write_bytes(content)
                self._refusal, self._loading = "", None
                try:
                    self._loading = name, self._load(path)
                except CflowError as error:
                    self._refusal = str(error).replace(str(path), name)
            self.redraw()
