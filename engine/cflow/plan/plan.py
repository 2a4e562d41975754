"""The plan: a flat table of tasks over (arena, offset) operands. It needs no weights to exist.

The executor runs it, the cache simulator replays it and the cost model plays it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from cflow.host.memory import LINE_BYTES, PAGE_BYTES, round_up
from cflow.simd.jit import Kernel
from cflow.weights.layout import Layout

if TYPE_CHECKING:
    from cflow.runtime.options import Options

_OFFSET_BITS = 56


class Arena(IntEnum):
    """A region of memory, into which a plan's operands are offsets."""

    WEIGHTS = 1
    STATE = 2  # activations and small tables
    KV_CACHE = 3
    DISK_BUFFERS = 4
    KERNELS = 5  # the offset is an index into Plan.kernels


class Ref(int):
    """An address before there is any memory: the arena in the top bits, then the offset."""

    @classmethod
    def to(cls, arena: Arena, offset: int = 0) -> Ref:
        return cls((arena << _OFFSET_BITS) + offset)

    @property
    def arena(self) -> Arena:
        return Arena(self >> _OFFSET_BITS)

    @property
    def offset(self) -> int:
        return self & (1 << _OFFSET_BITS) - 1

    def __add__(self, offset: int) -> Ref:
        return Ref(int(self) + offset)


@dataclass(frozen=True)
class Fetch:
    """The disk reads of a task: `count` runs of `size_bytes`, one after another into `target`."""

    target: Ref
    count: int
    size_bytes: int
    start: int = 0  # of the first run, in the weights
    end: int = 0  # of the last, which may be short
    # Or: the runs are the records of the experts in this table, of which there are at most `count`.
    # Those that get a frame of the expert cache go there instead, as all guesses do.
    assignments: Ref | None = None
    bank: str = ""
    guessed_by: int | None = None  # the task that asked for guesses at the same experts


@dataclass(frozen=True)
class Task:
    """One kernel with its operands, and the tasks that it waits for. Workers share it as shards."""

    node: str
    kind: str  # of that node
    operator: str  # such as "qkv" or "attend"
    kernel: Kernel
    operands: Any  # the kernel's NamedTuple
    shards: int
    waits: tuple[int, ...]
    workers: range  # who may run it
    owners: range  # who its shards are dealt to; empty if it goes to whoever is free first
    weight_bytes: int = 0  # streamed for one token
    quant: str = ""  # the format of those weights
    fetch: Fetch | None = None
    guess: bool = False  # it belongs to lookahead, so no logit depends on it


@dataclass(frozen=True)
class Port:
    """Where a step's tokens go in and where their results come out."""

    step: Ref
    logits: Ref
    logits_stride: int
    vocab_size: int
    chosen: dict[str, tuple[Ref, int]]  # experts node -> ([token, top_k] of experts, top_k)
    # A node -> (its output, the stride). Without `keep_all`, only the head's input outlasts a step.
    values: dict[str, tuple[Ref, int]]


@dataclass
class Plan:
    """All the tasks of one step, and the memory that they need."""

    layout: Layout
    options: Options
    tokens: int  # the most tokens that a step can take through one port
    keep_all: bool = False  # no buffer is reused, so every value can be looked at after a step
    # The nodes that are computed only for those tokens of a step that need logits.
    for_outputs: set[str] = field(default_factory=set)
    tasks: list[Task] = field(default_factory=list)
    ports: list[Port] = field(default_factory=list)
    # Where each node that has one keeps its KV cache or other state, for all sequences.
    states: dict[str, Ref] = field(default_factory=dict)
    kernels: list[Kernel] = field(default_factory=list)  # those that other kernels call
    constants: dict[Hashable, tuple[Ref, Callable[[], np.ndarray]]] = field(default_factory=dict)
    address_tables: dict[tuple[int, ...], Ref] = field(default_factory=dict)
    sizes: dict[Arena, int] = field(default_factory=lambda: defaultdict(int))
    # Sets of tasks are bit masks. closures[t] is task t and all that must come before it.
    closures: list[int] = field(default_factory=list)
    _free: dict[Hashable, list[tuple[Ref, int]]] = field(default_factory=lambda: defaultdict(list))

    def add(self, task: Task) -> int:
        self.closures.append(self.closure(task.waits) | 1 << len(self.tasks))
        self.tasks.append(task)
        return len(self.tasks) - 1

    def closure(self, tasks: Iterable[int]) -> int:
        mask = 0
        for task in tasks:
            mask |= self.closures[task]
        return mask

    def essential(self, waits: Iterable[int]) -> tuple[int, ...]:
        """Leave out the waits that others imply."""
        kept: list[int] = []
        for task in sorted(set(waits), reverse=True):
            if not self.closure(kept) >> task & 1:
                kept.append(task)
        return tuple(kept)

    def horizons(self) -> list[int]:
        """For each task, one past the last task that does not wait for it."""
        horizons = list(range(1, len(self.tasks) + 1))
        unsettled = (1 << len(self.tasks)) - 1
        for later in reversed(range(len(self.tasks))):
            free = unsettled & ~self.closures[later] & (1 << later) - 1
            unsettled &= ~free
            while free:
                horizons[free.bit_length() - 1] = later + 1
                free ^= 1 << free.bit_length() - 1
        return horizons

    @cached_property
    def expert_readers(self) -> dict[int, list[int]]:
        """For each task that fetches experts, the tasks that read their weights, in order."""
        fetched_by: dict[int, int] = {}  # by the table that says where they are
        readers: dict[int, list[int]] = {}
        for index, task in enumerate(self.tasks):
            if task.fetch and task.fetch.assignments:
                fetched_by[task.fetch.assignments] = index
            elif task.weight_bytes and task.operands.assignments in fetched_by:
                readers.setdefault(fetched_by[task.operands.assignments], []).append(index)
        return readers

    def reserve(self, size_bytes: int, arena: Arena = Arena.STATE) -> Ref:
        ref = Ref.to(arena, self.sizes[arena])
        alignment = PAGE_BYTES if arena == Arena.DISK_BUFFERS else LINE_BYTES
        self.sizes[arena] += round_up(size_bytes, alignment)
        return ref

    def constant(self, key: Hashable, size_bytes: int, make: Callable[[], np.ndarray]) -> Ref:
        if key not in self.constants:
            self.constants[key] = self.reserve(size_bytes), make
        return self.constants[key][0]

    def kernel(self, kernel: Kernel) -> Ref:
        if kernel not in self.kernels:
            self.kernels.append(kernel)
        return Ref.to(Arena.KERNELS, self.kernels.index(kernel))

    def addresses(self, refs: Iterable[int]) -> Ref:
        """A table that will hold the real address of each Ref. A 0 stays 0."""
        refs = tuple(refs)
        if refs not in self.address_tables:
            self.address_tables[refs] = self.reserve(8 * len(refs))
        return self.address_tables[refs]

    def take(self, ring: Hashable, size_bytes: int, after: int, arena: Arena = Arena.STATE) -> Ref:
        """A buffer from a ring, for a writer that runs after the tasks in the mask `after`.

        A buffer may be overwritten only when its last readers are done, and the graph has no edges
        that say so. Adding waits would undo the overlap that the delays allow. So a buffer is
        reused only if the writer waits for its readers already, and otherwise the ring grows.
        It settles at the size that the delays call for: δe + 1 buffers for the experts' records.
        """
        free = self._free[ring]
        for index, (_, readers) in enumerate(free):
            if not readers & ~after:
                return free.pop(index)[0]
        return self.reserve(size_bytes, arena)

    def give_back(self, ring: Hashable, buffer: Ref, readers: Iterable[int]) -> None:
        if not self.keep_all or buffer.arena == Arena.DISK_BUFFERS:
            self._free[ring].append((buffer, sum(1 << reader for reader in set(readers))))
