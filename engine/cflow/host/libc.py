"""The few C library functions that the engine calls, and their addresses for compiled code."""

import ctypes
import functools
import sys
import time
from dataclasses import dataclass
from typing import Any

_PR_SET_TIMERSLACK = 29


@dataclass(frozen=True)
class SystemCalls:
    """The addresses of C functions, and the arguments that differ between systems."""

    give_way: int  # () lets another thread have this core
    nap: int  # (nap_argument) sleeps for the shortest sensible time
    nap_argument: int
    clock: int  # POSIX: (clock_id, out[2]). Windows: (out[1])
    clock_id: int
    write: int  # (descriptor, address, bytes)


@functools.cache
def system_calls() -> SystemCalls:
    def address(function: Any) -> int:
        return ctypes.cast(function, ctypes.c_void_p).value or 0

    if sys.platform == "win32":
        kernel = ctypes.windll.kernel32
        clock = address(kernel.QueryPerformanceCounter)
        write = address(ctypes.cdll.ucrtbase._write)  # noqa: SLF001 - its name in C
        give_way, nap = address(kernel.SwitchToThread), address(kernel.Sleep)
        return SystemCalls(give_way, nap, 1, clock, 0, write)
    libc = ctypes.CDLL(None)
    clock_id = getattr(time, "CLOCK_UPTIME_RAW", time.CLOCK_MONOTONIC)  # the finer one, on macOS
    give_way, nap, clock = map(address, (libc.sched_yield, libc.usleep, libc.clock_gettime))
    return SystemCalls(give_way, nap, 30, clock, clock_id, address(libc.write))


def sleep_precisely() -> None:
    """From now on, end this thread's sleeps on time. Linux otherwise adds up to 50 µs to each."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1), 0, 0, 0)
