"""The dashboard: controls on the left, views on the right, and a decoder behind them."""

import threading
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from cflow.experiments.recorded import recorded_perplexity
from cflow.host.files import PathLike
from cflow_lab.background import Latest
from cflow_lab.controls import Controls
from cflow_lab.decoder import Decoder
from cflow_lab.figures.markup import notice, small
from cflow_lab.figures.speed import text_panel
from cflow_lab.replacing import replace_earlier
from cflow_lab.report import html_report
from cflow_lab.scenarios import SCENARIOS, WELCOME
from cflow_lab.settings import Settings
from cflow_lab.shelf import starting_point
from cflow_lab.snapshot import Snapshot
from cflow_lab.subject import Subject
from cflow_lab.views import make_view
from cflow_lab.views.base import STYLE, View, close_children
from cflow_lab.views.overview import Overview
from cflow_lab.views.panel import button

TABS = {
    "overview": "Overview",
    "misses": "Misses",
    "tiles": "Tiles",
    "experts": "Experts",
    "timeline": "Timeline",
    "machine": "Machine",
    "what_if": "What if",
    "compare": "Compare",
    "quality": "Quality",
    "train": "Train",
    "scorecard": "Claims",
    "neighbours": "Others",
    "share": "Share",
}
_NO_SCENARIO = "choose one…"


class Workbench(widgets.VBox):
    """Move δd, δe, the tile and top-k, and see the DAG, the misses and this CPU's speed follow.

    `model` is a path, a hub id, a `cflow.Model` or a `cflow.ModelSpec`. Further keywords are
    settings, such as `size="paper"` or `dense_delay=2`; docs/workbench.md lists them.
    """

    def __init__(self, model: Any = None, *, start: bool = True, **settings: Any) -> None:
        super().__init__()
        self._shelf, self._settings = starting_point(model, settings)
        self._subject: Subject | None = None
        self._wanted = start
        self._lock = threading.RLock()
        self._ended = False
        self._changes = Latest("settings", self._refuse)
        self._decoder = Decoder(self._show_live)
        self._overview = Overview(None)
        self._views: dict[str, View] = {"overview": self._overview}
        self.children = self._build()
        self.add_class("cf")
        replace_earlier(self)
        if self._settings == Settings():
            self._hint.value = notice(WELCOME, "hint")
        self._apply(self._settings)

    def set(self, **settings: Any) -> None:
        """Move controls from Python. Another preset or model brings its own delays and top-k."""
        with self._lock:
            self._apply(self._settings.moved(**settings))
            # A hint is for one model, and the welcome for one size of it.
            stale = {"preset", "model"} | ({"size"} if WELCOME in self._hint.value else set())
            if settings.keys() & stale:
                self._hint.value = ""

    def start(self) -> None:
        with self._lock:
            self._wanted = True
            self._show_buttons()
            if self._subject and not self._ended:
                self._decoder.run(self._subject)

    def stop(self) -> None:
        with self._lock:
            self._wanted = False
            self._show_buttons()
            self._decoder.stop()

    def save(self, path: PathLike) -> None:
        """Write the settings as JSON."""
        self._settings.save(path)

    def load(self, path: PathLike) -> None:
        self._apply(Settings.load(path))

    def report(self) -> str:
        """The views that have been opened, as one self-contained HTML page."""
        subject = self._subject or self._shelf.subject(self._settings)
        views = {TABS[name]: view for name, view in self._views.items() if view._subject is subject}
        return html_report(subject, views, text_panel(self._decoder.snapshot))

    def close(self) -> None:
        """Stop decoding, end the threads and free the weights."""
        if not getattr(self, "_ended", True):
            with self._lock:
                self._ended = True
                self._changes.submit(None)
                self._decoder.stop()
            self._decoder.wait(2)
            close_children(self)
            self._shelf.forget()
            self._subject = None
            for view in self._views.values():
                view._forget()
        super().close()

    def _live(self) -> Snapshot:
        return self._decoder.snapshot

    def _build(self) -> list[Any]:
        self._controls = Controls(lambda name, value: self.set(**{name: value}))
        self._start_button = button("Start", self.start, icon="play", button_style="primary")
        self._stop_button = button("Stop", self.stop, icon="stop")
        self._scenario = widgets.Dropdown(
            options=[_NO_SCENARIO, *SCENARIOS], description="scenario"
        )
        self._scenario.add_class("cf-scenario").observe(self._play, "value")
        self._status, self._hint, self._refusal, self._failure = (widgets.HTML() for _ in range(4))
        self._status.add_class("cf-status")
        self._note = widgets.HTML()
        self._tabs = widgets.Tab(
            [self._overview, *(widgets.VBox() for _ in range(len(TABS) - 1))],
            titles=list(TABS.values()),
        )
        self._tabs.observe(lambda _: self._show_tab(), "selected_index")
        self._show_buttons()
        overview, buttons = self._overview, widgets.HBox([self._start_button, self._stop_button])
        knobs = [self._scenario, self._controls, overview.beside, buttons, overview.predict]
        side = widgets.VBox([*knobs, self._hint, self._status, self._note]).add_class("cf-controls")
        main = widgets.VBox([self._refusal, self._failure, self._tabs])
        grid = {"grid_template_columns": "236px minmax(0, 1fr)", "grid_gap": "0 8px"}
        return [widgets.HTML(f"<style>{STYLE}</style>"), widgets.GridBox([side, main], layout=grid)]

    def _apply(self, settings: Settings) -> None:
        """Callbacks only get this far. Loading and drawing happen on another thread."""

        def job(check: Callable[[], None]) -> None:
            loaded = self._subject.settings.model if self._subject else ""
            if settings.model and settings.model != loaded:
                self._refusal.value = notice(f"Loading {settings.model}…", "hint")
            subject = self._shelf.subject(settings)
            with self._lock:
                check()
                self._subject, self._refusal.value = subject, ""
                self._controls.show(subject)
                self._note.value = _about_the_weights(subject)
                self._show_tab()
                if self._wanted:
                    self._decoder.run(subject)

        with self._lock:
            self._settings = settings
            if not self._ended:
                self._changes.submit(job)

    def _refuse(self, message: str) -> None:
        """The controls go back to what is running, so that they never show what is not."""
        with self._lock:
            if self._subject:
                self._settings = self._subject.settings
                self._controls.show(self._subject)
                message += " The last good setting is kept."
            else:
                self._controls.show_settings(self._settings)
            self._refusal.value = notice(message)

    def _play(self, change: Any) -> None:
        if change.new == _NO_SCENARIO:
            return
        scenario = SCENARIOS[change.new]
        self._scenario.value = _NO_SCENARIO  # so that the same one can be played again
        self._hint.value = notice(f"{change.new}. {scenario.watch}", "hint")
        self._wanted = True
        self._show_buttons()
        self._decoder.restart_chart()
        self._apply(Settings().replace(**scenario.settings))
        self._tabs.selected_index = list(TABS).index(scenario.view)

    def _show_tab(self) -> None:
        with self._lock:
            index = self._tabs.selected_index or 0
            name = list(TABS)[index]
            if self._subject is None:
                return
            if name not in self._views:
                self._views[name] = make_view(name, self)
                self._tabs.children[index].children = [self._views[name]]
            self._views[name]._show(self._subject)

    def _show_buttons(self) -> None:
        self._start_button.disabled, self._stop_button.disabled = self._wanted, not self._wanted

    def _show_live(self, snapshot: Snapshot) -> None:
        if self._ended:
            return
        self._status.value = small(snapshot.status)
        self._failure.value = notice(snapshot.error)
        self._overview.show_live(snapshot)


def _about_the_weights(subject: Subject) -> str:
    notes = [subject.note]
    if known := recorded_perplexity(subject.checkpoint, subject.spec):
        notes.append(f"Perplexity on TinyStories: {known:.2f} (recorded).")
    if subject.model.tokenizer:
        notes.append("The text is replayed at reading speed.")
    else:
        notes.append("The numbers under the charts are token ids.")
    return small(" ".join(notes))
