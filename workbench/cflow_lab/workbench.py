"""The dashboard: controls on the left, tabs on the right, and a session behind them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from cflow import CflowError
from cflow.errors import require
from cflow.host.files import PathLike, as_path, replacing
from cflow_lab.report import described, html_page
from cflow_lab.session.incoming import Consent
from cflow_lab.session.jobs import WORKER
from cflow_lab.session.live.decoder import paused_speed
from cflow_lab.session.results import PAUSED
from cflow_lab.session.saved import load_state, state_text
from cflow_lab.session.scenarios import FIRST_SCENARIO, Scenario, scenario_named
from cflow_lab.session.session import Session
from cflow_lab.session.settings import Settings
from cflow_lab.views.results.rows import COLUMNS, result_rows
from cflow_lab.views.results.share import ShareView
from cflow_lab.views.tabs import TABS
from cflow_lab.widgets.assembly import close_children, show_if, surround
from cflow_lab.widgets.compatibility import titled
from cflow_lab.widgets.link import Link
from cflow_lab.widgets.notices import Notices
from cflow_lab.widgets.replacing import replace_earlier
from cflow_lab.widgets.sidebar import Sidebar
from cflow_lab.widgets.still import Still
from cflow_lab.widgets.tab import TabPage
from cflow_lab.widgets.view import View

if TYPE_CHECKING:
    import pandas

    from cflow.measure.estimate import Ratio


class Workbench(widgets.VBox):
    """The dashboard. Move δd, δe, the tile and top-k, and see the DAG, the misses and this CPU's
    speed follow.

    `model` is a path, a hub id, a `cflow.Model` or a `cflow.ModelSpec`. `scenario` names ready-made
    settings, such as "memory wall". Further keywords are settings, such as `size="paper"` or
    `dense_delay=2`; docs/workbench.md lists them.

    With no model, scenario or setting, it opens on "memory wall". Settings that come without a
    scenario change the defaults, which are a tiny trained model in RAM, as they do for `view`.
    """

    def __init__(
        self, model: Any = None, *, start: bool = True, scenario: str | None = None, **settings: Any
    ) -> None:
        super().__init__()
        if model is None and scenario is None and not settings:
            scenario = FIRST_SCENARIO
        session, chosen = Session(), scenario_named(scenario)
        first = session.shelf.first_settings(model, Settings(**chosen.settings), settings)
        self._session = session
        self._views: dict[str, View] = {}  # those that have been opened
        self._sidebar = Sidebar(session, self._play)
        self._notices = Notices(session)
        self._pages = [TabPage(tab, self._show_view) for tab in TABS]
        self._tabs = titled(widgets.Tab(self._pages), [tab.title for tab in TABS])
        self._tabs.observe(lambda _: self._show_view(), "selected_index")
        columns = widgets.GridBox([self._sidebar, self._tabs]).add_class("cf-layout")
        self._link = Link(lambda *click: self._shown.click(*click), session.set_watched)
        surround(self, [self._notices, columns], self._link)
        replace_earlier(self)
        self._show_view()
        session.listeners.append(self._redraw)
        asks = chosen.asks_first and model is None
        self._play(chosen, first, Consent.CLICK_OR_WAIT if asks else Consent.GIVEN, start=start)

    def set(self, **settings: Any) -> None:
        """Move controls from Python. Another preset or model brings its own delays and top-k."""
        self._session.set(settings)

    def start(self) -> None:
        self._session.set_running(True)

    def stop(self) -> None:
        self._session.set_running(False)

    def wait(self, seconds: float | None = None) -> bool:
        """Wait until everything on screen belongs to the current settings, or has said why it
        cannot. While it runs, that includes the verdict on the speed. Says whether that came in
        time."""
        with self._session.lock:
            if self._session.incoming.consent is Consent.CLICK_OR_WAIT:
                self._session.incoming.accept()
        return self._session.wait(seconds)

    def measure(self) -> dict[str, Any]:
        """Time the current settings with drawing paused. It adds a row to `results`, and gives
        that row."""
        session = self._session
        require(not session.closed, "This workbench is closed. Make a new one.")
        self.wait()
        with session.lock:
            require(not session.incoming.is_offered, "Nothing was timed. A download is on offer.")
            require(session.subject and not session.error, f"Nothing was timed. {session.error}")
            require(not WORKER.trainings, "Nothing can be timed while a model is being trained.")
            key = paused_speed.key(session.current.configuration)
            before = len(session.results.timings)
            session.time_with_drawing_paused()
        try:
            self.wait()
        except KeyboardInterrupt:
            with session.lock:
                session.agenda.cancel(key)
                session.changed()
            raise
        with session.lock:
            for row in result_rows(session)[before:]:
                if row["method"] == PAUSED:
                    return row
            failure = session.agenda.failures.get(key)
            reason = failure.error if failure else "The settings changed meanwhile."
        raise CflowError(f"Nothing was timed. {reason}")

    @property
    def change(self) -> Ratio | None:
        """The current speed over the opening settings', with its 99% interval. None while there
        is none. If the two could not be timed in turns, the interval is from 0 to infinity."""
        with self._session.lock:
            verdict = self._session.verdict
        return verdict.comparison.ratio if verdict and verdict.comparison else None

    @property
    def results(self) -> pandas.DataFrame:
        """A row for each measured speed, with all its settings."""
        import pandas

        with self._session.lock:
            return pandas.DataFrame(result_rows(self._session), columns=COLUMNS)

    def save(self, path: PathLike) -> None:
        """Write the settings as JSON."""
        with replacing(as_path(path)) as partial:
            partial.write_text(self._state_text(), encoding="utf-8")

    def load(self, path: PathLike) -> None:
        self._load(path, Consent.GIVEN)

    def report(self) -> str:
        """The views that have been opened, for the current settings, as one HTML page."""
        self.wait()
        return self._report()

    def close(self) -> None:
        """Stop decoding, end the threads and free the weights."""
        if hasattr(self, "_tabs") and not self._session.closed:
            self._session.close()
            close_children(self)
        super().close()

    def _ipython_display_(self) -> None:
        self._link.expect_a_page()
        Still(self, self._link.still_class, "")

    def _load(self, path: PathLike, consent: Consent = Consent.CLICK) -> Settings:
        session = self._session
        may_download = consent is Consent.GIVEN
        settings, remark = load_state(
            path, session.shelf, session.settings, may_download=may_download
        )
        session.restore(settings, remark, consent)
        return settings

    def _report(self) -> str:
        session = self._session
        while True:
            session.wait()
            with session.lock:
                if not session.subject:
                    return html_page(*described(session), {})
                if session.is_opening:
                    continue
                sections = {  # drawing a view also asks for the results that it lacks
                    tab.title: [
                        html
                        for name in tab.views
                        if name in self._views
                        for html in self._views[name].for_the_report()
                    ]
                    for tab in TABS
                }
                if session.agenda.is_done:
                    return html_page(*described(session), sections)

    def _state_text(self) -> str:
        session = self._session
        with session.lock:
            return state_text(session.incoming.settings or session.settings, session.shelf)

    def _play(
        self,
        scenario: Scenario,
        settings: Settings,
        consent: Consent = Consent.CLICK,
        *,
        start: bool = True,
    ) -> None:
        with self._session.lock:
            self._session.live.running = start
            self._session.play(scenario, settings, consent)
            self._open_view(scenario.view)

    def _open_view(self, name: str) -> None:
        index = next(index for index, tab in enumerate(TABS) if name in tab.views)
        self._pages[index].choice.value = name
        self._tabs.selected_index = index

    def _show_view(self) -> None:
        with self._session.lock:
            if self._session.closed:
                return
            page = self._pages[self._tabs.selected_index or 0]
            name = page.choice.value
            if name not in self._views:
                view = self._views[name] = page.tab.views[name][1](self._session)
                if isinstance(view, ShareView):
                    view.connect(self._state_text, self._load, self._report)
                page.children += (view,)
            self._shown = self._views[name]
            for view in page.children[1:]:
                show_if(view, view is self._shown)
            self._shown.redraw()

    def _redraw(self, routine: bool) -> None:
        """Draw what has changed. Only the view in sight is drawn. The browser switches tabs before
        it tells us, so the others have to be marked."""
        self._session.keep_scoring()
        self._shown.redraw(routine)
        self._sidebar.redraw(routine)
        self._notices.redraw()
        is_empty = self._session.incoming.settings and not self._session.subject
        self._tabs.layout.visibility = "hidden" if is_empty else None
        if self._session.is_opening:
            for view in self._views.values():
                view.mark_not_current()
