"""A hierarchy of set-associative caches with least-recently-used replacement.

It takes a trace of runs. A run is `count` pieces of `size` bytes, `stride` apart, and a few
consecutive runs can be woven together: first a piece of each, then the next piece of each.
"""

import numpy as np
from numpy.typing import NDArray

from cflow.host.machine import Machine
from cflow.simd.jit import jitted
from cflow.tasks.runs import WRITE

Longs = NDArray[np.int64]
# The columns of a trace. `weave` is how many runs, from this one on, take turns.
ADDRESS, SIZE, COUNT, STRIDE, CAUSE, WEAVE = range(6)
_START, _THREAD_STRIDE, _SETS, _WAYS = range(4)


class Hierarchy:
    def __init__(self, machine: Machine, threads: int) -> None:
        self.line_bytes = machine.caches[0].line_bytes
        self.threads = threads
        levels = []
        size = 0
        for cache in machine.caches:
            sets = max(cache.size_bytes // (cache.ways * self.line_bytes), 1)
            lines = sets * cache.ways
            levels.append((size, 0 if cache.shared else lines, sets, cache.ways))
            size += lines if cache.shared else lines * threads
        self.levels = np.array(levels, np.int64)
        self.tags = np.zeros(size, np.int64)  # each set lists its lines, the most recent first

    def replay(self, trace: Longs, thread: int = 0) -> Longs:
        """Read misses as [level, cause]. A write brings its line in too, but is not counted."""
        misses = np.zeros((len(self.levels), WRITE + 1), np.int64)
        shift = self.line_bytes.bit_length() - 1
        _replay(trace, self.tags, self.levels, shift, thread, self.threads, misses)
        return misses[:, :WRITE]

    def overwrite(self, address: int, size_bytes: int) -> None:
        """A device writes to that memory, which takes its lines out of every cache."""
        first, last = address // self.line_bytes, -(-(address + size_bytes) // self.line_bytes)
        for start, thread_stride, sets, ways in self.levels.tolist():
            for thread in range(self.threads if thread_stride else 1):
                tags = self.tags[start + thread * thread_stride :][: sets * ways]
                _drop(tags.reshape(sets, ways), first, last)

    def resident(self, level: int = 0) -> Longs:
        """The addresses of the lines that thread 0 has in that level."""
        start, _, sets, ways = self.levels[level]
        lines = self.tags[start : start + sets * ways]
        return lines[lines > 0] * self.line_bytes


@jitted
def _drop(tags: Longs, first: int, last: int) -> None:
    """Remove the lines from `first` up to `last` from one cache's tags, given as [set, way]. The
    freed ways go to the back of their sets, where they are the next to be filled."""
    sets, ways = tags.shape
    for line in range(first, min(last, first + sets)):
        index = line % sets
        kept = 0
        for way in range(ways):
            tag = tags[index, way]
            tags[index, way] = 0
            if not first <= tag < last:
                tags[index, kept] = tag
                kept += 1


@jitted
def _replay(
    trace: Longs, tags: Longs, levels: Longs, shift: int, thread: int, threads: int, misses: Longs
) -> None:
    def set_of(line: int, level: int, owner: int) -> int:
        sets = levels[level, _SETS]
        index = line % sets if sets & (sets - 1) else line & (sets - 1)
        return (
            levels[level, _START]
            + owner * levels[level, _THREAD_STRIDE]
            + index * levels[level, _WAYS]
        )

    write = misses.shape[1] - 1  # the last of the causes

    def touch(line: int, cause: int) -> None:
        for level in range(len(levels)):
            first = set_of(line, level, thread)
            carried = line
            for way in range(first, first + levels[level, _WAYS]):
                tags[way], carried = carried, tags[way]  # move to the front; the rest move back
                if carried == line:
                    return
            misses[level, cause] += 1

    def invalidate(line: int) -> None:
        """A write takes the line out of the other cores' own caches."""
        for other in range(threads):
            for level in range(len(levels)):
                if other != thread and levels[level, _THREAD_STRIDE]:
                    first = set_of(line, level, other)
                    for way in range(first, first + levels[level, _WAYS]):
                        if tags[way] == line:
                            tags[way] = 0

    top = 0
    while top < len(trace):
        bottom = top + trace[top, WEAVE]
        for piece in range(trace[top, COUNT]):
            for run in range(top, bottom):
                start = trace[run, ADDRESS] + piece * trace[run, STRIDE]
                cause = trace[run, CAUSE]
                for line in range(start >> shift, (start + trace[run, SIZE] - 1 >> shift) + 1):
                    touch(line, cause)
                    if cause == write:
                        invalidate(line)
        top = bottom
