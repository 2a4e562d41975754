"""Recording the first screen as a page that needs no Python, and downloading that page."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from cflow.host.units import size_text
from cflow_lab.demo.grid import Grid
from cflow_lab.demo.page import demo_page
from cflow_lab.drawing.markup import heading, small
from cflow_lab.session.jobs import Job
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.widgets.assembly import button, show_if
from cflow_lab.widgets.download import Download
from cflow_lab.widgets.view import View

_GRID = Grid()


@question("Recording the demo", depends_on=(), timing="paused")
def _demo(_: Subject, job: Job, announce: Callable[[], None]) -> bytes:
    """Record the demo's page. This thread draws the progress, between two samples and only once for
    each per cent."""

    def progress(done: int, total: int) -> None:
        job(done, total)
        if (doing := f"Recording the demo ({job.share:.0%})") != job.doing:
            job.doing = doing
            announce()

    return demo_page(_GRID, progress)


class DemoView(View):
    def _build(self) -> list[Any]:
        self._record = button(
            "Record a demo", lambda: self._session.run(_demo, self._session.changed)
        )
        self._download = Download("Download the demo", "demo.html", lambda: self._page() or b"")
        about = heading(
            "The first screen as one HTML file, which needs no Python and no network",
            f"Its four knobs pick from {len(_GRID.points)} settings of the scenario “memory wall”, "
            "recorded on this CPU. That takes a few minutes, and other results wait meanwhile. "
            "Your own settings and results stay as they are.",
        )
        buttons = widgets.HBox([self._record, self._download])
        return [self._panel(lambda: about), buttons, self._panel(self._answer)]

    def _answer(self) -> str:
        page = self._on_request(_demo, self._session.changed)
        return small(f"The demo is ready. It takes {size_text(len(page))}.") if page else ""

    def _update_controls(self) -> None:
        key = _demo.key(self._subject.configuration, self._session.changed)
        self._record.disabled = key in self._session.agenda.pending
        show_if(self._download, self._page())

    def _page(self) -> bytes | None:
        """The last one that was finished. A recording that fails or is cancelled leaves it."""
        with self._session.lock:
            return self._session.results.get(
                _demo, self._subject.configuration, self._session.changed
            )
