"""A workbench without its widgets: the settings, their results, and the work under way.

One lock guards it all. Listeners are called with that lock held, so what they draw is never a
mixture of two moments.
"""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

from cflow.formats.loading import is_hub_id
from cflow.host.files import as_path
from cflow.model.model import Model
from cflow.model.spec import ModelSpec
from cflow_lab.live.agenda import Agenda
from cflow_lab.live.download import fetch
from cflow_lab.live.latest import Latest
from cflow_lab.live.live_run import LiveRun
from cflow_lab.live.questions import misses, quality
from cflow_lab.live.worker import Job
from cflow_lab.state.history import History
from cflow_lab.state.results import Key, Question, Results, Value, all_but, question
from cflow_lab.state.scenarios import PLAIN, Scenario
from cflow_lab.state.settings import Settings
from cflow_lab.state.shelf import Shelf
from cflow_lab.state.subject import BITS, Subject
from cflow_lab.state.wall import balanced_disk

_QUICK_BYTES = 200e6  # a model that reads more for a token is slow to start


class NotYet(Exception):
    """A view has asked for a result that the store does not hold."""

    def __init__(self, key: Key) -> None:
        self.key = key


@dataclass
class Download:
    settings: Settings  # they take effect when the model has arrived
    received_bytes: int = 0


@question("Fitting the emulated disk to this CPU", ignores=all_but())
def _disk_speed(subject: Subject, _: Job) -> float:
    return balanced_disk(subject.model, subject.expert_bytes)


class Session:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.listeners: list[Callable[[bool], None]] = []  # told whether a change is only routine
        self.shelf = Shelf()
        self.results = Results()
        self.agenda = Agenda(self.results, self.lock, self.changed)
        self.live = LiveRun(self.agenda, self.results)
        self.history = History(self.results)
        self.scenario = PLAIN
        self.settings = Settings()  # as they were last asked for
        self.subject: Subject | None = None  # the last that could be opened
        self.download: Download | None = None
        self.error = ""
        self.remark = ""
        self.typed_model = ""  # it stays in its box while it is fetched, and if it is refused
        self.closed = False
        self.is_opening = False
        self._opening_settings: Settings | None = None  # until they have been opened
        self._unbalanced = False
        self._fetched: set[str] = set()
        self._opener = Latest("settings", self._opening_failed)
        self._fetcher = Latest("download", self._opening_failed)

    # Changing the settings

    def first_settings(self, model: Any, scenario: Scenario, changes: dict[str, Any]) -> Settings:
        """Interpret the arguments of `Workbench` and `view`."""
        given: dict[str, Any] = {}
        if isinstance(model, Model) and model.quant in BITS:
            given["quant"] = model.quant
        if isinstance(model, Model | ModelSpec):
            given["model"] = self.shelf.add(model)
        elif model is not None:
            given["model"] = model if isinstance(model, str) else str(as_path(model, "The model"))
        return Settings().replace(**scenario.settings).moved(**given | changes)

    def play(self, scenario: Scenario, settings: Settings) -> None:
        """Start afresh: these settings become the opening ones."""
        with self.lock:
            self.scenario = scenario
            cap = settings.disk_gb_per_second
            guessed = scenario.balances_disk and cap == scenario.settings["disk_gb_per_second"]
            self._unbalanced = guessed and not settings.model
            self._opening_settings = settings
            self.live.samples.clear()
            self.apply(settings)

    def set(self, **changes: Any) -> None:
        with self.lock:
            if changes.keys() & {"disk_gb_per_second", "preset", "size", "model"}:
                self._unbalanced = False
            if self.download and not changes.keys() & {"preset", "size", "model"}:
                self.download.settings = self.download.settings.moved(**changes)
                if self.subject:  # the model that is open stays in use meanwhile
                    self._open(self.settings.moved(**changes))
            else:
                self.apply(self.settings.moved(**changes))

    def restore(self, settings: Settings, remark: str = "") -> None:
        """Go to settings that were saved, or tried before."""
        with self.lock:
            self._unbalanced = False
            self.apply(settings, remark)

    def apply(self, settings: Settings, remark: str = "") -> None:
        with self.lock:
            self._fetcher.submit(None)
            self.download, self.remark, self.typed_model = None, remark, settings.model
            if self.closed:
                self.settings = settings
            elif is_hub_id(settings.model) and settings.model not in self._fetched:
                self.download, self.error = Download(settings), ""
                self._fetcher.submit(partial(self._fetch, self.download))
                self.changed()
            else:
                self._open(settings)

    def cancel_download(self) -> None:
        with self.lock:
            if self.download:
                self.apply(self.settings)

    def refuse(self, message: str) -> None:
        with self.lock:
            self.error = message
            self.changed()

    def _fetch(self, download: Download, check: Callable[[], None]) -> None:
        def report(received_bytes: int) -> None:
            with self.lock:
                download.received_bytes = received_bytes
                self.changed(routine=True)

        fetch(download.settings.model, check, report)
        with self.lock:
            check()
            self._fetched.add(download.settings.model)
            self.apply(download.settings, self.remark)

    def _open(self, settings: Settings) -> None:
        """Callbacks get only this far. Models are opened on another thread."""

        def job(check: Callable[[], None]) -> None:
            first = self._opening_settings
            opening = None
            if first and first != settings and not (first.model or settings.model):
                opening = self.shelf.subject(first) if first.size == settings.size else None
            subject = self.shelf.subject(settings)
            subject.configuration  # noqa: B018 - worked out here, so that the lock is held briefly
            with self.lock:
                check()
                self.adopt(subject, opening)

        self.settings, self.is_opening, self.error = settings, True, ""
        self._opener.submit(job)
        self.changed()

    def _opening_failed(self, message: str) -> None:
        """The controls go back to what is open, so that they never show what is not."""
        with self.lock:
            self.download, self.is_opening = None, False
            if self.subject:
                self._opener.submit(None)
                self.settings, self._opening_settings = self.subject.settings, None
                message += " The last good settings are kept."
            self.refuse(message)

    def adopt(self, subject: Subject, opening: Subject | None = None) -> None:
        """Make it the current subject, and give up the work that was only for the last one."""
        other_model = self.subject is None or subject.settings.model != self.subject.settings.model
        awaited = self._opening_settings and self._opening_settings.model == subject.settings.model
        if other_model or awaited:
            self.history.begin(opening or subject)
            self._opening_settings = None
        self.history.move(None if awaited else self.subject, subject)
        if not self._unbalanced:
            self.history.note_tried()
        self.subject, self.settings, self.is_opening = subject, subject.settings, False
        self.agenda.failures.clear()
        self.agenda.drop(key for key in self.agenda.pending if not self._is_current(key))
        if subject.configuration.weight_bytes < _QUICK_BYTES:
            self._keep_timing([subject])  # before the views have asked for anything
        self.changed()

    def _is_current(self, key: Key) -> bool:
        return key == key.question.key(self.current.configuration, *key.arguments)

    def _balance(self, subject: Subject) -> None:
        def then(gb_per_second: float) -> None:
            if self._unbalanced and self.history.opening:
                self._unbalanced = False
                cap = {"disk_gb_per_second": gb_per_second}
                self._opening_settings = self.history.opening.settings.replace(**cap)
                self._open(self.settings.replace(**cap))

        if known := self.results.get(_disk_speed, subject.configuration):
            then(known)
        elif self.speed_key not in self.agenda.failures:
            self.agenda.submit(_disk_speed, subject, then=then)

    # Results

    @property
    def current(self) -> Subject:
        assert self.subject
        return self.subject

    @property
    def subjects(self) -> list[Subject]:
        """The current one, and the earlier ones whose figures are still wanted."""
        return [self.current, *self.history.unfinished]

    def ask(self, question: Question[Value], *arguments: Hashable) -> Value:
        """The current settings' result. Without one, it starts the work and raises NotYet."""
        value = self.results.get(question, self.current.configuration, *arguments)
        if value is None:
            raise NotYet(self.want(question, self.current, *arguments))
        return value

    def want(self, question: Question[Any], subject: Subject, *arguments: Hashable) -> Key:
        """Start the work, unless it is done, has failed or was cancelled."""
        key = question.key(subject.configuration, *arguments)
        known = self.results.get(question, subject.configuration, *arguments) is not None
        if not known and key not in self.agenda.failures and not self.closed:
            self.agenda.submit(question, subject, arguments)
        return key

    def run(self, question: Question[Any], *arguments: Hashable, **options: Any) -> None:
        """Work it out for the current settings, even if that was done before."""
        with self.lock:
            if self.subject and not self.closed:
                self.agenda.submit(question, self.subject, arguments, **options)
                self.changed()

    def retry(self, key: Key) -> None:
        """The live run and the views ask again by themselves. A button's question needs this."""
        self.agenda.failures.pop(key, None)
        if key != self.speed_key and key.question.timed and self._is_current(key):
            self.run(key.question, *key.arguments)

    def changed(self, routine: bool = False) -> None:
        if not self.closed:
            for listener in self.listeners:
                listener(routine)
            if self.subject and not self.is_opening:
                self._keep_timing(self.subjects)

    def wait(self, seconds: float | None = None) -> bool:
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        while True:
            with self.lock:
                if self.closed or (self.agenda.is_done and not (self.download or self.is_opening)):
                    return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.02)

    def close(self) -> None:
        with self.lock:
            self.closed = True
            self.live.stop()
            self.agenda.drop(self.agenda.pending)
            self._opener.submit(None)
            self._fetcher.submit(None)
            self.subject, self.history.unfinished = None, []
            self.listeners.clear()
            self.shelf.forget()

    # The live run

    def set_running(self, running: bool) -> None:
        with self.lock:
            if running:
                self.agenda.failures.clear()
                self.live.running = True
            else:
                self.live.stop()
            self.changed()

    @property
    def speed_key(self) -> Key:
        """Of the work that the current speed is waiting for."""
        now = self.current.configuration
        return _disk_speed.key(now) if self._unbalanced else self.live.key(now)

    def _keep_timing(self, subjects: list[Subject]) -> None:
        if self._unbalanced:
            self._balance(self.subjects[-1])
        else:
            self.live.keep_timing(subjects)

    def keep_scoring(self) -> None:
        """Whatever tab is in sight, every setting that is tried gets its misses and perplexity."""
        if self.is_opening or not self.subject:
            return
        for subject in self.subjects:
            wanted: list[Question[Any]] = [misses, quality] if subject.writer else [misses]
            keys = [self.want(one, subject) for one in wanted]
            timed = self.results.speed(subject.configuration)
            if timed and not any(key in self.agenda.pending for key in keys):
                self.history.unfinished = [s for s in self.history.unfinished if s is not subject]
