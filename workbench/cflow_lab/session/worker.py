"""The one thread that computes for every workbench and view in this kernel.

Jobs run one at a time, mostly in the order of their coming. The live run is no exception: each of
its samples is a short job. So nothing that we compute ever runs beside something that we time.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from cflow_lab.session.latest import EXITING, THREAD_PREFIX, Superseded

_TICK_SECONDS = 0.5


@dataclass(eq=False)
class Job:
    """It is also the engine's `Progress`: calling it notes how far the work is, and may end it."""

    doing: str
    work: Callable[["Job"], None]
    tick: Callable[[], None] = lambda: None  # called now and then while the work goes on
    is_timed: bool = False  # then it waits for as long as a model is being trained
    pauses_drawing: bool = False
    cancelled: bool = False
    started_at: float | None = None
    share: float = 0.0
    so_far: Any = None  # the part of its result that can be shown already

    def __call__(self, done: int, total: int) -> None:
        self.share = done / max(total, 1)
        if self.cancelled or EXITING.is_set():
            raise Superseded


class Worker:
    """Its thread exists only while there is work."""

    def __init__(self) -> None:
        self.running: Job | None = None
        self.trainings = 0
        self._lock = threading.Lock()
        self._queue: list[Job] = []
        self._has_thread = False

    def submit(self, job: Job, *, urgent: bool = False) -> None:
        if EXITING.is_set():  # a thread that is started while Python exits never runs
            return
        with self._lock:
            self._queue.insert(0 if urgent else len(self._queue), job)
            if not self._has_thread:
                _start(self._work, "worker")
                self._has_thread = True

    @contextmanager
    def training(self) -> Iterator[None]:
        """Training has a process of its own, but it would spoil any timing."""
        with self._lock:
            self.trainings += 1
        try:
            yield
        finally:
            with self._lock:
                self.trainings -= 1

    def holds_up(self, job: Job) -> bool:
        return job.is_timed and job.started_at is None and self.trainings > 0

    def _work(self) -> None:
        ended = threading.Event()
        _start(lambda: self._tick(ended), "progress")
        while self._run_next():
            pass
        ended.set()

    def _run_next(self) -> bool:
        with self._lock:
            self._queue = [job for job in self._queue if not job.cancelled]
            if not self._queue or EXITING.is_set():
                self._has_thread = False
                return False
            job = next((j for j in self._queue if not self.holds_up(j)), None)
            if job:
                self._queue.remove(job)
        if job is None:
            time.sleep(0.1)
            return True
        job.started_at = time.monotonic()
        self.running = job
        with _surviving():
            job.work(job)
        self.running = None
        return True

    def _tick(self, ended: threading.Event) -> None:
        """The compiler reports no progress, so another thread has to show that time goes by."""
        while not ended.wait(_TICK_SECONDS) and not EXITING.is_set():
            if job := self.running:
                with _surviving():
                    job.tick()


@contextmanager
def _surviving() -> Iterator[None]:
    """A job shows its own errors. If showing them fails too, the other jobs must still run."""
    try:
        yield
    except Exception:
        logging.getLogger(__name__).exception("Drawing a result failed")


def _start(target: Callable[[], None], name: str) -> None:
    threading.Thread(target=target, name=THREAD_PREFIX + name, daemon=True).start()


WORKER = Worker()
