"""A hierarchy of set-associative caches with least-recently-used replacement.

It takes a trace of runs. A run is `count` pieces of `size` bytes, `stride` apart, and a few
consecutive runs can be woven together: first a piece of each, then the next piece of each.

Each level has its own line size. A level that misses asks the next for all the bytes of its line.
"""

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from cflow.host.machine import Machine
from cflow.plan.runs import WRITE
from cflow.simd.jit import jitted

Longs = NDArray[np.int64]
# The columns of a trace. `weave` is how many runs, from this one on, take turns.
ADDRESS, SIZE, COUNT, STRIDE, CAUSE, WEAVE = range(6)
_START, _THREAD_STRIDE, _SETS, _WAYS, _SHIFT = range(5)  # a line is an address >> shift


class Hierarchy:
    """A machine's caches, with a copy of each private level for every thread."""

    def __init__(self, machine: Machine, threads: int) -> None:
        self.threads = threads
        levels = []
        size = 0
        for cache in machine.caches:
            sets, lines = cache.sets, cache.sets * cache.ways
            shift = cache.line_bytes.bit_length() - 1
            levels.append((size, 0 if cache.shared else lines, sets, cache.ways, shift))
            size += lines if cache.shared else lines * threads
        self.levels = np.array(levels, np.int64)
        self.tags = np.zeros(size, np.int64)  # each set lists its lines, the most recent first

    def replay(self, trace: Longs, thread: int = 0) -> Longs:
        """The read misses of a trace, as [level, cause]. A write fills a line, but is no miss."""
        misses = np.zeros((len(self.levels), WRITE + 1), np.int64)
        _replay(trace, self.tags, self.levels, thread, self.threads, misses)
        return misses[:, :WRITE]

    def overwrite(self, address: int, size_bytes: int) -> None:
        """Take those bytes out of every cache, as a device does that writes to them."""
        for start, thread_stride, sets, ways, shift in self.levels.tolist():
            first, last = address >> shift, (address + size_bytes - 1 >> shift) + 1
            for thread in range(self.threads if thread_stride else 1):
                tags = self.tags[start + thread * thread_stride :][: sets * ways]
                _drop(tags.reshape(sets, ways), first, last)

    def resident(self, level: int = 0) -> Longs:
        """The addresses of the lines that thread 0 has in that level."""
        start, _, sets, ways, shift = self.levels[level]
        lines = self.tags[start : start + sets * ways]
        addresses: Longs = lines[lines > 0] << shift
        return addresses


@register_jitable(_nrt=False)
def move_to_front(tags: Longs, first: int, ways: int, line: int) -> bool:
    """Make `line` the most recent of the set that starts at `first`, and say whether it was there.
    The others move back, and if it is new, the least recently used falls out."""
    carried = line
    for way in range(np.uint64(first), np.uint64(first + ways)):  # unsigned indices are faster
        tags[way], carried = carried, tags[way]
        if carried == line:
            return True
    return False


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
    trace: Longs, tags: Longs, levels: Longs, thread: int, threads: int, misses: Longs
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

    def lines_of(start: int, size_bytes: int, level: int) -> range:
        """The lines of that level that hold those bytes. Past the last level there are none."""
        if level == len(levels):
            return range(0, 0)
        shift = levels[level, _SHIFT]
        return range(start >> shift, (start + size_bytes - 1 >> shift) + 1)

    def lines_behind(line: int, level: int) -> range:
        """The next level's lines, from which a line of this level is filled."""
        shift = levels[level, _SHIFT]
        return lines_of(line << shift, 1 << shift, level + 1)

    def is_missed(line: int, level: int, cause: int) -> bool:
        if move_to_front(tags, set_of(line, level, thread), levels[level, _WAYS], line):
            return False
        misses[level, cause] += 1
        return True

    def touch(start: int, size_bytes: int, cause: int) -> None:
        for l1_line in lines_of(start, size_bytes, 0):
            if is_missed(l1_line, 0, cause):
                for l2_line in lines_behind(l1_line, 0):
                    if is_missed(l2_line, 1, cause):
                        for l3_line in lines_behind(l2_line, 1):
                            is_missed(l3_line, 2, cause)

    def remove(line: int, level: int, owner: int) -> None:
        first = set_of(line, level, owner)
        last = first + levels[level, _WAYS] - 1
        for way in range(first, last + 1):
            if tags[way] == line:  # it sinks to the back, where its way is the next to be filled
                tags[way] = 0
                if way < last:
                    tags[way], tags[way + 1] = tags[way + 1], line

    def invalidate(start: int, size_bytes: int) -> None:
        """Take those bytes out of the other cores' own caches, as a write does."""
        for other in range(threads):
            for level in range(len(levels)):
                if other != thread and levels[level, _THREAD_STRIDE]:
                    for line in lines_of(start, size_bytes, level):
                        remove(line, level, other)

    top = 0
    while top < len(trace):
        bottom = top + trace[top, WEAVE]
        for piece in range(trace[top, COUNT]):
            for run in range(top, bottom):
                start = trace[run, ADDRESS] + piece * trace[run, STRIDE]
                touch(start, trace[run, SIZE], trace[run, CAUSE])
                if trace[run, CAUSE] == write:
                    invalidate(start, trace[run, SIZE])
        top = bottom
