"""How fast this computer reads memory: the roof that no decode can pass."""

import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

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


def read_speed(
    memory: Bytes, threads: int, *, trials: int = 2, quick: bool = False, one_stream: bool = False
) -> float:
    """GB/s: the best of several ways of reading, with each thread reading its own part. With
    `one_stream`, there is only the way that goes straight from its start to its end."""
    kernel = callback(read_memory).ctypes
    part = max(len(memory) // threads // _GRAIN_BYTES, 1) * _GRAIN_BYTES
    if part * threads > len(memory):
        memory = touched_memory(part * threads)
    passes = -(-_TRIAL_BYTES // part)
    ways = _WAYS[:1] if one_stream else _WAYS[1::2] if quick else _WAYS

    def seconds(streams: int, ahead: int) -> float:
        start = memory.ctypes.data
        return together(threads, lambda n: kernel(start + n * part, part, streams, ahead, passes))

    return threads * part * passes / min(seconds(*way) for way in ways * trials) / 1e9


def ram_speeds(memory: Bytes, cores: int, times: int = 5) -> dict[str, float]:
    """The fields of a machine's `Speeds` that describe its RAM. Each is the median of `times`."""

    def median(threads: int, *, one_stream: bool = False) -> float:
        speed = partial(read_speed, memory, threads, trials=1 + one_stream, one_stream=one_stream)
        return statistics.median(speed() for _ in range(times))

    one_core = median(1)
    return {
        "core_gb_per_second": one_core,
        "one_stream_share": min(1.0, median(1, one_stream=True) / one_core),
        "shared_gb_per_second": max(median(cores), one_core),
    }
