"""The questions that one workbench has put to the worker, and how each of them stands."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

from cflow.simd.jit import kernels_in_progress
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.jobs import WORKER, Job
from cflow_lab.session.results import Key, Question, Results
from cflow_lab.session.subject import Subject

_BROWSER_SECONDS = 0.3  # for it to finish drawing, before something is timed
CANCELLED = "Cancelled."


class Agenda:
    """A session's jobs that are under way or have failed. Its methods need `lock` to be held."""

    def __init__(
        self,
        results: Results,
        lock: threading.RLock,
        changed: Callable[[bool], None],
        make_room: Callable[[Question[Any]], None],
    ) -> None:
        """Make one that is idle. `changed` is told whether the change was only routine.
        `make_room` is called on the worker, before each question about a subject that fills the
        memory.
        """
        self.pending: dict[Key, Job] = {}
        self.failures: dict[Key, Job] = {}  # each has its `error`
        self._results = results
        self._lock = lock
        self._changed, self._make_room = changed, make_room

    def want(self, question: Question[Any], subject: Subject, *arguments: Hashable) -> Key:
        """Start the work, unless it is done, has failed or was cancelled."""
        key = question.key(subject.configuration, *arguments)
        known = self._results.get(question, subject.configuration, *arguments) is not None
        if not known and key not in self.failures:
            self.submit(question, subject, arguments)
        return key

    def submit(
        self,
        question: Question[Any],
        subject: Subject,
        arguments: tuple[Hashable, ...] = (),
        *,
        then: Callable[[Any], None] = lambda _: None,
        routine: bool = False,
        urgent: bool = False,
    ) -> None:
        """Queue the question's job, unless it is under way. `then` gets the result."""
        key = question.key(subject.configuration, *arguments)
        if key in self.pending:
            return

        def work(job: Job) -> None:
            if question.pauses_drawing:
                self._changed(False)
                time.sleep(_BROWSER_SECONDS)
            if subject.fills_memory:
                self._make_room(question)
            value = question.compute(subject, job, *arguments)
            with self._lock:
                job.check()
                del self.pending[key]
                self._results.put(key, subject.configuration, value)
                then(value)
                self._changed(routine)

        def failed(_: str) -> None:
            self.pending.pop(key, None)
            self.failures[key] = job
            self._changed(False)

        def tick() -> None:
            if not routine and (not question.pauses_drawing or kernels_in_progress()):
                self._changed(False)

        job = Job(
            question.doing,
            work,
            failed,
            self._lock,
            tick,
            again=partial(self.submit, question, subject, arguments, then=then),
            is_timed=question.is_timed,
            pauses_drawing=question.pauses_drawing,
            routine=routine,
        )
        self.failures.pop(key, None)
        self.pending[key] = job
        WORKER.submit(job, urgent=urgent)

    def cancel(self, key: Key) -> None:
        """Give a job up, on the user's word. The question is not asked again until they say so."""
        if key in self.pending:
            self.failures[key] = self.pending[key]
            self.failures[key].error = CANCELLED
            self._drop([key])

    def forget(self, question: Question[Any]) -> None:
        self._drop(key for key in self.pending if key.question is question)
        self.failures = {k: f for k, f in self.failures.items() if k.question is not question}

    def drop_routine(self) -> None:
        """Leave the CPU to something that the user is waiting for."""
        self._drop(key for key, job in self.pending.items() if job.routine)

    def keep_only(self, configuration: Configuration | None) -> None:
        """Give up the work that is of no use to it. Whatever failed gets another chance."""
        self.failures.clear()
        self._drop(
            key
            for key in self.pending
            if not configuration or key != key.question.key(configuration, *key.arguments)
        )

    @property
    def is_done(self) -> bool:
        """Whether no job is left to wait for. Nobody waits for a job that training holds up, since
        that can take hours."""
        return all(job.routine or WORKER.holds_up(job) for job in self.pending.values())

    def progress(self, key: Key) -> str:
        """How a pending question stands, in words."""
        job = self.pending[key]
        if WORKER.holds_up(job):
            return "Paused while a model is being trained."
        if job.started_at is None:
            return f"Waiting for its turn: {job.doing[0].lower()}{job.doing[1:]}."
        if job.pauses_drawing:
            return f"{job.doing}, with the live run and drawing paused…"
        return f"{job.doing}: {job.share:.0%}" if 0 < job.share < 1 else f"{job.doing}…"

    def _drop(self, keys: Iterable[Key]) -> None:
        for key in list(keys):
            self.pending.pop(key).cancelled = True
