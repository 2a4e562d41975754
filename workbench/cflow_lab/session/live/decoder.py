"""Engines that stay open, and are timed a fraction of a second at a time."""

from __future__ import annotations

import statistics
import time
from collections import deque
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from cflow import CflowError
from cflow.measure.compare import time_block
from cflow_lab.session.jobs import Job
from cflow_lab.session.live.timers import expert_use, timer_for, turns_for
from cflow_lab.session.live.writing import WritingTimer, engine_for_writing
from cflow_lab.session.results import LIVE, PAUSED, DecodingSpeed, question
from cflow_lab.session.subject import Subject
from cflow_lab.session.verdict import Verdict

if TYPE_CHECKING:
    from cflow.measure.timeline import Timeline


SAMPLE_SECONDS = 0.4
_SAMPLES_IN_MEDIAN = 25
_TRACED_TOKENS = 7
_TYPICAL = 0.1  # a traced token may differ from the measured time by this share
_PAUSED_SAMPLES, _PAUSED_TEXTS = 5, 2


class _PlainRun:
    """An open engine that is timed on single steps, and its latest samples."""

    def __init__(self, subject: Subject, job: Job, samples: deque[float]) -> None:
        with ExitStack() as on_failure:  # filling an expert cache can be cancelled
            self.engine = on_failure.enter_context(subject.engine(job))
            self._timer = timer_for(subject, self.engine, job)
            self.turn = turns_for(self._timer)
            on_failure.pop_all()
        self._samples = samples
        self._traces: list[Timeline] = []

    def sample(self, method: str, job: Job) -> DecodingSpeed:
        deadline, turns = time.perf_counter() + SAMPLE_SECONDS, [self.turn()]
        while time.perf_counter() < deadline:
            job(0, 1)
            turns.append(self.turn())
        return self.speed_after(statistics.median(turns), method)

    def speed_after(self, sample: float, method: str) -> DecodingSpeed:
        self._samples.append(sample)
        if len(self._traces) < _TRACED_TOKENS:
            self._traces.append(self._timer.trace())
        median = statistics.median(self._samples)
        token = typical_token(self._traces, median)
        mode = self.engine.storage_mode
        return DecodingSpeed(median, sample, method, mode, token, expert_use(self._timer))

    def token_at(self, speed: float) -> Timeline:
        """A token that is traced now, and took about as long as that speed says."""
        traces = [self._timer.trace()]
        while len(traces) < 3 and abs(traces[-1].seconds * speed - 1) > _TYPICAL:
            traces.append(self._timer.trace())
        return typical_token(traces, speed)


class _DraftingRun:
    """An open engine that is timed while the model writes its text. Plain steps are traced first,
    for the times of the nodes."""

    def __init__(self, subject: Subject, job: Job, samples: deque[float]) -> None:
        with ExitStack() as on_failure:
            self.engine = on_failure.enter_context(engine_for_writing(subject, job))
            plain = timer_for(subject, self.engine, job)
            self._token = min((plain.trace() for _ in range(3)), key=lambda trace: trace.seconds)
            self._timer = WritingTimer(subject, self.engine, job)
            on_failure.pop_all()
        self._samples = samples

    def sample(self, method: str, _: Job) -> DecodingSpeed:
        """The speed as the mean of the samples, so that easy and hard passages count alike."""
        timer = self._timer
        is_live = method == LIVE
        self._samples.append(timer.speed(SAMPLE_SECONDS) if is_live else timer.whole_text_speed())
        mean, mode = statistics.fmean(self._samples), self.engine.storage_mode
        return DecodingSpeed(
            mean, self._samples[-1], method, mode, self._token, drafting=timer.drafting
        )


def typical_token(traces: list[Timeline], tokens_per_second: float) -> Timeline:
    """The traced token whose length agrees best with that speed."""
    return min(traces, key=lambda trace: abs(trace.seconds * tokens_per_second - 1))


def _run_for(subject: Subject, job: Job, samples: deque[float]) -> _PlainRun | _DraftingRun:
    return (_DraftingRun if subject.draft else _PlainRun)(subject, job, samples)


class Race(NamedTuple):
    """The opening settings, with which the current ones may take turns, and how that stands."""

    opening: Subject
    verdict: Verdict | None  # None if no turns are wanted. Its engine then only stays open


class Decoder:
    """The open engines of the current settings and of the opening ones. Only the worker's thread
    calls it."""

    def __init__(self) -> None:
        self._open: dict[Hashable, _PlainRun | _DraftingRun] = {}
        # A short second visit adds to the first one's samples, and does not replace them.
        self._samples: dict[Hashable, deque[float]] = {}

    def sample(
        self, subject: Subject, job: Job, race: Race | None
    ) -> tuple[DecodingSpeed, Verdict | None]:
        # First, so that no tiling stays in memory that is not needed.
        self.close(keeping=[subject, race.opening] if race else [subject])
        if not race or not race.verdict:
            return self._run(subject, job).sample(LIVE, job), None
        opening, current = self._run(race.opening, job), self._run(subject, job)
        assert isinstance(opening, _PlainRun) and isinstance(current, _PlainRun)
        verdict = _take_turns(opening, current, race.verdict, job)
        sample = statistics.median(speed for _, speed in verdict.blocks[len(race.verdict.blocks) :])
        return current.speed_after(sample, LIVE), verdict

    def can_open(self, opening: Subject, current: Subject, job: Job) -> bool:
        """Start the opening settings' engine. That comes before the current one, because a model
        keeps only its latest tiling for other jobs."""
        self.close(keeping=[opening, current])
        try:
            self._run(opening, job)
        except CflowError:  # the user may have moved a knob to get away from that very error
            return False
        return True

    def close(self, keeping: list[Subject]) -> None:
        for key in self._open.keys() - {subject.configuration.key() for subject in keeping}:
            self._open.pop(key).engine.close()

    def _run(self, subject: Subject, job: Job) -> _PlainRun | _DraftingRun:
        key = subject.configuration.key()
        if key not in self._open:
            samples = self._samples.setdefault(key, deque(maxlen=_SAMPLES_IN_MEDIAN))
            self._open[key] = _run_for(subject, job, samples)
        job(1, 1)
        return self._open[key]


def _take_turns(opening: _PlainRun, current: _PlainRun, verdict: Verdict, job: Job) -> Verdict:
    """The verdict after more turns: for the time of one sample, or until there is an outcome."""
    deadline = verdict.seconds + SAMPLE_SECONDS
    while not verdict.outcome and verdict.seconds < deadline:
        job(1, 1)
        started = time.perf_counter()
        block = time_block(opening.turn, current.turn, 0)
        verdict = verdict.after(block, time.perf_counter() - started)
    if verdict.outcome and (result := verdict.comparison):
        before = opening.token_at(result.a_tokens_per_second)
        return replace(verdict, timelines=(before, current.token_at(result.b_tokens_per_second)))
    return verdict


@question("Timing", timing="paused")
def paused_speed(subject: Subject, job: Job) -> DecodingSpeed:
    run = _run_for(subject, job, deque())
    samples = _PAUSED_TEXTS if subject.draft else _PAUSED_SAMPLES
    with run.engine:
        for done in range(samples):
            job(done, samples)
            speed = run.sample(PAUSED, job)
    return speed
