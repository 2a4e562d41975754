"""Lesson 2's exercise: `lru_misses(lines, capacity)`."""

from functools import partial

import numpy as np

from cflow_lab.course.coding.trial import Case, Function, expect_numbers


def try_lru_cache(function: Function) -> None:
    random = np.random.default_rng(2)
    sizes = [(6, 3, 2), (9, 4, 3), (0, 1, 4), (12, 3, 1), (10, 3, 5), (60, 9, 4), (997, 50, 31)]
    cases = []
    for reads, distinct, capacity in sizes:
        lines = random.integers(distinct, size=reads).tolist()
        about = f"the lines {lines}" if reads <= 12 else f"{reads} reads"
        arguments = {"lines": lines, "capacity": capacity}
        cases.append(Case(f"{about} and a capacity of {capacity}", arguments))
    expect_numbers(function, cases, [_misses(**case.arguments) for case in cases], _SLIPS)


def _misses(lines: list[int], capacity: int, *, renews: bool = True, evicts: int = 0) -> int:
    """LRU's misses. Each option makes one mistake."""
    held: list[int] = []  # the least recently used comes first
    misses = 0
    for line in lines:
        if line not in held:
            misses += 1
            held.append(line)
            if len(held) > capacity:
                del held[evicts]
        elif renews:
            held.remove(line)
            held.append(line)
    return misses


_SLIPS: dict[str, Function] = {
    "You evict the line that came in first, which is FIFO. A hit counts as a use too.": partial(
        _misses, renews=False
    ),
    "You evict the most recently used line. Evict from the other end.": partial(_misses, evicts=-2),
    "You evict the line that has just come in. Evict from the other end.": partial(
        _misses, evicts=-1
    ),
    "Your cache holds one line too many.": lambda lines, capacity: _misses(lines, capacity + 1),
    "Your cache holds one line too few.": lambda lines, capacity: _misses(lines, capacity - 1),
    "Your cache never evicts a line.": lambda lines, _: len(set(lines)),
    "Every read missed. A line that misses must be put into the cache.": lambda lines, _: len(
        lines
    ),
    "Those are the hits.": lambda lines, capacity: len(lines) - _misses(lines, capacity),
}
