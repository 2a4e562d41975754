"""The live run: one sample of the speed after another, for as long as it is running.

After a move, the samples are taken in turns with the opening settings, until there is a verdict.
"""

import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from cflow_lab.session.agenda import Agenda
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.history import VisitedSettings
from cflow_lab.session.jobs import WORKER, Job
from cflow_lab.session.live.decoder import Decoder, Race
from cflow_lab.session.live.knob_kernels import KnobWarmer
from cflow_lab.session.results import DecodingSpeed, Key, Question, Results
from cflow_lab.session.subject import Subject
from cflow_lab.session.verdict import Verdict, unpaired

_SAMPLES_KEPT = 60
_HEAD_START_SECONDS = 1.5  # of turns, in which a quiet computer reaches a verdict
_DRAWING_SECONDS = 1.0  # between two drawings of samples that bring no news


class _Sample(NamedTuple):
    speed: DecodingSpeed
    opening: Configuration | None  # that it took turns with
    verdict: Verdict | None
    opening_failed: bool = False


class LiveRun:
    """The timing that goes on while a workbench runs. It asks for one sample after another."""

    def __init__(self, agenda: Agenda, results: Results, history: VisitedSettings) -> None:
        self.running = False
        # Without a page, each setting gets only its first sample and its verdict.
        self.is_watched = True
        self.samples: deque[tuple[Configuration, float]] = deque(maxlen=_SAMPLES_KEPT)
        self._agenda = agenda
        self._results = results
        self._history = history
        self._decoder = Decoder()
        self._warmer = KnobWarmer()
        self._question = Question(self._sample, "Starting the engine", timing="live")
        self._race: tuple[Subject, Race] | None = None  # replaced whole, since the worker reads it
        self._next_drawing = 0.0

    def key(self, configuration: Configuration) -> Key:
        return self._question.key(configuration)

    def verdict(self, of: Configuration) -> Verdict | None:
        """The verdict on the current settings. It is None if there is nothing to set against the
        opening ones."""
        opening = self._history.opening
        if not opening or opening.same_as(of):
            return None
        verdict = self._results.verdict(of, opening)
        if verdict and (verdict.comparison or self.running):
            return verdict
        if self.running and not self.why_unpaired(of):
            return Verdict()
        before, now = self._results.speed(opening), self._results.speed(of)
        return unpaired(before.tokens_per_second, now.tokens_per_second) if before and now else None

    def why_unpaired(self, of: Configuration) -> str:
        """Why the current settings cannot take turns with the opening ones, if they cannot."""
        if of.drafts or (self._history.opening or of).drafts:
            return "drafting is timed on its own text"
        return self._history.why_no_rival

    def awaits_verdict(self, of: Configuration) -> bool:
        pending, verdict = self._agenda.pending.get(self.key(of)), self.verdict(of)
        is_open = verdict and not verdict.outcome and not self.why_unpaired(of)
        return bool(is_open and pending and not WORKER.holds_up(pending))

    def is_worth_drawing(self, routine: bool) -> bool:
        """Asked at each change. Drawing takes time from what is measured."""
        if routine and time.monotonic() < self._next_drawing:
            return False
        self._next_drawing = time.monotonic() + _DRAWING_SECONDS
        return True

    def keep_timing(self, subjects: Sequence[Subject]) -> None:
        """Ask for the first subject's next sample. Any other needs only one sample."""
        if not self.running:
            return
        current = subjects[0]
        verdict = self._open_verdict(current)
        rival = self._history.rival
        self._race = (current, Race(rival, verdict)) if rival else None
        for subject in subjects:
            of, is_current = subject.configuration, subject is current
            known = self._results.speed(of) is not None
            is_wanted = not known or (is_current and (self.is_watched or verdict))
            if not is_wanted or self.key(of) in self._agenda.failures:
                continue
            if known and is_current:
                self._warmer.start(subject)
            # Misses and perplexity wait for a verdict, unless the computer is busy.
            is_due = not known or bool(verdict and verdict.seconds < _HEAD_START_SECONDS)
            urgent = is_current and is_due and of.is_small
            then = partial(self._sampled, of)
            self._agenda.submit(self._question, subject, then=then, routine=known, urgent=urgent)

    def stop(self) -> None:
        self.running, self._race = False, None
        self._warmer.stop()
        self._agenda.forget(self._question)
        WORKER.submit(Job("Stopping", lambda _: self._decoder.close([])))

    def release_engine(self) -> None:
        """Close the current engine, before any other job. The opening settings' engine stays, if
        there is room for two."""
        self._race, keeping = None, [self._history.rival] if self._history.rival else []
        WORKER.submit(Job("Stopping", lambda _: self._decoder.close(keeping)), urgent=True)

    def close_engines(self, *, unless: Question[Any]) -> None:
        """Close them now, unless that question is the live run's. Only the worker calls this."""
        if unless is not self._question:
            self._decoder.close([])

    def _open_verdict(self, current: Subject) -> Verdict | None:
        """The verdict that further turns would add to, or None if no turns are wanted. A large
        model's turns are slow, so its speed comes first."""
        of = current.configuration
        verdict = None if self.why_unpaired(of) else self.verdict(of)
        is_ready = of.is_small or self._results.speed(of)
        return verdict if verdict and not verdict.outcome and is_ready else None

    def _sample(self, subject: Subject, job: Job) -> _Sample:
        """Take the next sample. This runs on the worker."""
        current, race = self._race or (subject, None)
        if race and not current.configuration.same_as(subject.configuration):
            race = Race(race.opening, None)
        if race and race.verdict and not self._decoder.can_open(race.opening, subject, job):
            speed, _ = self._decoder.sample(subject, job, None)
            return _Sample(speed, None, None, opening_failed=True)
        speed, verdict = self._decoder.sample(subject, job, race)
        return _Sample(speed, race.opening.configuration if race else None, verdict)

    def _sampled(self, of: Configuration, sample: _Sample) -> None:
        self.samples.append((of, sample.speed.latest))
        if sample.opening_failed:
            self._history.give_up_rival()
        if sample.opening and sample.verdict:
            self._results.put_verdict(of, sample.opening, sample.verdict)
            if sample.verdict.outcome:
                self._next_drawing = 0
        self._results.put_speed(of, sample.speed, self._history.opening)
