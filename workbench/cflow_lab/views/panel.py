"""A panel computes in the background, with progress, and shows errors in words."""

import time
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from cflow.model.weights import Progress
from cflow_lab.background import FLOOR, Latest
from cflow_lab.figures.charts import Figure
from cflow_lab.figures.markup import notice, small
from cflow_lab.widgets.chart import Chart

Content = str | tuple[str, Figure]  # HTML, or HTML above a chart


class Panel(widgets.VBox):
    """A title that gives the answer, and under it HTML or a chart. Then come the `extras`."""

    def __init__(self, *extras: Any, chart: bool = False) -> None:
        self.html, self._status = widgets.HTML(), widgets.HTML()
        self.chart = Chart() if chart else None
        self._cancel = button("Cancel", lambda: self.clear("Cancelled."))
        self._cancel.layout.display = "none"
        self._jobs = Latest("panel", self._fail)
        content = [self.html, self.chart] if self.chart else [self.html]
        super().__init__([*content, widgets.HBox([*extras, self._cancel]), self._status])

    def draw(self, content: Content) -> None:
        self.html.value, figure = (content, None) if isinstance(content, str) else content
        if self.chart:
            self.chart.draw(figure)

    def clear(self, note: str = "") -> None:
        """Stop any job and show nothing, so that no result outlives its settings."""
        self._jobs.submit(None)
        self.draw("")
        self._say(small(note) if note else "")

    def compute(
        self, what: str, job: Callable[[Progress], Content], *, timed: bool = False
    ) -> None:
        """A `timed` job runs with decoding and drawing paused, so it shows no progress either."""

        def work(check: Callable[[], None]) -> None:
            shown_at = time.monotonic()

            def progress(done: int, total: int) -> None:
                nonlocal shown_at
                check()
                if not timed and time.monotonic() - shown_at > 0.5:
                    shown_at = time.monotonic()
                    self.draw("")
                    self._say(small(f"{what}: {done / total:.0%}"), busy=True)

            if timed:
                self._say(small(f"{what}, with decoding and drawing paused…"), busy=True)
                with FLOOR.taken(check):
                    content = job(progress)
            else:
                self._say("" if self.html.value else small(f"{what}…"))
                content = job(progress)
            check()
            self.draw(content)
            self._say("")

        self._jobs.submit(work)

    def wait(self, seconds: float | None = None) -> bool:
        return self._jobs.wait(seconds)

    def close(self) -> None:
        if hasattr(self, "_jobs"):
            self._jobs.submit(None)
        super().close()

    def _fail(self, message: str) -> None:
        self.draw("")
        self._say(notice(message))

    def _say(self, html: str, *, busy: bool = False) -> None:
        self._status.value = html
        if self._cancel.layout:  # a closed widget has none
            self._cancel.layout.display = None if busy else "none"


def button(label: str, action: Callable[[], object], **more: Any) -> Any:
    made = widgets.Button(description=label, layout={"width": "auto", "flex": "none"}, **more)
    made.on_click(lambda _: action())
    return made
