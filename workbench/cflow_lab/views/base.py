"""What all views share: a subject, background jobs with progress, and errors in words."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import ipywidgets as widgets

from cflow.model.weights import Progress
from cflow_lab.background import FLOOR, Latest
from cflow_lab.decoder import Snapshot
from cflow_lab.figures.style import Figure, notice, small
from cflow_lab.shelf import Subject
from cflow_lab.widgets.chart import Chart

STYLE = (Path(__file__).parents[1] / "widgets" / "style.css").read_text(encoding="utf-8")


class Host(Protocol):
    """The workbench around a view, if there is one."""

    def _live(self) -> Snapshot: ...

    def set(self, **settings: Any) -> None: ...

    def load(self, path: Any) -> None: ...

    def report(self) -> str: ...


class Panel(widgets.VBox):
    """A title that gives the answer, and under it HTML or a chart.
    It computes in the background."""

    def __init__(self, *extras: Any, chart: bool = False) -> None:
        self.html, self._status = widgets.HTML(), widgets.HTML()
        self.chart = Chart() if chart else None
        self._cancel = button("Cancel", lambda: self.clear("Cancelled."))
        self._cancel.layout.display = "none"
        self._jobs = Latest("panel", self._fail)
        super().__init__(
            [
                self.html,
                *filter(None, [self.chart]),
                widgets.HBox([*extras, self._cancel]),
                self._status,
            ]
        )

    def draw(self, content: str | tuple[str, Figure]) -> None:
        self.html.value, figure = (content, None) if isinstance(content, str) else content
        if self.chart:
            self.chart.draw(figure)

    def clear(self, note: str = "") -> None:
        """Stop any job and show nothing, so that no result outlives its settings."""
        self._jobs.submit(None)
        self.draw("")
        self._say(small(note) if note else "")

    def compute(
        self, what: str, job: Callable[[Progress], str | tuple[str, Figure]], *, timed: bool = False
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
                self._say(small(f"{what}…") * (not self.html.value))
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


class View(widgets.VBox):
    """One tab of the workbench. It also works alone."""

    def __init__(self, host: Host | None) -> None:
        super().__init__()
        self._host = host
        self._subject: Subject | None = None
        self.children = self._build()

    def wait(self, seconds: float | None = None) -> bool:
        """Until the view has finished computing. Says whether that came in time."""
        return all(
            widget.wait(seconds) for widget in descendants(self) if isinstance(widget, Panel)
        )

    def close(self) -> None:
        close_children(self)
        super().close()

    def _show(self, subject: Subject) -> None:
        if subject is not self._subject:
            self._subject = subject
            self._refresh(subject)

    def _forget(self) -> None:
        """Let go of the weights. A closed widget can live on in a notebook's history."""
        for view in (self, *descendants(self)):
            for name, kept in list(vars(view).items()):
                if isinstance(kept, Subject):
                    setattr(view, name, None)

    @property
    def _current(self) -> Subject:
        assert self._subject
        return self._subject

    def _build(self) -> list[Any]:
        raise NotImplementedError

    def _refresh(self, subject: Subject) -> None:
        """The settings have changed."""

    def _start(self) -> None:
        """Alone, a view that measures does so without waiting for its button."""


def button(label: str, action: Callable[[], object], **more: Any) -> Any:
    made = widgets.Button(description=label, layout={"width": "auto", "flex": "none"}, **more)
    made.on_click(lambda _: action())
    return made


def descendants(widget: Any) -> Iterator[Any]:
    for child in getattr(widget, "children", ()):
        yield child
        yield from descendants(child)


def close_children(widget: Any) -> None:
    """ipywidgets keeps every widget alive until it is closed, with its layout and its style."""
    for child in list(descendants(widget)):
        for part in (child, getattr(child, "layout", None), getattr(child, "style", None)):
            if isinstance(part, widgets.Widget):
                part.close()
