"""How fast this computer reads memory: the roof that no decode can pass."""

import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from cflow.host.limits import available_bytes, one_cpu_per_core, pinned_to, starting_threads
from cflow.host.memory import Bytes, allocate
from cflow.kernels.probes import read_memory
from cflow.simd.jit import callback

_WAYS = [(1, 6144), (2, 0), (2, 4096), (4, 0), (4, 2048)]  # (streams a thread, prefetch bytes)
_GRAIN_BYTES = 1024
_TRIAL_BYTES = 100_000_000  # read by each thread in one trial, so that starting it costs little
_PASS_BYTES = 1_000_000  # the least that is read in one timed call, so that calling costs little
MAX_WORKING_SET_BYTES = 640_000_000  # far beyond any desktop's caches


def together(threads: int, work: Callable[[int], object]) -> float:
    """Seconds from the first start to the last end of `work(thread)`, run on all threads at
    once."""
    # Left alone, a scheduler may start new threads on one core, and the roof would come out low.
    gate = threading.Barrier(threads)
    cpus = one_cpu_per_core() if threads > 1 else []

    def timed(thread: int) -> tuple[float, float]:
        with pinned_to(cpus, thread):
            gate.wait()
            started = time.perf_counter()
            work(thread)
            return started, time.perf_counter()

    with ThreadPoolExecutor(threads) as pool:
        with starting_threads(gate.abort):
            spans = pool.map(timed, range(threads))
        starts, ends = zip(*spans, strict=True)
    return max(ends) - min(starts)


def touched_memory(size_bytes: int, limit_bytes: int = MAX_WORKING_SET_BYTES) -> Bytes:
    """Memory that has been written to. Untouched pages all map to one page of zeros, which would be
    read from the cache."""
    memory = allocate(min(size_bytes, limit_bytes, available_bytes() // 2), huge_pages=True)
    memory[:] = 1
    return memory


def ways_to_read(size_bytes: int) -> list[Callable[[], float]]:
    """For each way of reading, a function that gives one thread's seconds for so many bytes. Its
    calls are as short as a kernel's over those bytes, so the two can be timed alike."""
    kernel = callback(read_memory).ctypes
    memory = touched_memory(max(size_bytes, _GRAIN_BYTES))
    part = len(memory) // _GRAIN_BYTES * _GRAIN_BYTES
    passes = -(-_PASS_BYTES // part)

    def seconds(streams: int, ahead: int) -> float:
        address, started = memory.ctypes.data, time.perf_counter()
        kernel(address, part, streams, ahead, passes)
        return (time.perf_counter() - started) * size_bytes / (part * passes)

    return [partial(seconds, *way) for way in _WAYS]


def read_speed(memory: Bytes, threads: int, *, quick: bool = False) -> float:
    """GB/s: the best of several ways of reading, with each thread reading its own part."""
    return max(_speeds(memory, threads, _WAYS[1::2] if quick else _WAYS))


def _speeds(memory: Bytes, threads: int, ways: list[tuple[int, int]]) -> list[float]:
    """The GB/s of one trial of each way."""
    kernel = callback(read_memory).ctypes
    part = max(len(memory) // threads // _GRAIN_BYTES, 1) * _GRAIN_BYTES
    if part * threads > len(memory):
        memory = touched_memory(part * threads)
    start, passes = memory.ctypes.data, -(-_TRIAL_BYTES // part)

    def seconds(streams: int, ahead: int) -> float:
        return together(threads, lambda n: kernel(start + n * part, part, streams, ahead, passes))

    return [threads * part * passes / seconds(*way) / 1e9 for way in ways]


def ram_speeds(memory: Bytes, cores: int, trials: int = 8) -> dict[str, float]:
    """The fields of a machine's `Speeds` that describe its RAM.

    Each is the mean speed of the best way. The best of single trials would be a lucky one, and
    decoding has to live through the slow moments too.
    """
    rounds = [[_speeds(memory, threads, _WAYS) for threads in (1, cores)] for _ in range(trials)]
    alone, crowded = np.array(rounds).transpose(1, 2, 0)  # each is [way, trial]
    one_core, shared = (max(map(statistics.harmonic_mean, ways)) for ways in (alone, crowded))
    typical = np.median(alone, axis=1)  # one long stall must not set two ways apart
    return {
        "core_gb_per_second": float(one_core),
        "one_stream_share": float(typical[0] / typical.max()),
        "shared_gb_per_second": float(max(shared, one_core)),
    }
