"""`profile`: the time and the cache misses of a user's own Numba function."""

from __future__ import annotations

import inspect
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np
from numba.core.errors import NumbaError
from numba.extending import is_jitted
from numpy.lib.array_utils import byte_bounds

from cflow.analysis.miss_causes import ADDRESS_SHIFT, MAX_ARRAYS, OUTCOMES, MissCounter
from cflow.errors import CflowError, brief, check_callback, require
from cflow.host.limits import require_memory
from cflow.host.machine import Machine, check_machine
from cflow.simd.fresh import fresh_copy
from cflow.simd.tracing import run_traced
from cflow.weights.sources import Progress

if TYPE_CHECKING:
    import pandas as pd

_Saved = list[tuple[np.ndarray, np.ndarray]]  # arrays, each with a copy of its first values
KEPT_ACCESSES = 20_000  # in `first_accesses`
_TIMING_SECONDS, _LEAST_CALLS, _MOST_CALLS = 0.2, 3, 101


@dataclass(frozen=True, eq=False)
class Profile:
    """One call of a function: its measured time, and its simulated read misses in cache lines.

    A level that the machine lacks is None.
    """

    function: str
    machine: str  # whose caches were simulated
    seconds: float  # the median of a few calls on this computer, with warm caches
    result: Any  # what the function returned
    l1: int
    l2: int | None
    l3: int | None
    accesses: int  # reads and writes of elements
    by_array: pd.DataFrame = field(repr=False)  # reads, writes, and each level's misses
    by_cause: pd.DataFrame = field(repr=False)  # compulsory, capacity and conflict, at each level
    # The start of the trace: array, offset_bytes, is_write, and l1 ("hit" or a cause)
    first_accesses: pd.DataFrame = field(repr=False)

    def __repr__(self) -> str:
        levels = ", ".join(f"{level.upper()} {n:,}" for level, n in self.by_cause.sum().items())
        return (
            f"{self.function}: {1e3 * self.seconds:.3g} ms (measured). Read misses in "
            f"{self.accesses:,} accesses (simulated, {self.machine}): {levels}"
        )


def profile(
    function: Any,
    /,
    *arguments: Any,
    machine: Machine | str | None = None,
    progress: Progress | None = None,
) -> Profile:
    """Time `function(*arguments)`, and simulate its cache misses from empty caches on one core.

    `function` is an ordinary @numba.njit function, and its arguments are NumPy arrays and numbers.
    It is compiled afresh, with the values that its globals have now.

    Every element that its source reads or writes counts as one access. Each array is taken to start
    on a new page, so the counts are the same on every run. The arrays end up as after one call, or
    unchanged if it fails. `progress` is called during a long trace, and may raise to cancel it.
    """
    check_callback("progress", progress)
    computer = check_machine(machine)
    named = _named_arguments(function, arguments)
    arrays = {name: array for key, value in named.items() for name, array in _arrays(key, value)}
    writable = [array for array in arrays.values() if array.flags.writeable]
    size_bytes = sum(array.nbytes for array in writable)
    require_memory(2 * size_bytes, "Profiling with these arrays", "Choose smaller ones.")
    saved = [(array, array.copy()) for array in writable]

    counter = MissCounter(computer, KEPT_ACCESSES)
    for name, start, end in _regions(arrays):
        counter.allocated(name, start, end - start)
    try:
        function = fresh_copy(function)
        # The trace comes first, since it checks every index.
        run_traced(function, list(named.values()), counter, progress)
        counts = zip(counter.space.names, counter.counts, strict=False)
        written = {name for name, (_, writes) in counts if writes}
        changed = [pair for pair in saved if counter.name_at(byte_bounds(pair[0])[0]) in written]
        seconds, result = _timed(partial(function, *named.values()), changed, saved)
    except NumbaError as error:  # it comes before anything runs
        cause = " ".join(str(error).partition("\n")[2].split())[:300]
        raise CflowError(
            f"Numba cannot compile {function.__name__}. Use plain loops over single elements. "
            f"Numba says: {cause or error} ..."
        ) from error
    except BaseException:
        _restore(saved)
        raise
    return _summary(counter, function.__name__, computer.name, seconds, result)


def _restore(saved: _Saved) -> None:
    for array, copy in saved:
        np.copyto(array, copy)


def _named_arguments(function: Any, arguments: tuple[Any, ...]) -> dict[str, Any]:
    require(
        is_jitted(function),
        f"profile takes a Numba function, not {brief(function)}. Put @numba.njit above its def.",
    )
    signature = inspect.signature(function.py_func)
    require(
        all(each.kind is not each.VAR_POSITIONAL for each in signature.parameters.values()),
        f"{function.__name__} takes *arguments. Give each a name, so that misses can be reported.",
    )
    try:
        bound = signature.bind(*arguments)
    except TypeError as error:
        raise CflowError(
            f"The arguments do not fit {function.__name__}{signature}: {error}."
        ) from None
    bound.apply_defaults()
    return bound.arguments


def _arrays(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays in one argument, each with its name."""
    if isinstance(value, tuple):
        for place, member in enumerate(value):
            yield from _arrays(f"{name}[{place}]", member)
    elif isinstance(value, np.ndarray):
        require(
            value.dtype.kind in "biufc" and value.dtype != np.float16 and value.flags.aligned,
            f"The array {name} holds {value.dtype}. Use aligned integers, float32 or float64.",
        )
        yield name, value
    else:
        require(
            value is None or isinstance(value, Number | np.bool_),
            f"The argument {name} must be a NumPy array or a number, not {brief(value)}.",
        )


def _regions(arrays: dict[str, np.ndarray]) -> list[tuple[str, int, int]]:
    """Each array's name and real bytes. Arrays whose bytes overlap are one region."""
    regions: list[tuple[str, int, int]] = []
    for name, array in arrays.items():
        start, end = byte_bounds(array)
        for other in [each for each in regions if each[1] < end and start < each[2]]:
            regions.remove(other)
            name, start, end = f"{other[0]} and {name}", min(start, other[1]), max(end, other[2])
        regions.append((name, start, end))
    return regions


def _timed(call: Callable[[], Any], written: _Saved, everything: _Saved) -> tuple[float, Any]:
    """The median seconds of a few calls that start from the same arrays, and the last result.

    Restoring an array disturbs the caches, so only those that the trace wrote are restored. Another
    call may write elsewhere, so all are restored before the last.
    """
    times: list[float] = []
    deadline, is_last = time.perf_counter() + _TIMING_SECONDS, False
    while not is_last:
        calls = len(times) + 1
        is_last = calls == _MOST_CALLS or (calls >= _LEAST_CALLS and time.perf_counter() > deadline)
        _restore(everything if is_last else written)
        started = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - started)
    return statistics.median(times), result


def _summary(
    counter: MissCounter, function: str, machine: str, seconds: float, result: Any
) -> Profile:
    import pandas as pd

    names = pd.Index(counter.space.names, name="array")
    misses = {f"l{n}": cache.misses[: len(names), 1:] for n, cache in enumerate(counter.caches, 1)}
    by_array = pd.DataFrame(counter.counts[: len(names)], names, ["reads", "writes"])
    by_array = by_array.assign(**{level: counts.sum(axis=1) for level, counts in misses.items()})
    by_cause = pd.DataFrame(
        {level: counts.sum(axis=0) for level, counts in misses.items()},
        pd.Index(OUTCOMES[1:], name="cause"),
    )
    accesses, outcomes = counter.first.T
    array = accesses >> 1 & MAX_ARRAYS - 1
    starts = np.array([counter.space.start_of(n) for n in range(len(names))], np.int64)
    first = {
        "array": names[array],
        "offset_bytes": (accesses >> ADDRESS_SHIFT) - starts[array],
        "is_write": accesses & 1 == 1,
        "l1": np.array(OUTCOMES)[outcomes],
    }
    l1, l2, l3 = [*map(int, by_cause.sum()), None, None][:3]
    assert l1 is not None
    total = int(counter.counts.sum())
    return Profile(
        function,
        machine,
        seconds,
        result,
        l1,
        l2,
        l3,
        total,
        by_array,
        by_cause,
        pd.DataFrame(first),
    )
