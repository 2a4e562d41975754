"""A workbench without its widgets: the settings, their results, and the work under way.

One lock guards it all. Listeners are called with that lock held, so what they draw is never a
mixture of two moments.
"""

import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from cflow.measure.machine.this_machine import MachineReport, known_machine
from cflow_lab.session.agenda import Agenda
from cflow_lab.session.history import VisitedSettings
from cflow_lab.session.incoming import Consent, Incoming
from cflow_lab.session.jobs import Job, Runner, wait_until
from cflow_lab.session.live.conversation import OpenChat, text
from cflow_lab.session.live.decoder import paused_speed
from cflow_lab.session.live.live_run import LiveRun
from cflow_lab.session.questions import balanced_disk_speed, misses, quality, this_computer
from cflow_lab.session.results import Key, Question, Results, Value
from cflow_lab.session.scenarios import NO_SCENARIO, Scenario
from cflow_lab.session.settings import Settings
from cflow_lab.session.shelf import Shelf
from cflow_lab.session.subject import Subject
from cflow_lab.session.texts import Texts
from cflow_lab.session.verdict import Verdict
from cflow_lab.session.wiring import WIRING_KNOBS

_WHICH_MODEL = {"preset", "size", "model"}


class NotYet(Exception):
    """The exception for a view that has asked for a result that the store does not hold."""

    def __init__(self, key: Key) -> None:
        self.key = key


class Session:
    """The current settings, the subject that they stand for, its results and its jobs."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.listeners: list[Callable[[bool], None]] = []  # told whether a change is only routine
        self.shelf = Shelf()
        self.results = Results()
        self.history = VisitedSettings(self.results)
        self.agenda = Agenda(self.results, self.lock, self.changed, self._make_room)
        self.live = LiveRun(self.agenda, self.results, self.history)
        self.chat = OpenChat()
        self.texts = Texts()
        self.incoming = Incoming(
            self.lock,
            changed=self.changed,
            arrived=lambda settings: self.apply(settings, self.remark),
            failed=self.refuse,
        )
        self.scenario = self._scenario_in_sight = NO_SCENARIO  # they differ while one is opened
        self.settings = Settings()  # as they were last asked for
        self.subject: Subject | None = None  # the last that could be opened
        self.is_opening = False  # whether `subject` has yet to catch up with `settings`
        self.closed = False
        self.error = ""
        self.remark = ""
        self.typed_model = ""  # it stays in its box while it is fetched, and if it is refused
        self._next_opening: Settings | None = None  # a scenario's, until they have been opened
        self._disk_is_a_guess = False  # nothing is timed until the scenario's disk is balanced
        self._opener = Runner("settings")

    # Changing the settings

    def play(self, scenario: Scenario, settings: Settings, consent: Consent) -> None:
        """Start afresh: these settings become the opening ones."""
        with self.lock:
            self.scenario, self._next_opening = scenario, settings
            self._disk_is_a_guess = scenario.has_to_balance(settings)
            self.apply(settings, consent=consent)

    def set(self, changes: dict[str, Any], *, by_hand: bool = False) -> None:
        """Change some settings. While a model is being fetched, a change applies to it and to the
        one that is open. But a wiring suits only one model: the one in sight if a control is moved
        `by_hand`."""
        with self.lock:
            if changes.keys() & {"disk_gb_per_second", *_WHICH_MODEL}:
                self._disk_is_a_guess = False
            if by_hand and changes.get("model") not in (None, "", self.settings.model):
                changes = self._scenario_in_sight.conditions_to_drop(self.settings) | changes
            awaited = self.incoming.settings
            if not awaited or changes.keys() & _WHICH_MODEL:
                consent = Consent.CLICK if by_hand else Consent.GIVEN
                self.apply(self.settings.moved(**changes), consent=consent)
            elif not self.subject:
                self.settings = self.incoming.settings = awaited.moved(**changes)
            else:
                shared = {name: v for name, v in changes.items() if name not in WIRING_KNOBS}
                self.incoming.settings = awaited.moved(**shared if by_hand else changes)
                self._open(self.settings.moved(**changes if by_hand else shared))

    def restore(
        self, settings: Settings, remark: str = "", consent: Consent = Consent.CLICK
    ) -> None:
        """Go to settings that were saved, or tried before."""
        with self.lock:
            self._disk_is_a_guess = False
            self.apply(settings, remark, consent)

    def apply(self, settings: Settings, remark: str = "", consent: Consent = Consent.CLICK) -> None:
        with self.lock:
            self.incoming.cancel()
            self.error, self.remark, self.typed_model = "", remark, settings.model
            if self.closed or not self.subject:
                self.settings = settings
            if self.closed:
                return
            if self.incoming.is_needed(settings):
                self.incoming.start(settings, consent)
                self.changed()
            else:
                self._open(settings)

    @property
    def awaits_scenario(self) -> bool:
        """Whether the model that is wanted from the hub is that of a scenario just chosen."""
        awaited, opening = self.incoming.settings, self._next_opening
        return bool(awaited and opening and awaited.model == opening.model)

    def accept_download(self) -> None:
        with self.lock:
            if self.incoming.is_offered:  # a late click must not accept a size that nobody saw
                self.incoming.accept()

    def cancel_download(self) -> None:
        with self.lock:
            if self.awaits_scenario:
                self.scenario, self._next_opening = self._scenario_in_sight, None
            if self.incoming.settings:
                self.apply(self.settings if self.subject else self.settings.moved(model=""))

    def refuse(self, message: str) -> None:
        with self.lock:
            self.error = f"{message} The last good settings are kept." if self.subject else message
            self.changed()

    def _open(self, settings: Settings) -> None:
        """Start to open the settings' model on another thread, so that no callback waits for it."""

        def work(job: Job) -> None:
            first, opening = self._next_opening, None
            # A knob may move before the opening settings are open. They are still the baseline.
            if first and first != settings and not first.model and first.size == settings.size:
                opening = None if settings.model else self.shelf.subject(first)
            subject = self.shelf.subject(settings)
            subject.configuration  # noqa: B018 - worked out here, so that the lock is held briefly
            with self.lock:
                job.check()
                self.adopt(subject, opening)

        self.settings, self.is_opening, self.error = settings, True, ""
        self.agenda.drop_routine()
        self._opener.replace(Job("Opening", work, self._opening_failed, self.lock))
        self.changed()

    def _opening_failed(self, message: str) -> None:
        """Show why. The controls go back to what is open, so that they never show what is not."""
        self.is_opening, self._next_opening = False, None
        if self.subject:
            self.settings = self.subject.settings
        self.refuse(message)

    def adopt(self, subject: Subject, opening: Subject | None = None) -> None:
        """Make it the current subject, and give up the work that was only for the last one."""
        left, model = self.subject, subject.settings.model
        starts_scenario = self._next_opening and self._next_opening.model == model
        if starts_scenario:
            self._scenario_in_sight = self.scenario
        if starts_scenario or not left or left.settings.model != model:
            self.live.samples.clear()
            self.history.begin(opening or subject)
            self._next_opening = left = None
        self.history.move(left, subject)
        if not left or not left.configuration.same_as(subject.configuration):
            self.results.forget_busy_verdicts()
        self.subject, self.settings, self.is_opening = subject, subject.settings, False
        self.agenda.keep_only(subject.configuration)
        self.chat.end()
        if subject.configuration.is_small:
            self._keep_timing([subject])  # before the views have asked for anything
        else:  # the old tiles must be freed before any job makes the new ones
            self.live.release_engine()
        self.changed()

    # Results

    @property
    def current(self) -> Subject:
        assert self.subject
        return self.subject

    def ask(self, question: Question[Value], *arguments: Hashable) -> Value:
        """The current settings' result. Without one, it starts the work and raises NotYet."""
        value = self.results.get(question, self.current.configuration, *arguments)
        if value is None:
            raise NotYet(self.agenda.want(question, self.current, *arguments))
        return value

    def peek(self, question: Question[Value], *arguments: Hashable) -> Value | None:
        """The result or None. It starts the work as `ask` does, for a result that a view can do
        without."""
        self.agenda.want(question, self.current, *arguments)
        return self.results.get(question, self.current.configuration, *arguments)

    @property
    def verdict(self) -> Verdict | None:
        """The verdict on the current settings' speed, against the opening settings'."""
        if not self.subject or self.is_opening or self._disk_is_a_guess:
            return None
        return self.live.verdict(self.subject.configuration)

    def measured_machine(self) -> MachineReport:
        """This computer's measurements, asked for as by `ask`. Any earlier measurement in this
        process will do."""
        return known_machine() or self.ask(this_computer)

    def run(self, question: Question[Any], *arguments: Hashable, **options: Any) -> None:
        """Answer a question for the current settings, even if that was done before."""
        with self.lock:
            if self.subject:
                self.agenda.submit(question, self.subject, arguments, **options)
                self.changed()

    def keep_scoring(self) -> None:
        """Whatever tab is in sight, every setting that is tried gets its misses and perplexity."""
        if self.is_opening or not self.subject:
            return
        for subject in [self.subject, *self.history.unfinished]:
            wanted: list[Question[Any]] = [misses, quality] if subject.writer else [misses]
            keys = [self.agenda.want(one, subject) for one in wanted]
            timed = self.results.speed(subject.configuration)
            # A slider that is dragged passes settings at which nothing gets measured.
            scored = timed or self.results.get(misses, subject.configuration)
            if scored and self.history.opening and not self._disk_is_a_guess:
                self.results.note_tried(self.history.opening)
                self.results.note_tried(subject.configuration)
            if timed and not any(key in self.agenda.pending for key in keys):
                self.history.unfinished = [s for s in self.history.unfinished if s is not subject]

    def changed(self, routine: bool = False) -> None:
        """Redraw, and keep the live run going. A `routine` change only renews a result."""
        with self.lock:
            if self.closed:
                return
            if self.live.is_worth_drawing(routine):
                for listener in self.listeners:
                    listener(routine)
            if self.subject and not self.is_opening:
                self._keep_timing([self.subject, *self.history.unfinished])

    def wait(self, seconds: float | None = None) -> bool:
        return wait_until(self._is_settled, seconds)

    def _is_settled(self) -> bool:
        with self.lock:
            is_judging = self.subject and self.live.awaits_verdict(self.subject.configuration)
            is_busy = is_judging or self.incoming.is_busy or self.is_opening
            return self.agenda.is_done and not is_busy

    def close(self) -> None:
        with self.lock:
            self.closed, self.is_opening = True, False
            self.live.stop()
            self.agenda.keep_only(None)
            self.chat.end()
            self._opener.cancel_all()
            self.incoming.cancel()
            self.subject = None
            self.history.let_go()
            self.listeners.clear()
            self.shelf.forget()

    def _make_room(self, question: Question[Any]) -> None:
        """Close the engines that stay open between jobs, except the one that the question uses."""
        self.live.close_engines(unless=question)
        if question is not text:
            self.chat.close()

    # The live run

    def set_running(self, running: bool) -> None:
        with self.lock:
            if running:
                self.live.running = True
                self.results.forget_busy_verdicts()
            else:
                self.live.stop()
            self.changed()

    def time_with_drawing_paused(self) -> None:
        with self.lock:
            if self.subject:
                keep = partial(self.results.put_speed, self.subject.configuration)
                self.run(paused_speed, then=keep)

    def set_watched(self, is_watched: bool) -> None:
        with self.lock:
            self.live.is_watched = is_watched
            self.changed()

    @property
    def speed_key(self) -> Key:
        """The key of the work that the current speed is waiting for."""
        if self._disk_is_a_guess:
            return balanced_disk_speed.key(self._to_balance.configuration)
        return self.live.key(self.current.configuration)

    @property
    def _to_balance(self) -> Subject:
        return [*self.history.unfinished, self.current][0]  # the opening one, if it is at hand

    def _keep_timing(self, subjects: list[Subject]) -> None:
        if not self._disk_is_a_guess:
            self.live.keep_timing(subjects)
            return
        self.agenda.want(balanced_disk_speed, self._to_balance)
        speed = self.results.get(balanced_disk_speed, self._to_balance.configuration)
        if speed is not None and (guessed := self.history.opening):
            # These weights are on the shelf, so no other thread has to open them. The first speed
            # is then asked for before the worker can start on anything else.
            opening, current = (
                self.shelf.subject(settings.replace(disk_gb_per_second=speed))
                for settings in (guessed.settings, self.settings)
            )
            self._disk_is_a_guess, self._next_opening = False, opening.settings
            self.adopt(current, opening)
