"""How fast `cflow.profile` is, and with --cachegrind how right, on the tests' six kernels.

The wait is for a new process with an empty cache of kernels, from its first import to the result.
"""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numba
from cachegrind import XEON, counted_misses, under_cachegrind

import cflow
from cflow.analysis.miss_causes import MissCounter
from cflow.measure.profile import KEPT_ACCESSES
from cflow.simd.fresh import fresh_copy
from cflow.simd.tracing import run_traced

TESTS = str(Path(__file__).resolve().parents[1] / "tests")
sys.path.append(TESTS)
OWN = importlib.import_module("own_kernels")
ROUNDS = 7
CELL = """
import cflow, numpy as np, own_kernels
w, x, y = np.ones((1024, 8192), "f4"), np.ones(8192, "f4"), np.zeros(1024, "f4")
print(cflow.profile(own_kernels.{}, w, x, y))
"""


def operands(rows: int, columns: int) -> tuple[Any, ...]:
    return tuple(OWN.page_aligned(shape) for shape in ((rows, columns), columns, rows))


def wait_seconds(name: str) -> float:
    with tempfile.TemporaryDirectory() as empty:
        paths = os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), TESTS])
        variables = os.environ | {"NUMBA_CACHE_DIR": empty, "PYTHONPATH": paths}
        started = time.perf_counter()
        subprocess.run(
            [sys.executable, "-c", CELL.format(name)],
            env=variables,
            check=True,
            capture_output=True,
        )
        return time.perf_counter() - started


def accesses_per_second(kernel: Any, arrays: tuple[Any, ...]) -> tuple[float, float]:
    """The rate of tracing and simulating alone, and that of a whole call of `profile`, which also
    copies the arrays and times the kernel."""
    counter = MissCounter(cflow.machine(), KEPT_ACCESSES)
    for name, array in zip("wxy", arrays, strict=True):
        counter.allocated(name, array.ctypes.data, array.nbytes)
    started = time.perf_counter()
    run_traced(fresh_copy(kernel), arrays, counter)
    traced = time.perf_counter()
    accesses = cflow.profile(kernel, *arrays).accesses
    return accesses / (traced - started), accesses / (time.perf_counter() - traced)


def report_speed() -> None:
    arrays = operands(1024, 8192)
    print(f"1024×8192 in float32, on this computer's caches, medians of {ROUNDS}")
    for kernel in OWN.KERNELS:
        cflow.profile(kernel, *operands(4, 16))  # compiles
        rates = zip(*(accesses_per_second(kernel, arrays) for _ in range(ROUNDS)), strict=True)
        alone, whole = (statistics.median(each) / 1e6 for each in rates)
        print(f"{kernel.__name__:<16}{alone:.0f} million accesses a second; whole call {whole:.0f}")
    for name in ("by_rows", "by_columns"):
        wait = statistics.median(wait_seconds(name) for _ in range(ROUNDS))
        print(f"{name:<16}{wait:.1f} s to the first result")


def report_accuracy(arrays: tuple[Any, ...]) -> None:
    for kernel, counted in zip(OWN.KERNELS, counted_misses(__file__), strict=True):
        simulated = cflow.profile(kernel, *arrays, machine=XEON).l1
        error = simulated / counted - 1
        print(f"{kernel.__name__:<16}{simulated:>10,} against {counted:>10,}: {error:+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cachegrind", action="store_true", help="needs valgrind")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    given, arrays = parser.parse_args(), operands(256, 8192)
    if given.child:  # compiling under valgrind would take minutes, so Numba caches the code
        works = [partial(numba.njit(cache=True)(kernel.py_func), *arrays) for kernel in OWN.KERNELS]
        for work in works:
            work()
        under_cachegrind([*works])
    report_accuracy(arrays) if given.cachegrind else report_speed()


if __name__ == "__main__":
    main()
