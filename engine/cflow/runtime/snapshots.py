"""Snapshots: copies of the states that cannot go back far, to which a sequence can return.

A recurrent state has absorbed its tokens for good, and a window's KV cache has overwritten its
oldest positions. But a chat template often rewrites the last reply, to leave out its reasoning.
With a snapshot from before that reply, only the rewritten part has to be computed again.
"""

from dataclasses import dataclass

from cflow.host.memory import Bytes, allocate
from cflow.runtime.executor import Executor
from cflow.runtime.footprint import snapshot_states


@dataclass
class Snapshot:
    """One slot's states, with the counts that its `History` had when they were copied."""

    data: Bytes
    mark: int
    cached: int
    written: int


class StateCopier:
    """The copier of a slot's states, between the KV cache and a snapshot."""

    def __init__(self, executor: Executor) -> None:
        self._executor, offsets = executor, executor.decoder.plan.states
        sizes = snapshot_states(executor.graph, executor.options)
        self._spans = [(offsets[name].offset, size) for name, size in sizes.items()]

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
