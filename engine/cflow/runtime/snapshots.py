"""Snapshots: copies of the states that cannot go back far, to which a sequence can return.

A recurrent state has absorbed its tokens for good, and a window's KV cache has overwritten its
oldest positions. But a chat template often rewrites the last reply, to leave out its reasoning.
With a snapshot from before that reply, only the rewritten part has to be computed again.
"""

import math
from dataclasses import dataclass

from cflow.host.memory import Bytes, allocate
from cflow.runtime.executor import Executor


@dataclass
class Snapshot:
    """One slot's states, with the counts that its `History` had when they were copied."""

    data: Bytes
    mark: int
    cached: int
    written: int


class StateCopier:
    """The copier of a slot's states. A KV cache that keeps every position is left out, because it
    still holds all that came before a snapshot."""

    def __init__(self, executor: Executor) -> None:
        self._executor, options = executor, executor.options
        offsets = executor.decoder.plan.states
        self._spans = [
            (offsets[node.name].offset, node.state_bytes(options.context, options.kv_bytes))
            for node in executor.graph.mixers
            if node.rewind_positions < math.inf
        ]

    def new_buffer(self) -> Bytes | None:
        """Memory for a snapshot, or None if RAM is short: a snapshot only saves time."""
        size_bytes = sum(size for _, size in self._spans)
        has_room = size_bytes <= self._executor.room_bytes()
        return allocate(size_bytes, huge_pages=True) if has_room else None

    def save(self, slot: int, buffer: Bytes) -> None:
        for state, copy in self._pairs(slot, buffer):
            copy[:] = state

    def restore(self, slot: int, buffer: Bytes) -> None:
        for state, copy in self._pairs(slot, buffer):
            state[:] = copy

    def _pairs(self, slot: int, buffer: Bytes) -> list[tuple[Bytes, Bytes]]:
        """Each state of the slot, and its place in the buffer."""
        pairs = []
        for offset, size in self._spans:
            pairs.append((self._executor.kv_cache[offset + slot * size :][:size], buffer[:size]))
            buffer = buffer[size:]
        return pairs
