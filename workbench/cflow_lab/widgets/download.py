"""A download button. On Binder the kernel's disk vanishes, so results have to reach the browser."""

from collections.abc import Callable
from pathlib import Path

import anywidget
import traitlets

from cflow_lab.session.jobs import Job, Runner


class Download(anywidget.AnyWidget):
    _esm = (Path(__file__).parent / "download.js").read_text(encoding="utf-8")
    label = traitlets.Unicode().tag(sync=True)

    def __init__(self, label: str, name: str, content: Callable[[], str | bytes]) -> None:
        super().__init__(label=label)
        self.name, self.content = name, content
        # A report waits for its figures, and the controls must keep working meanwhile.
        self._runner = Runner("file")
        self.on_msg(lambda *_: self._runner.replace(Job("Saving", self._send_file, self._refuse)))

    def _send_file(self, _: Job) -> None:
        data = self.content()
        self.send({"name": self.name}, [data.encode() if isinstance(data, str) else data])

    def _refuse(self, message: str) -> None:
        self.send({"error": message})
