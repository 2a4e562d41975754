"""The worker threads. The thread that asks for a step is worker 0; the others help it.

Ctrl-C can strike the asking thread anywhere. `host/threads.py` says what may be used to wait.
"""

import threading
from contextlib import AbstractContextManager, nullcontext
from queue import SimpleQueue

import numpy as np

from cflow.host.libc import system_calls
from cflow.host.limits import one_cpu_per_core, pinned_to, starting_threads, usable_cores
from cflow.host.memory import allocate
from cflow.host.threads import fork_safe_lock, join_all
from cflow.runtime import interpreter
from cflow.runtime.interpreter import ABORT_OFFSET, TICKET_OFFSET
from cflow.runtime.program import Program
from cflow.simd.jit import callback

_BUDGET_BYTES = 400_000_000  # streamed between two looks at Ctrl-C


def _spins(threads: int) -> int:
    """Spinning while the awaited thread has no core of its own only keeps it waiting."""
    return 1000 if threads <= usable_cores() else 0


class Workers:
    """The threads that compute, and the tickets by which they learn of each step."""

    def __init__(self, threads: int, *, pin: bool, has_readers: bool) -> None:
        calls = system_calls()
        self._run, self._serve = callback(interpreter.run), callback(interpreter.serve)
        self._add = callback(interpreter.add_to).ctypes
        self._programs: list[Program] = []
        self._addresses = np.zeros(1 << interpreter.PROGRAM_BITS, np.int64)
        control = interpreter.Control(
            ticket=0,
            abort=0,
            programs=self._addresses.ctypes.data,
            spins=_spins(threads + has_readers),
            give_way=calls.give_way,
            nap=calls.nap,
            nap_argument=calls.nap_argument,
            clock=calls.clock,
            clock_id=calls.clock_id,
        )
        # Every poll reads this, so it must not share a cache line with what Python writes.
        self._control = allocate(8 * len(control)).view(np.int64)
        self._control[:] = control
        self._address, self._ticket = self._control.ctypes.data, 0
        self._cpus = one_cpu_per_core() if pin else []
        self._threads = threads
        self._busy = False
        self._closed = False
        self.start()

    def start(self) -> None:
        """Start the helpers. A forked child has none, and calls this again."""
        numbers = range(1, self._threads)
        self.parked: set[int] = set()  # the helpers that are asleep, or about to be
        self._alarms: dict[int, SimpleQueue[None]] = {n: SimpleQueue() for n in numbers}
        self._serving = {n: fork_safe_lock() for n in numbers}  # held while in compiled code
        self.helpers = [
            threading.Thread(target=self._help, args=(n,), name=f"cflow-worker-{n}", daemon=True)
            for n in numbers
        ]
        with starting_threads(self.close):
            for helper in self.helpers:
                helper.start()

    def step(self, program: Program) -> bool:
        """Run one step. False means that it was aborted, and that `recover` must come next."""
        if program not in self._programs:
            self._addresses[len(self._programs)] = program.header.ctypes.data
            self._programs.append(program)
        program.epoch += 1
        ticket = program.epoch << interpreter.PROGRAM_BITS | self._programs.index(program)
        previous, self._ticket = self._ticket, ticket
        self._add(self._address + TICKET_OFFSET, ticket - previous)
        try:
            status, self._busy = interpreter.PAUSED, True
            while status == interpreter.PAUSED:
                if self.parked:
                    self._wake()
                status = self._run.ctypes(self._address, ticket, 0, _BUDGET_BYTES)
        finally:
            self._busy = False
        return status == interpreter.DONE

    @property
    def aborted(self) -> bool:
        return bool(self._control[ABORT_OFFSET // 8])

    def ticks(self) -> int:
        return int(callback(interpreter.ticks).ctypes(self._address))

    def signal(self, program: Program, task: int) -> None:
        """Say that all of a task's reads from the disk have arrived."""
        self._add(program.counters.ctypes.data + task * interpreter.COUNTER_BYTES, 1)

    def abort(self) -> None:
        """End every wait. Any thread may call this."""
        self._add(self._address + ABORT_OFFSET, 1)

    def halt(self) -> None:
        """Abort, and wait until no helper is in compiled code."""
        self.abort()
        for serving in self._serving.values():
            with serving:
                pass

    def recover(self) -> None:
        """Start counting steps afresh, after `halt`."""
        for program in self._programs:
            program.reset()
        self._programs.clear()  # `step` takes each in again
        self._ticket = self._control[TICKET_OFFSET // 8] = 0
        # Last and atomically, so that a helper that sees no abort also sees all of the above.
        self._add(self._address + ABORT_OFFSET, -int(self._control[ABORT_OFFSET // 8]))

    def close(self) -> None:
        self._closed = True
        self.halt()
        for alarm in self._alarms.values():
            alarm.put(None)
        join_all(self.helpers)

    def pinned(self, worker: int = 0) -> AbstractContextManager[None]:
        """Hold the calling thread on that worker's core, if pinning was asked for."""
        return pinned_to(self._cpus, worker) if self._cpus else nullcontext()

    def _wake(self) -> None:
        for worker in self.parked.copy():
            if self._alarms[worker].empty():
                self._alarms[worker].put(None)

    def _help(self, worker: int) -> None:
        with self.pinned(worker):
            while self._park(worker):
                with self._serving[worker]:
                    self._serve.ctypes(self._address, worker, self._run.address)

    def _park(self, worker: int) -> bool:
        """Sleep, using no CPU, until there is a step to join. False means: end the thread."""
        # `step` sets `_busy` and then reads `parked`. Here the order is the reverse, so at least
        # one of the two threads sees the other, and no wake-up is lost.
        self.parked.add(worker)
        if self.aborted or not self._busy:
            self._alarms[worker].get()
        self.parked.discard(worker)
        return not self._closed
