"""An engine that stays open, and is timed a fraction of a second at a time."""

import statistics
from collections import deque
from collections.abc import Hashable
from contextlib import ExitStack

from cflow.measure.timeline import DISK_STALL, Timeline, node_seconds, read_seconds
from cflow_lab.session.live.timers import expert_use, timer_for
from cflow_lab.session.live.writing import WritingTimer, engine_for_writing
from cflow_lab.session.results import LIVE, PAUSED, Speed, question
from cflow_lab.session.subject import Subject
from cflow_lab.session.worker import Job

SAMPLE_SECONDS = 0.4
_SAMPLES_IN_MEDIAN = 25
_TRACED_TOKENS = 7
_PAUSED_SAMPLES, _PAUSED_TEXTS = 5, 2


class _Run:
    def __init__(self, subject: Subject, job: Job, samples: deque[float]) -> None:
        with ExitStack() as on_failure:  # filling an expert cache can be cancelled
            self.engine = on_failure.enter_context(subject.engine(job))
            self._timer = timer_for(subject, self.engine, job)
            on_failure.pop_all()
        self._samples = samples
        self._traces: list[Timeline] = []
        self._typical: tuple[float, dict[str, float], dict[str, float]] = 0.0, {}, {}

    def sample(self, method: str) -> Speed:
        self._samples.append(self._timer.speed(SAMPLE_SECONDS))
        if len(self._traces) < _TRACED_TOKENS:
            quick = self._samples[-1] * SAMPLE_SECONDS > 6
            self._traces += [self._timer.trace() for _ in range(3 if quick else 1)]
            self._typical = typical_times(self._traces)
        median = statistics.median(self._samples)
        return Speed(
            median,
            self._samples[-1],
            method,
            self.engine.storage_mode,
            *self._typical,
            expert_use(self._timer),
        )


class _DraftingRun:
    """The model writes its text. One plain step is traced first, for the times of the nodes."""

    def __init__(self, subject: Subject, job: Job, samples: deque[float]) -> None:
        with ExitStack() as on_failure:
            self.engine = on_failure.enter_context(engine_for_writing(subject, job))
            self._typical = typical_times([timer_for(subject, self.engine, job).trace()])
            self._timer = WritingTimer(subject, self.engine, job)
            on_failure.pop_all()
        self._samples = samples

    def sample(self, method: str) -> Speed:
        """From the mean of the samples, so that easy and hard passages count alike."""
        timer = self._timer
        is_live = method == LIVE
        self._samples.append(timer.speed(SAMPLE_SECONDS) if is_live else timer.whole_text_speed())
        return Speed(
            statistics.fmean(self._samples),
            self._samples[-1],
            method,
            self.engine.storage_mode,
            *self._typical,
            drafting=timer.drafting,
        )


def typical_times(traces: list[Timeline]) -> tuple[float, dict[str, float], dict[str, float]]:
    """Of the median token: its share of waiting, and each node's computing and reading."""
    trace = sorted(traces, key=lambda t: t.seconds)[(len(traces) - 1) // 2]
    return trace.share(DISK_STALL), node_seconds(trace), read_seconds(trace)


def _run_for(subject: Subject, job: Job, samples: deque[float]) -> _Run | _DraftingRun:
    return (_DraftingRun if subject.draft else _Run)(subject, job, samples)


class Decoder:
    """Only the worker's thread calls it."""

    def __init__(self) -> None:
        self._open: tuple[Hashable, _Run | _DraftingRun] | None = None
        # A short second visit adds to the first one's samples, and does not replace them.
        self._samples: dict[Hashable, deque[float]] = {}

    def sample(self, subject: Subject, job: Job) -> Speed:
        key = subject.configuration.key()
        if self._open is None or self._open[0] != key:
            self.close()  # first, so that two tilings are never in memory together
            samples = self._samples.setdefault(key, deque(maxlen=_SAMPLES_IN_MEDIAN))
            self._open = key, _run_for(subject, job, samples)
        job(1, 1)
        return self._open[1].sample(LIVE)

    def close(self) -> None:
        if self._open:
            self._open[1].engine.close()
            self._open = None


@question("Starting the engine", timing="live")
def live_speed(subject: Subject, job: Job, decoder: Decoder) -> Speed:
    return decoder.sample(subject, job)


@question("Timing", timing="paused")
def paused_speed(subject: Subject, job: Job) -> Speed:
    run = _run_for(subject, job, deque())
    samples = _PAUSED_TEXTS if subject.draft else _PAUSED_SAMPLES
    with run.engine:
        for done in range(samples):
            job(done, samples)
            speed = run.sample(PAUSED)
    return speed
