"""The questions that one workbench has put to the worker, and how each of them stands."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from cflow.host.jit import kernels_in_progress
from cflow_lab.live.latest import Superseded, in_words
from cflow_lab.live.worker import WORKER, Job
from cflow_lab.state.results import Key, Question, Results
from cflow_lab.state.subject import Subject

_BROWSER_SECONDS = 0.3  # for it to finish drawing, before something is timed
CANCELLED = "Cancelled."


@dataclass(frozen=True)
class Entry:
    job: Job
    routine: bool  # it only renews a result that is there, so nobody has to wait for it


class Agenda:
    """Every method is called with `lock` held, and so is `changed`."""

    def __init__(
        self, results: Results, lock: threading.RLock, changed: Callable[[bool], None]
    ) -> None:
        """`changed` is told whether the change was only routine."""
        self.pending: dict[Key, Entry] = {}
        self.failures: dict[Key, str] = {}
        self._results = results
        self._lock = lock
        self._changed = changed

    def submit(
        self,
        question: Question[Any],
        subject: Subject,
        arguments: tuple[Hashable, ...] = (),
        *,
        then: Callable[[Any], None] = lambda _: None,
        routine: bool = False,
        live: bool = False,
    ) -> None:
        """`then` gets the result. A `live` question is timed without pausing the drawing."""
        key = question.key(subject.configuration, *arguments)
        if key in self.pending:
            return
        self.failures.pop(key, None)

        def work(job: Job) -> None:
            try:
                if question.timed:
                    with self._lock:
                        self._changed(False)
                    time.sleep(_BROWSER_SECONDS)
                value, failure = question.compute(subject, job, *arguments), ""
            except Superseded:
                return
            except Exception as error:  # it belongs on screen, not in a log that nobody reads
                value, failure = None, in_words(error)
            with self._lock:
                if job.cancelled:
                    return
                del self.pending[key]
                if failure:
                    self.failures[key] = failure
                else:
                    self._results.put(key, subject.configuration, value)
                    then(value)
                self._changed(routine and not failure)

        def tick() -> None:
            if not routine and (not question.timed or kernels_in_progress()):
                with self._lock:
                    self._changed(False)

        job = Job(question.doing, work, tick, question.timed or live, question.timed)
        self.pending[key] = Entry(job, routine)
        WORKER.submit(job)

    def cancel(self, key: Key) -> None:
        """On the user's word. The question is not asked again until they say so."""
        if key in self.pending:
            self.drop([key])
            self.failures[key] = CANCELLED

    def drop(self, keys: Iterable[Key]) -> None:
        for key in list(keys):
            self.pending.pop(key).job.cancelled = True

    @property
    def is_done(self) -> bool:
        return all(entry.routine for entry in self.pending.values())

    def progress(self, key: Key) -> str:
        """How a pending question stands, in words."""
        job, running = self.pending[key].job, WORKER.running
        if job.started_at is None and job.needs_quiet and WORKER.trainings:
            return "Paused while a model is being trained."
        if job.started_at is None:
            return f"Waiting for its turn: {job.doing[0].lower()}{job.doing[1:]}."
        if key.question.timed and job is running:
            return f"{job.doing}, with the live run and drawing paused…"
        return f"{job.doing}: {job.share:.0%}" if 0 < job.share < 1 else f"{job.doing}…"
