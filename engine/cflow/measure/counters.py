"""The CPU's own event counters, through Linux's perf_event_open."""

import ctypes
import errno
import os
import platform
import struct
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from cflow.errors import require
from cflow.measure.workload import EngineRunner, Workload
from cflow.runtime.engine import Engine

Event = tuple[int, int]  # perf's (type, config)
_HARDWARE = 0
_CACHE = 3
_READ_MISS = 1 << 16
EVENTS: dict[str, Event] = {
    "L1 read misses": (_CACHE, 0 | _READ_MISS),
    "last-level read misses": (_CACHE, 2 | _READ_MISS),
    "instructions": (_HARDWARE, 1),
    "cycles": (_HARDWARE, 0),
}
_SYSTEM_CALL = {"x86_64": 298, "aarch64": 241}
_NO_COUNTER = "this CPU or virtual machine does not offer the counter"
_FORBIDDEN = "not permitted: lower kernel.perf_event_paranoid to 2, or allow it in the container"
_REASONS = {
    errno.EACCES: _FORBIDDEN,
    errno.EPERM: _FORBIDDEN,
    errno.ENOSYS: "the kernel has no perf events",
}


@dataclass(frozen=True)
class Counters:
    """Measured counts of events, for each token and over all workers. An event that cannot be
    counted is in `unavailable`, and never appears as a count of 0."""

    counts: dict[str, float]
    unavailable: dict[str, str]  # event -> why

    def __repr__(self) -> str:
        lines = [f"{name}: {count:,.0f} a token (measured)" for name, count in self.counts.items()]
        return "\n".join(
            lines + [f"{name}: unavailable ({why})" for name, why in self.unavailable.items()]
        )


def counters(engine: Engine, *, tokens: int = 16) -> Counters:
    """Count events while `engine` decodes."""
    require(isinstance(engine, Engine), f"counters takes an Engine, not {type(engine).__name__}.")
    work = Workload(tokens)
    require(work.context <= engine.options.context, "tokens must fit the Engine's context.")
    runner = EngineRunner(engine, work)
    runner()
    threads = [
        threading.get_native_id(),
        *(t.native_id or 0 for t in engine.executor.workers.helpers),
    ]
    return count_events(EVENTS, threads, runner, tokens * engine.options.sequences)


def count_events(
    events: Mapping[str, Event], threads: Sequence[int], work: Callable[[], object], divisor: int
) -> Counters:
    if sys.platform != "linux" or platform.machine() not in _SYSTEM_CALL:
        return Counters(
            {}, dict.fromkeys(events, "counters are read only on Linux, x86-64 or Arm64")
        )
    opened = {}
    counts = {}
    unavailable = {}
    with ExitStack() as stack:
        for name, event in events.items():
            try:
                opened[name] = [_open(event, thread, stack) for thread in threads]
            except OSError as error:
                unavailable[name] = _REASONS.get(error.errno or 0, _NO_COUNTER)
        if opened:
            work()
        for name, descriptors in opened.items():
            readings = [struct.unpack("QQQ", os.read(descriptor, 24)) for descriptor in descriptors]
            # A counter that shared its register with others ran only part of the time.
            total = sum(
                value * enabled / running for value, enabled, running in readings if running
            )
            if total and all(running or not enabled for _, enabled, running in readings):
                counts[name] = total / divisor
            else:
                unavailable[name] = "it did not count, as on the other kind of core of a hybrid CPU"
    return Counters(counts, unavailable)


def _open(event: Event, thread: int, stack: ExitStack) -> int:
    size = 64
    with_times = 0b11
    user_space_only = 1 << 5 | 1 << 6
    attributes = struct.pack("IIQQQQQ", event[0], size, event[1], 0, 0, with_times, user_space_only)
    numbers = map(ctypes.c_long, (thread, -1, -1, 8))  # any CPU, no group, close on exec
    system_call = ctypes.CDLL(None, use_errno=True).syscall
    perf_event_open = ctypes.c_long(_SYSTEM_CALL[platform.machine()])
    descriptor = int(system_call(perf_event_open, attributes.ljust(size, b"\0"), *numbers))
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "perf_event_open failed")
    stack.callback(os.close, descriptor)
    return descriptor
