"""Work off the notebook's thread, in which the newest request wins."""

import atexit
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from cflow.errors import CflowError

THREAD_PREFIX = "cflow-lab-"
_EXIT_SECONDS = 2.0  # Jupyter gives a kernel little more before it ends it by force
EXITING = threading.Event()


class Superseded(Exception):
    """Raised inside a job that is no longer wanted."""


def in_words(error: Exception) -> str:
    if isinstance(error, CflowError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"Something unexpected went wrong in {place.name}: {type(error).__name__}: {error}"


class Latest:
    """Runs one job at a time on a thread that exists only while there is work. A job is given a
    function to call often, which raises Superseded once a newer job is waiting."""

    def __init__(
        self,
        name: str,
        on_error: Callable[[str], None],
        error_lock: AbstractContextManager[Any] | None = None,
    ) -> None:
        """If jobs are submitted under `error_lock`, no error of an earlier job can come late."""
        self._error_lock = error_lock or nullcontext()
        self._name, self._on_error = THREAD_PREFIX + name, on_error
        self._lock = threading.Lock()
        self._next: Callable[[Callable[[], None]], None] | None = None
        self._requests = 0
        self._thread: threading.Thread | None = None

    def submit(self, job: Callable[[Callable[[], None]], None] | None) -> None:
        """None just cancels."""
        # Python's last act is to close the widgets that are still open. A thread started then
        # never runs, and `start` would wait for it for ever.
        if EXITING.is_set():
            return
        with self._lock:
            self._next = job
            self._requests += 1
            if job and self._thread is None:
                thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                thread.start()
                self._thread = thread  # only now: `wait` cannot join one that has not started

    def wait(self, seconds: float | None = None) -> bool:
        """Until there is nothing to do. Says whether that came in time."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while (thread := self._thread) and thread is not threading.current_thread():
            thread.join(0.05)
            if deadline and time.monotonic() > deadline:
                return False
        return True

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            job = self._next
            self._next = None
            number = self._requests
            if job is None:
                self._thread = None
                return False

        def check() -> None:
            if number != self._requests or EXITING.is_set():
                raise Superseded

        try:
            job(check)
        except Superseded:
            pass
        except Exception as error:  # it belongs in the widget, not in a log that nobody reads
            with self._error_lock:
                if number == self._requests:
                    self._on_error(in_words(error))
        return True


@atexit.register
def _end_all_jobs() -> None:
    """Let jobs unwind by themselves. Cut off inside a library's native code, one could crash."""
    EXITING.set()
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in threading.enumerate():
        if thread.name.startswith(THREAD_PREFIX) and thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))
