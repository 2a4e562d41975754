"""What all views share: a subject to follow, and a way to end."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import ipywidgets as widgets

from cflow_lab.snapshot import Snapshot
from cflow_lab.subject import Subject
from cflow_lab.views.panel import Panel

STYLE = (Path(__file__).parents[1] / "widgets" / "style.css").read_text(encoding="utf-8")


class Host(Protocol):
    """The workbench around a view, if there is one."""

    def _live(self) -> Snapshot: ...

    def set(self, **settings: Any) -> None: ...

    def load(self, path: Any) -> None: ...

    def report(self) -> str: ...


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
        """The view's children. Most have just one panel."""
        self._panel = Panel()
        return [self._panel]

    def _refresh(self, subject: Subject) -> None:
        """The settings have changed."""

    def _start(self) -> None:
        """Alone, a view that measures does so without waiting for its button."""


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
