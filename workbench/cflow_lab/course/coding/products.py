"""Lesson 3's exercises: a plain and a tiled `matvec(w, x, y)` in Numba, with targets for misses.

A student's kernel is only ever run by `cflow.profile`, which checks every index first. Numba itself
does not, so a wrong index could end the student's Python process.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

import cflow
from cflow_lab.course.coding.trial import (
    Function,
    MistakeError,
    copies_of,
    errors_as_hints,
    expect,
)

if TYPE_CHECKING:
    from cflow.measure.profile import Profile

MACHINE, SHAPE = "xeon-e5-2650", (64, 16384)
PLAIN_TARGET, TILED_TARGET = 90_000, 20_000  # L1 misses, with that machine and shape
_AWKWARD_SHAPES = ((7, 9001), (131, 67), (1, 1))  # primes, which no tile divides
_TOLERANCE = 0.25  # float32 sums stay well within it, and every product is 1 or more in size


def try_product(function: Function, *, target: int) -> None:
    for shape in _AWKWARD_SHAPES:
        _checked_run(function, *shape)
    run = _checked_run(function, *SHAPE)
    score = f"{run.l1:,} L1 misses (simulated), and the target is at most {target:,}"
    if run.l1 > target:
        raise MistakeError(f"The product is right, but it has {score}. {_advice(run)}")
    print(f"Your kernel has {score}.")


def _checked_run(function: Function, rows: int, columns: int) -> Profile:
    random = np.random.default_rng(columns)
    w = random.choice(np.array([-8, -5, -2, -1, 1, 3, 4, 7], np.int8), (rows, columns))
    x = (random.uniform(1, 2, columns) * random.choice([-1, 1], columns)).astype(np.float32)
    y = np.zeros(rows, np.float32)
    about = f"a matrix of {rows} rows and {columns:,} columns"
    with copies_of({"w": w, "x": x}) as inputs, errors_as_hints(function, about):
        run = cflow.profile(function, *inputs, y, machine=MACHINE)
    expect(y.any() or run.result is None, "Write the result into `y`, and return nothing.")
    if mistake := _mistake_in(y, w * x.astype(np.float64)):
        raise MistakeError(f"For {about}, {mistake}")
    return run


def _mistake_in(y: np.ndarray, terms: np.ndarray) -> str | None:
    """What is wrong with `y`, each of whose numbers should be the sum of a row of `terms`."""
    sums = terms.cumsum(axis=1)  # [row, n]: the sum of the first n + 1 columns
    is_right = np.abs(y - sums[:, -1]) < _TOLERANCE
    if is_right.all():
        return None
    if not y.any():
        return "`y` is still all zeros. Does your loop run, and does it write to `y`?"
    if not y[~is_right].any():
        return f"row {is_right.argmin()} was left out. Check the range of your loop over rows."

    def columns_matching(partial_sums: np.ndarray) -> np.ndarray:
        return np.flatnonzero((np.abs(partial_sums - y[:, None]) < _TOLERANCE).all(axis=0))

    for last in columns_matching(sums):
        return f"the columns from {last + 1:,} on were left out. The last tile may be a short one."
    for last in columns_matching(sums[:, -1:] - sums):
        return (
            f"only the columns from {last + 1:,} on were counted. Start at column 0, and add to "
            "the sum with `+=`, since `=` forgets the earlier columns."
        )
    return (
        f"y[{is_right.argmin()}] is wrong. It must be the sum of w[row, column] * x[column], with "
        "each column counted once. If you keep a running total, start it again for each row."
    )


def _advice(run: Profile) -> str:
    """What to do about the array that misses most often beyond its first reading."""
    w_misses, x_misses = run.by_array["l1"].iloc[:2]
    line_bytes = cflow.machine(MACHINE).caches[0].line_bytes
    if w_misses - SHAPE[0] * SHAPE[1] // line_bytes > x_misses:
        return (
            f"{w_misses:,} are on the weights, whose lines are evicted before you have used all of "
            f"them. Walk along a row, for a multiple of {line_bytes} columns at a time."
        )
    return (
        f"{x_misses:,} are on `x`, which is fetched again and again. Finish a slice of `x` for all "
        "the rows before you start the next, and make that slice well under the size of L1."
    )
