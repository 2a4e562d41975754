"""Vector operations that put eight rows side by side, so that each row has one lane."""

from typing import Any

from numba import types
from numba.core import cgutils

from cflow.simd.vector import Emitted, Vector, operation, shuffle


@operation
def transpose_fours(p: Vector, q: Vector, r: Vector, s: Vector) -> Emitted:
    """Four vectors of 8 lanes, taken as two 4×4 matrices side by side, with each one transposed.
    No lane crosses the middle of its vector, so each step is one cheap instruction."""

    def emit(b: Any, *rows: Any) -> Any:
        def both_halves(x: Any, y: Any, lanes: tuple[int, ...]) -> Any:
            return shuffle(b, x, [*lanes, *(lane + 4 for lane in lanes)], y)  # y starts at lane 8

        columns = []
        for singles in ((0, 8, 1, 9), (2, 10, 3, 11)):
            upper, lower = (both_halves(rows[n], rows[n + 1], singles) for n in (0, 2))
            columns += [
                both_halves(upper, lower, pairs) for pairs in ((0, 1, 8, 9), (2, 3, 10, 11))
            ]
        return cgutils.pack_array(b, columns)

    return types.UniTuple(p, 4), emit


@operation
def low_halves(words: Vector) -> Emitted:
    """The lower 16 bits of each lane."""
    kind = Vector(types.int16, words.lanes)
    return kind, lambda b, v: b.trunc(v, kind.llvm)
