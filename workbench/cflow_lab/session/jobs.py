"""Work off the notebook's thread: a `Job`, and the `Runner` that does one job after another.

`WORKER` computes for every workbench and view in this kernel. The live run is no exception: each
of its samples is a short job. So nothing that we compute ever runs beside something that we time.
Work that mostly waits, such as a download, has a runner of its own.
"""

import atexit
import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from cflow import CflowError

THREAD_PREFIX = "cflow-lab-"
EXITING = threading.Event()
_TICK_SECONDS = 0.5
_EXIT_SECONDS = 2.0  # Jupyter gives a kernel little more before it ends it by force
_LOG = logging.getLogger(__name__)


class Superseded(Exception):
    """The exception that ends a job that is no longer wanted."""


def in_words(error: Exception) -> str:
    if isinstance(error, CflowError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"Something unexpected went wrong in {place.name}: {type(error).__name__}: {error}"


def wait_until(condition: Callable[[], bool], seconds: float | None) -> bool:
    """Wait for a condition, for so long or else for ever, and say whether it came true."""
    deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.02)
    return True


@dataclass(eq=False)
class Job:
    """A piece of work, and how it stands.

    A job is also the engine's `Progress`: calling it notes how far the work is, and may end it.
    """

    doing: str  # what the user reads meanwhile
    work: Callable[["Job"], None]
    failed: Callable[[str], None] = _LOG.error  # is told why, so that the screen can say it
    # Whoever cancels the job holds this, so the failure of a cancelled job is never reported.
    lock: AbstractContextManager[Any] = field(default_factory=nullcontext)
    tick: Callable[[], None] | None = None  # called now and then while the work goes on
    again: Callable[[], None] = lambda: None  # submits the same work anew
    is_timed: bool = False  # then it waits for as long as a model is being trained
    pauses_drawing: bool = False
    routine: bool = False  # it only renews a result that is there, so nobody has to wait for it

    cancelled: bool = False
    error: str = ""
    started_at: float | None = None
    share: float = 0.0
    so_far: Any = None  # the part of its result that can be shown already

    def __call__(self, done: int, total: int) -> None:
        self.share = done / max(total, 1)
        self.check()

    def check(self) -> None:
        """Raise Superseded if the job is no longer wanted. Long work calls this often, so that it
        can be cancelled."""
        if self.cancelled or EXITING.is_set():
            raise Superseded


class Runner:
    """A queue of jobs, and the thread that does them in the order of their coming. Its thread
    exists only while it has any."""

    def __init__(self, name: str) -> None:
        self.running: Job | None = None
        self.trainings = 0
        self._name = name
        self._lock = threading.Lock()
        self._queue: list[Job] = []
        self._has_thread = False

    def submit(self, job: Job, *, urgent: bool = False) -> None:
        # Python's last act is to close the widgets that are still open. A thread started then
        # never runs, and `start` would wait for it for ever.
        if EXITING.is_set():
            return
        with self._lock:
            self._queue.insert(0 if urgent else len(self._queue), job)
            if not self._has_thread:
                _start(self._work, self._name)
                self._has_thread = True

    def replace(self, job: Job) -> None:
        """Submit a job in place of all others, for work in which only the newest request counts."""
        self.cancel_all()
        self.submit(job)

    def cancel_all(self) -> None:
        with self._lock:
            for job in filter(None, (self.running, *self._queue)):
                job.cancelled = True

    def wait(self, seconds: float | None = None) -> bool:
        """Wait until there is nothing to do, and say whether that came in time."""
        return wait_until(lambda: not self._has_thread, seconds)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Hold timed jobs back meanwhile. Training has a process of its own, but it would spoil any
        timing."""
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
            self.running = None
            self._queue = [job for job in self._queue if not job.cancelled]
            if not self._queue or EXITING.is_set():
                self._has_thread = False
                return False
            if job := next((one for one in self._queue if not self.holds_up(one)), None):
                self._queue.remove(job)
                job.started_at, self.running = time.monotonic(), job
        if job is None:
            time.sleep(0.1)
        else:
            with _surviving():
                _run(job)
        return True

    def _tick(self, ended: threading.Event) -> None:
        """Call the running job's `tick` now and then. The compiler reports no progress, so another
        thread has to show that time goes by."""
        while not ended.wait(_TICK_SECONDS) and not EXITING.is_set():
            if (job := self.running) and job.tick:
                with _surviving():
                    job.tick()


def _run(job: Job) -> None:
    try:
        job.work(job)
    except Superseded:
        pass
    except Exception as error:  # it belongs on screen, not in a log that nobody reads
        with job.lock:
            if not job.cancelled:
                job.error = in_words(error)
                job.failed(job.error)


@contextmanager
def _surviving() -> Iterator[None]:
    """Log an error, and go on. A job shows its own errors. If showing them fails too, the other
    jobs must still run."""
    try:
        yield
    except Exception:
        _LOG.exception("Drawing a result failed")


def _start(target: Callable[[], None], name: str) -> None:
    threading.Thread(target=target, name=THREAD_PREFIX + name, daemon=True).start()


@atexit.register
def _end_all_jobs() -> None:
    """Let jobs unwind by themselves. Cut off inside a library's native code, one could crash."""
    EXITING.set()
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in threading.enumerate():
        if thread.name.startswith(THREAD_PREFIX) and thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))


WORKER = Runner("worker")
