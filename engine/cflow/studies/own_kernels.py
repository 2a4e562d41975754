"""A user's matrix-vector kernels, checked, simulated and timed beside NumPy's and the engine's.

A *kernel* here is a Numba function f(w, x, y) that leaves W·x in y, which starts as zeros. All get
the same float32 numbers and one thread.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numba
import numpy as np
from threadpoolctl import threadpool_limits

from cflow.analysis.cache_walk import CacheContents, scaled_down, walk_kernel
from cflow.analysis.misses import Levels, matvec_misses
from cflow.errors import CflowError, require
from cflow.host.caches import Cache
from cflow.host.limits import require_memory
from cflow.host.machine import Machine
from cflow.measure.estimate import Ratio
from cflow.measure.machine.bandwidth import ways_to_read
from cflow.measure.profile import Profile, profile
from cflow.measure.ratios import paired_ratio, take_turns, typical
from cflow.measure.steps import StepTimer
from cflow.model.isolated import one_matrix
from cflow.quants.formats import Floats
from cflow.runtime.engine import Engine
from cflow.simd.fresh import fresh_copy
from cflow.weights.model import Model
from cflow.weights.sources import Arrays, Progress

NUMPY, ENGINE = "NumPy", "the engine"
_ROUNDS, _TURN_SECONDS = 6, 0.02
_ERROR_PER_COLUMN = 2e-6  # far above float32's rounding in any order, and far below one product
_SMALL_ROWS, _SMALL_COLUMNS = 16, 256
# A kernel is taken to be endless after about thirty times as long as tracing a plain one takes.
_PATIENCE_SECONDS, _PATIENCE_SECONDS_PER_WEIGHT = 30.0, 3e-6


@dataclass
class KernelResult:
    """What is known of one kernel. A kernel that is not right has a `message` and no figures."""

    name: str
    is_right: bool | None = None  # None if it did not run to its end
    message: str = ""
    misses: Levels = ()  # simulated, from empty caches
    l1_by_cause: dict[str, int] = field(default_factory=dict)
    seconds: float | None = None  # measured
    time_over_engine: Ratio | None = None
    walk: list[CacheContents] | str = ""  # on the small matrix, or why there is none


@dataclass(frozen=True)
class KernelStudy:
    """The results of the user's kernels, then NumPy's and the engine's."""

    results: list[KernelResult]
    roof_seconds: float  # measured: one core only reads as many bytes as the matrix has
    small_shape: tuple[int, int]  # of the walks
    small_l1: Cache


class _Problem:
    """A random matrix and vector, and their product in float64."""

    def __init__(self, rows: int, columns: int) -> None:
        spec, generator = one_matrix(rows, columns), np.random.default_rng(0)
        self.w = generator.random((rows, columns), np.float32)
        self.w -= 0.5
        gain = generator.uniform(-1, 1, columns).astype(np.float32)
        self.model = Model(spec, Arrays({"embedding": self.w, "head.norm": gain}))
        # The engine's x is a token's row of the matrix after RMSNorm, so all take that of token 0.
        self.x = gain * self.w[0] / np.sqrt(np.mean(self.w[0] ** 2) + np.float32(spec.norm_eps))
        self._exact = np.einsum("ij,j->i", self.w, self.x, dtype=np.float64)

    def zeros(self) -> Floats:
        return np.zeros(len(self.w), np.float32)

    def judged(self, name: str, y: Floats) -> KernelResult:
        is_close = np.abs(y - self._exact) <= _ERROR_PER_COLUMN * len(self.x)
        if is_close.all():
            return KernelResult(name, True)
        if not y.any():
            return KernelResult(name, False, "y is still all zeros. Write the result into y.")
        row = np.argmin(is_close)
        return KernelResult(
            name,
            False,
            f"y[{row}] is {y[row]:.6g}, and should be {self._exact[row]:.6g}. "
            f"Wrong rows: {np.sum(~is_close):,} of {len(y):,}.",
        )


def study_kernels(
    kernels: Mapping[str, Any],
    shape: tuple[int, int],
    machine: Machine,
    *,
    snapshots: int,
    progress: Progress,
) -> KernelStudy:
    """Misses are simulated for `machine`, and times are measured on this computer."""
    weight_bytes = 4 * shape[0] * shape[1]
    require_memory(5 * weight_bytes, "Comparing kernels at this shape", "Choose a smaller one.")
    product, results, steps = _Problem(*shape), [], len(kernels) + 1
    calls: dict[str, Callable[[], float]] = {}  # each gives the seconds of one product
    tile_widths = [0]
    for done, (name, kernel) in enumerate(kernels.items()):
        result, run = _traced(name, kernel, product, machine, partial(progress, done, steps))
        results.append(result)
        if run:
            calls[name] = partial(_seconds_of, fresh_copy(kernel), product)  # the checked one
            tile_widths.append(_tile_width(run, shape[1]))

    # Four tiles across, since a kernel whose tile is as wide as the matrix walks as a plain one.
    small = min(shape[0], _SMALL_ROWS), min(shape[1], max(_SMALL_COLUMNS, 4 * max(tile_widths)))
    l1 = scaled_down(machine.caches[0], shape[1] / small[1])
    go_on = partial(progress, len(kernels), steps)
    for result in (result for result in results if result.is_right):
        try:
            limit = _time_limit(go_on, small[0] * small[1])
            result.walk = walk_kernel(kernels[result.name], small, l1, snapshots, limit)
        except CflowError as error:
            result.walk = str(error)

    with ExitStack() as stack:
        stack.enter_context(_one_thread())
        engine = stack.enter_context(Engine(product.model, threads=1, context=1))
        results.append(product.judged(NUMPY, product.w @ product.x))
        results.append(product.judged(ENGINE, engine.logits([0])[0]))
        results[-1].misses = matvec_misses(
            *shape,
            tile=engine.options.tile,
            quant="f32",
            machine=machine,
            progress=lambda *_: go_on(),
        ).levels
        timer = StepTimer(engine, 0)
        calls |= {
            NUMPY: partial(_seconds_of, np.matmul, product),
            ENGINE: lambda: 1 / timer.speed(0),
        }
        contenders = [*calls.values(), *ways_to_read(weight_bytes)]
        turns = [partial(_turn, call, go_on) for call in contenders]
        rounds = take_turns(turns, _ROUNDS)
    seconds = dict(zip(calls, rounds[: len(calls)], strict=True))
    roof_seconds = min(map(typical, rounds[len(calls) :]))
    for result in (result for result in results if result.name in seconds):
        result.seconds = typical(seconds[result.name])
        result.time_over_engine = paired_ratio(seconds[result.name], seconds[ENGINE])
    return KernelStudy(results, roof_seconds, small, l1)


def _traced(
    name: str, kernel: Any, product: _Problem, machine: Machine, go_on: Callable[[], None]
) -> tuple[KernelResult, Profile | None]:
    """Check and simulate one kernel, on copies that it may spoil. The profile is of a right one."""
    w, x, y = product.w.copy(), product.x.copy(), product.zeros()
    try:
        run = profile(kernel, w, x, y, machine=machine, progress=_time_limit(go_on, w.size))
        require(
            np.array_equal(w, product.w) and np.array_equal(x, product.x),
            "It changes the matrix or the vector. A kernel may write only to y.",
        )
    except Exception as error:  # a kernel can raise anything, such as a ZeroDivisionError
        go_on()  # raises again if the error was the caller's way to cancel
        kind = "" if isinstance(error, CflowError) else f"It raised {type(error).__name__}: "
        return KernelResult(name, message=f"{kind}{error}"), None
    result = product.judged(name, y)
    if not result.is_right:
        return result, None
    result.misses = tuple(map(int, run.by_cause.sum()))
    result.l1_by_cause = {str(cause): int(count) for cause, count in run.by_cause["l1"].items()}
    return result, run


def _time_limit(go_on: Callable[[], None], weights: int) -> Progress:
    """A callback for one traced call, which ends it if it seems endless."""
    seconds = _PATIENCE_SECONDS + _PATIENCE_SECONDS_PER_WEIGHT * weights
    deadline = time.monotonic() + seconds

    def check(*_: int) -> None:
        go_on()
        require(
            time.monotonic() < deadline,
            f"It was stopped after {seconds:.0f} s. Does one of its loops never end?",
        )

    return check


def _tile_width(run: Profile, columns: int) -> int:
    """How many weights a kernel reads before it first changes rows, or 0 if it reads whole rows."""
    accesses = run.first_accesses
    offsets = accesses["offset_bytes"][accesses["array"] == run.by_array.index[0]].to_numpy()
    changes = np.flatnonzero(np.diff(offsets // (4 * columns))) + 1
    return int(changes[0]) if len(changes) and changes[0] < columns else 0


def _seconds_of(kernel: Any, product: _Problem) -> float:
    y = product.zeros()
    started = time.perf_counter()
    kernel(product.w, product.x, y)
    return time.perf_counter() - started


def _turn(call: Callable[[], float], go_on: Callable[[], None]) -> float:
    """The seconds of the fastest of a few calls. The first finds another's data in the caches."""
    go_on()
    deadline = time.perf_counter() + _TURN_SECONDS
    times = [call(), call()]
    while time.perf_counter() < deadline:
        times.append(call())
    return min(times)


@contextmanager
def _one_thread() -> Iterator[None]:
    """Hold NumPy's BLAS library to one thread, and also Numba's parallel loops."""
    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1, "blas"))
        with suppress(ValueError):  # no parallel loop was compiled, so Numba has no threads
            numba.threading_layer()
            stack.callback(numba.set_num_threads, numba.get_num_threads())
            numba.set_num_threads(1)
        yield
