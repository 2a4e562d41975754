"""A plan bound to memory and to compiled kernels: the tables that the interpreter reads."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cflow.host.libc import system_calls
from cflow.host.memory import HUGE_PAGE_BYTES, Bytes, allocate, round_up
from cflow.host.promises import resident_bytes
from cflow.kernels.product import Matvec, rows_in_matrix, shard_units, tile_offset
from cflow.kernels.step import STEP_BYTES, TOKEN_BYTES, Step, StepToken, share
from cflow.plan.disk_tasks import Request
from cflow.plan.plan import Arena, Plan, Ref, Task
from cflow.runtime import interpreter
from cflow.simd.jit import callback

StepTokens = Sequence[tuple[int, int, int]]  # each is a StepToken, or a tuple of its fields
_TOKEN = struct.Struct(f"{len(StepToken._fields)}q")
_MAX_LOOK_AHEAD = 96  # tasks that an idle worker looks through when several ports run at once


def _rows_of_lines(rows: int, columns: int) -> NDArray[np.int64]:
    """Zeros, with each row padded so that it shares no cache line with another."""
    row_bytes = round_up(8 * columns, interpreter.COUNTER_BYTES)
    return allocate(rows * row_bytes).view(np.int64).reshape(rows, -1)


class StepMemory(ctypes.Structure):
    """Python's view of one port's `Step` and `StepToken`s, where compiled code reads them."""

    _fields_ = [(name, ctypes.c_int64) for name in Step._fields]
    token_memory: memoryview

    @classmethod
    def at(cls, memory: Bytes) -> "StepMemory":
        step = cls.from_buffer(memory.data)
        step.token_memory = memory[STEP_BYTES:].data
        return step

    def write(self, tokens: StepTokens, first_output: int) -> None:
        """Set the next step's tokens. Those before index `first_output` need no logits."""
        self.tokens = len(tokens)
        self.first_output = min(first_output, len(tokens))
        self.overflowed = 0
        for index, token in enumerate(tokens):
            _TOKEN.pack_into(self.token_memory, index * TOKEN_BYTES, *token)


class Program:
    """A plan with real addresses. It keeps alive everything that its tables point at."""

    def __init__(self, plan: Plan, weights: Bytes, kv_cache: Bytes, pipe: int = -1) -> None:
        self.plan, self.epoch = plan, 0
        # A direct read goes to the disk as a list of physical pages. With small ones that list is
        # long, and a read took up to four times as long. So even a small pool gets a huge page.
        disk_bytes = round_up(plan.sizes[Arena.DISK_BUFFERS], HUGE_PAGE_BYTES)
        self.arenas = {
            Arena.WEIGHTS: weights,
            Arena.KV_CACHE: kv_cache,
            Arena.STATE: allocate(plan.sizes[Arena.STATE], huge_pages=True),
            Arena.DISK_BUFFERS: allocate(disk_bytes, huge_pages=True, wipe_on_fork=True),
        }
        self._bases = {arena: memory.ctypes.data for arena, memory in self.arenas.items()}
        for ref, make in plan.constants.values():
            values = make().reshape(-1)
            self.view(ref, len(values), values.dtype)[:] = values
        for refs, ref in plan.address_tables.items():
            self.view(ref, len(refs), np.int64)[:] = [r and self.address(Ref(r)) for r in refs]
        step_bytes = STEP_BYTES + plan.tokens * TOKEN_BYTES
        self.steps = [
            StepMemory.at(self.view(port.step, step_bytes, np.uint8)) for port in plan.ports
        ]
        self.logits = [self.matrix(p.logits, p.logits_stride, p.vocab_size) for p in plan.ports]

        count = len(plan.tasks)
        threads = plan.options.threads
        encoded = [self._encode(task.operands, pipe) for task in plan.tasks]
        self._operands = np.frombuffer(b"".join(encoded), np.uint8)
        self._waits = np.array([wait for task in plan.tasks for wait in task.waits], np.int64)
        self.table = self._task_table([len(operands) for operands in encoded])
        # Each task's counts, and each worker's, have cache lines to themselves. That avoids false
        # sharing, in which cores fight over a line although they use different parts of it.
        self._task_counts = _rows_of_lines(count, 2)
        self._worker_counts = _rows_of_lines(2 * threads, count)
        self.counters = self._task_counts[:, 0]
        self.claims, self.searched = np.split(self._worker_counts, 2)
        self._upcoming = _rows_of_lines(threads, count)
        self._fill_upcoming()
        self.trace = np.zeros((sum(task.shards for task in plan.tasks), 3), np.int64)
        header = interpreter.ProgramHeader(
            tasks=self.table.ctypes.data,
            length=count,
            waits=self._waits.ctypes.data,
            counters=self.counters.ctypes.data,
            claims=self.claims.ctypes.data,
            searched=self.searched.ctypes.data,
            upcoming=self._upcoming.ctypes.data,
            worker_bytes=self.claims.strides[0],
            trace=0,
        )
        self.header = np.array(header, np.int64)

    def resident_bytes(self) -> int:
        """The RAM that its own buffers have taken so far."""
        return sum(resident_bytes(self.arenas[own]) for own in (Arena.STATE, Arena.DISK_BUFFERS))

    def address(self, ref: Ref) -> int:
        if ref.arena == Arena.KERNELS:
            return int(callback(self.plan.kernels[ref.offset]).address)
        return self._bases[ref.arena] + ref.offset

    def view(self, ref: Ref, count: int, dtype: Any) -> NDArray[Any]:
        return self.arenas[ref.arena][ref.offset :][: count * np.dtype(dtype).itemsize].view(dtype)

    def matrix(self, ref: Ref, stride_bytes: int, width: int) -> NDArray[np.float32]:
        """A buffer of floats as [token, width]."""
        tokens = self.plan.tokens
        return self.view(ref, tokens * stride_bytes // 4, np.float32).reshape(tokens, -1)[:, :width]

    def set_tracing(self, on: bool) -> None:
        field = interpreter.ProgramHeader._fields.index("trace")
        self.header[field] = self.trace.ctypes.data if on else 0

    def reset(self) -> None:
        """Forget a step that was cut short. No worker may be running."""
        self._task_counts[:] = self._worker_counts[:] = 0
        self.epoch = 0

    def _encode(self, operands: Any, pipe: int) -> bytes:
        if isinstance(operands, Request):
            operands = operands._replace(write=system_calls().write, pipe=pipe)
        encoded = b""
        for kind, value in zip(type(operands).__annotations__.values(), operands, strict=True):
            if isinstance(value, tuple):  # a record within the record
                encoded += self._encode(value, pipe)
            else:
                number = self.address(value) if type(value) is Ref else value
                encoded += struct.pack("d" if kind is float else "q", number)
        return encoded

    def _task_table(self, operand_bytes: Sequence[int]) -> NDArray[np.int64]:
        plan = self.plan
        entries = []
        # Such a task runs while the rest of its experts' weights are read, and ends only with that.
        first_readers = {readers[0] for readers in plan.expert_readers.values()}
        operands, waits, traces = self._operands.ctypes.data, 0, 0
        for index, (task, horizon) in enumerate(zip(plan.tasks, plan.horizons(), strict=True)):
            entry = interpreter.TaskEntry(
                kernel=callback(task.kernel).address,
                operands=operands,
                shards=task.shards,
                signals=task.shards + bool(task.fetch or index in first_readers),
                first_wait=waits,
                last_wait=waits + len(task.waits),
                horizon=min(horizon, index + _MAX_LOOK_AHEAD) if len(plan.ports) > 1 else horizon,
                first_worker=task.workers.start,
                last_worker=task.workers.stop,
                first_owner=task.owners.start,
                owners=len(task.owners),
                shard_bytes=(task.weight_bytes // task.shards + 100_000) * plan.tokens,
                first_trace=traces,
            )
            entries.append(entry)
            operands = operands + operand_bytes[index]
            waits = entry.last_wait
            traces = traces + task.shards
        return np.array(entries, np.int64)

    def _fill_upcoming(self) -> None:
        if not self.plan.options.prefetch_bytes:
            return
        upcoming = np.zeros(len(self._upcoming), np.int64)
        for index, task in reversed(list(enumerate(self.plan.tasks))):
            self._upcoming[:, index] = upcoming
            if isinstance(task.operands, Matvec):
                for lane, worker in enumerate(task.owners or task.workers):
                    upcoming[worker] = self._first_weights(task, lane)

    def _first_weights(self, task: Task, lane: int) -> int:
        """Where one owner's shards begin, if that is known before the router has run."""
        operands = task.operands
        if operands.assignments:
            return 0
        shard = share(0, task.shards, lane, len(task.owners))[0] if task.owners else 0
        top, _ = rows_in_matrix(
            operands.rows, 0, *shard_units(operands.rows, 1, shard, task.shards)
        )
        return self.address(operands.weights + tile_offset(operands.tiling, top, 0))
