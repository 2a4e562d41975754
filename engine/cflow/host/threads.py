"""Locks and threads that survive Ctrl-C and fork.

KeyboardInterrupt can be raised between any two calls of Python code. `threading.Condition`,
`Event` and `Barrier` are written in Python, so it can leave their inner lock held for ever.
`with lock:` and `queue.SimpleQueue` are written in C, and either happen whole or not at all.
The engine's threads therefore wait for each other with those two only.

A forked child has a copy of every lock, but only the thread that forked. A lock that another
thread held at that moment would never be released.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from cflow.host.limits import starting_threads

Item = TypeVar("Item")
Result = TypeVar("Result")
_JOIN_SECONDS = 5.0
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_forks = 0


def fork_safe_lock() -> "threading.RLock":
    """A reentrant lock that is free in a forked child, unless the forking thread holds it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def fork_depth() -> int:
    """A number that is greater in a forked child than in its parent. It costs no system call."""
    return _forks


def join_all(threads: Iterable[threading.Thread]) -> None:
    """Wait for threads that were told to end. The wait has a limit, because Ctrl-C inside an
    earlier `join` can leave a thread looking alive for ever."""
    for thread in threads:
        # The garbage collector can close an engine on one of that engine's own threads.
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(_JOIN_SECONDS)


def in_threads(
    function: Callable[[Item], Result], items: list[Item], count: int
) -> Generator[Result, None, None]:
    """Yield function(item) for each item, in any order. Closing the generator drops the rest."""
    waiting = deque(items)
    outcomes: SimpleQueue[Result | Exception] = SimpleQueue()

    def work() -> None:
        with suppress(IndexError):  # nothing is left
            while True:
                item = waiting.popleft()
                try:
                    outcomes.put(function(item))
                except Exception as error:
                    outcomes.put(error)

    threads = [threading.Thread(target=work, daemon=True) for _ in range(count)]
    try:
        with starting_threads(waiting.clear):
            for thread in threads:
                thread.start()
        for _ in items:
            if isinstance(outcome := outcomes.get(), Exception):
                raise outcome
            yield outcome
    finally:
        waiting.clear()
        join_all(threads)


def _after_fork() -> None:
    global _forks
    _forks += 1
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # noqa: SLF001 - as `logging` does; there is no public way


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
