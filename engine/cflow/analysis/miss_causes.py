"""The misses of single accesses, by array and by cause. The causes are Hill's "three Cs":

    compulsory   the line was never in this cache
    capacity     it was, but even a cache that could put any line anywhere would have evicted it
    conflict     such a fully associative cache would still hold it; only its own set was full

So beside each real cache runs a fully associative LRU cache of the same size, its *shadow*.
"""

import numpy as np
from numpy.typing import NDArray

from cflow.analysis.lru import Longs, move_to_front
from cflow.errors import require
from cflow.host.caches import Cache
from cflow.host.machine import Machine
from cflow.host.memory import PAGE_BYTES, round_up
from cflow.simd.jit import jitted

OUTCOMES = ("hit", "compulsory", "capacity", "conflict")
HIT, COMPULSORY, CAPACITY, CONFLICT = range(len(OUTCOMES))
# An access is one number: its simulated address, then its array's number, then 1 for a write.
ADDRESS_SHIFT = 12
MAX_ARRAYS = 1 << (ADDRESS_SHIFT - 1)
_OLDER, _NEWER, _MISS = range(3)  # the columns of a shadow


class AddressSpace:
    """The arrays of one call, each on simulated pages of its own, one after another.

    Real addresses differ from run to run, and conflict misses would differ with them.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self.size_bytes = PAGE_BYTES  # line 0 stands for "none"
        self._regions = np.zeros((0, 4), np.int64)  # real start and end, simulated start, array

    def add(self, name: str, address: int, size_bytes: int) -> None:
        """Place an array. One that is made where an earlier one was freed takes its place, so the
        caches see the memory being used again. Arrays of one name are counted together."""
        if name not in self.names:
            self.names.append(name)
            require(len(self.names) <= MAX_ARRAYS, f"At most {MAX_ARRAYS} arrays can be traced.")
        starts, ends = self._regions[:, 0], self._regions[:, 1]
        same = self._regions[(starts == address) & (ends == address + size_bytes)]
        simulated = same[0, 2] if len(same) else self.size_bytes
        self.size_bytes = max(self.size_bytes, round_up(simulated + size_bytes, PAGE_BYTES))
        region = address, address + size_bytes, simulated, self.names.index(name)
        apart = self._regions[(ends <= address) | (starts >= address + size_bytes)]
        self._regions = np.vstack([apart, region])

    def name_at(self, address: int) -> str | None:
        inside = (array for start, end, _, array in self._regions if start <= address < end)
        return next((self.names[array] for array in inside), None)

    def start_of(self, array: int) -> int:
        """The simulated address of an array's first byte."""
        return int(min(self._regions[self._regions[:, 3] == array, 2], default=0))

    def translate(self, accesses: Longs, counts: Longs) -> Longs:
        """Accesses at simulated addresses, for those of `tracing.Listener`. Each is counted in
        counts[array, is_write]."""
        translated = np.empty_like(accesses)
        is_complete = _translate(accesses, self._regions, translated, counts)
        assert is_complete, "an access lies in no array"
        return translated


@jitted
def _translate(accesses: Longs, regions: Longs, translated: Longs, counts: Longs) -> bool:
    for i in range(len(accesses)):
        address, is_write = accesses[i] >> 1, accesses[i] & 1
        for r in range(len(regions)):
            if regions[r, 0] <= address < regions[r, 1]:
                simulated, array = address - regions[r, 0] + regions[r, 2], regions[r, 3]
                translated[i] = simulated << ADDRESS_SHIFT | array << 1 | is_write
                counts[np.uint64(array), is_write] += 1
                break
        else:
            return False
    return True


class ShadowedCache:
    """One level of cache, which tells the cause of each miss."""

    def __init__(self, cache: Cache) -> None:
        self.line_bytes, self._ways = cache.line_bytes, cache.ways
        self._tags = np.zeros(cache.sets * cache.ways, np.int64)
        # The shadow is a list of lines, from the latest to the least recently used, linked both
        # ways through a row for each line of memory. Row 0 joins its two ends.
        self._shadow = np.zeros((1, 3), np.uint32)
        self._free_lines = np.array([len(self._tags)])
        self.misses = np.zeros((MAX_ARRAYS, len(OUTCOMES)), np.int64)  # of reads: [array, cause]

    def holds(self, addresses: Longs) -> NDArray[np.bool_]:
        return np.isin(addresses // self.line_bytes, self._tags)

    def outcomes(self, accesses: Longs, memory_bytes: int) -> NDArray[np.uint8]:
        """Simulate the next accesses. A write fills a line as a read does, but is not counted."""
        if (missing := memory_bytes // self.line_bytes - len(self._shadow)) > 0:
            new = np.full((max(missing, len(self._shadow)), 3), COMPULSORY, np.uint32)
            self._shadow = np.vstack([self._shadow, new])
        found = np.empty(len(accesses), np.uint8)
        shift = ADDRESS_SHIFT + self.line_bytes.bit_length() - 1
        state = self._tags, self._ways, self._shadow, self._free_lines
        _simulate(accesses, shift, *state, found, self.misses)
        return found


@jitted
def _simulate(
    accesses: Longs,
    shift: int,
    tags: Longs,
    ways: int,
    shadow: NDArray[np.uint32],
    free_lines: Longs,
    found: NDArray[np.uint8],
    misses: Longs,
) -> None:
    """shadow[line, _MISS] is the cause that a miss of that line would have now."""
    sets, none = len(tags) // ways, np.uint32(0)  # an unsigned index needs no test of its sign
    for i in range(len(accesses)):
        access = accesses[i]
        line = access >> shift
        first = (line % sets if sets & (sets - 1) else line & (sets - 1)) * ways
        row = np.uint32(line)
        cause = shadow[row, _MISS]
        is_hit = tags[np.uint64(first)] == line or move_to_front(tags, first, ways, line)
        found[i] = HIT if is_hit else cause
        if not (is_hit or access & 1):
            misses[access >> 1 & MAX_ARRAYS - 1, cause] += 1

        leaving = row  # the shadow's list loses this row, and then gains `row` at its front
        if cause != CONFLICT:
            leaving = none if free_lines[0] else shadow[none, _NEWER]
            free_lines[0] -= leaving == none
        if leaving:
            older, newer = shadow[leaving, _OLDER], shadow[leaving, _NEWER]
            shadow[older, _NEWER], shadow[newer, _OLDER] = newer, older
            shadow[leaving, _MISS] = CAPACITY
        latest = shadow[none, _OLDER]
        shadow[row, _OLDER], shadow[row, _NEWER], shadow[row, _MISS] = latest, none, CONFLICT
        shadow[latest, _NEWER] = shadow[none, _OLDER] = row


class MissCounter:
    """A machine's caches, which start empty, and the arrays whose accesses go through them."""

    def __init__(self, machine: Machine, kept_accesses: int) -> None:
        self.space = AddressSpace()
        self.caches = [ShadowedCache(cache) for cache in machine.caches]
        self.counts = np.zeros((MAX_ARRAYS, 2), np.int64)  # [array, is_write]
        self.allocated, self.name_at = self.space.add, self.space.name_at
        self.first = np.zeros((0, 2), np.int64)  # the first accesses, each with its outcome in L1
        self._kept_accesses = kept_accesses

    def accessed(self, accesses: Longs) -> None:
        """Each level sees the misses of the level before it."""
        accesses = self.space.translate(accesses, self.counts)
        asked_bytes = 1
        for level, cache in enumerate(self.caches):
            if asked_bytes > cache.line_bytes:  # one line of that level is several of this one's
                starts = np.arange(0, asked_bytes, cache.line_bytes) << ADDRESS_SHIFT
                whole_lines = accesses & ~(asked_bytes - 1 << ADDRESS_SHIFT)
                accesses = (whole_lines[:, None] + starts).ravel()
            outcomes = cache.outcomes(accesses, self.space.size_bytes)
            if level == 0 and (room := self._kept_accesses - len(self.first)):
                self.first = np.vstack([self.first, np.stack([accesses, outcomes], 1)[:room]])
            accesses, asked_bytes = accesses[outcomes != HIT], cache.line_bytes
