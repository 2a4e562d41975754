"""The worker threads. The thread that asks for a step is worker 0; the others help it."""

import threading
from contextlib import AbstractContextManager

import numpy as np

from cflow.host.libc import system_calls
from cflow.host.limits import one_cpu_per_core, pinned_to, starting_threads, usable_cores
from cflow.runtime import interpreter
from cflow.runtime.program import Program
from cflow.simd.jit import callback

_TICKET, _ABORT = 0, 8  # byte offsets in Control
_BUDGET_BYTES = 400_000_000  # streamed between two looks at Ctrl-C


class Workers:
    def __init__(self, threads: int, *, pin: bool = False) -> None:
        calls = system_calls()
        self._run, self._serve = callback(interpreter.run), callback(interpreter.serve)
        self._add = callback(interpreter.add_to).ctypes
        self._programs: list[Program] = []
        self._addresses = np.zeros(1 << interpreter.PROGRAM_BITS, np.int64)
        control = interpreter.Control(
            ticket=0,
            abort=0,
            programs=self._addresses.ctypes.data,
            # Spinning while the awaited thread has no core of its own only keeps it waiting.
            spins=1000 if threads <= usable_cores() else 0,
            give_way=calls.give_way,
            nap=calls.nap,
            nap_argument=calls.nap_argument,
            clock=calls.clock,
            clock_id=calls.clock_id,
        )
        self._control = np.array(control, np.int64)
        self._address, self._ticket = self._control.ctypes.data, 0
        self._cpus = one_cpu_per_core() if pin else []
        self._changed = threading.Condition()
        self._parked = 0
        self._busy = False
        self._closed = False
        self.helpers = [
            threading.Thread(target=self._help, args=(n,), name=f"cflow-worker-{n}", daemon=True)
            for n in range(1, threads)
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
        self._add(self._address + _TICKET, ticket - previous)
        status, self._busy = interpreter.PAUSED, True
        while status == interpreter.PAUSED:
            if self._parked:
                with self._changed:
                    self._changed.notify_all()
            status = self._run.ctypes(self._address, ticket, 0, _BUDGET_BYTES)
        self._busy = False
        return status == interpreter.DONE

    @property
    def aborted(self) -> bool:
        return bool(self._control[_ABORT // 8])

    def ticks(self) -> int:
        return int(callback(interpreter.ticks).ctypes(self._address))

    def signal(self, program: Program, task: int) -> None:
        """Count one of a task's disk reads as done."""
        self._add(program.counters.ctypes.data + 8 * task, 1)

    def abort(self) -> None:
        """End every wait. Any thread may call this."""
        self._add(self._address + _ABORT, 1)

    def halt(self) -> None:
        """Abort, and wait until no helper is in compiled code."""
        self.abort()
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._parked == len(self.helpers))

    def recover(self) -> None:
        """After `halt`: start counting steps afresh."""
        with self._changed:
            for program in self._programs:
                program.reset()
            self._busy = False
            self._ticket = self._control[_TICKET // 8] = self._control[_ABORT // 8] = 0

    def close(self) -> None:
        self.abort()
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        # The garbage collector can call this on a helper that holds the lock the others need.
        if threading.current_thread() not in self.helpers:
            for helper in filter(threading.Thread.is_alive, self.helpers):
                helper.join()

    def pinned(self, worker: int = 0) -> AbstractContextManager[None]:
        """Hold the calling thread on that worker's core, if pinning was asked for."""
        return pinned_to(self._cpus, worker)

    def _help(self, worker: int) -> None:
        with self.pinned(worker):
            while self._park():
                self._serve.ctypes(self._address, worker, self._run.address)

    def _park(self) -> bool:
        """Sleep, using no CPU, until there is a step to join.
        False means that it is time to end."""
        with self._changed:
            self._parked += 1
            self._changed.notify_all()
            seen = self._ticket
            while not self._closed and (self.aborted or not (self._busy or self._ticket != seen)):
                self._changed.wait()
            self._parked -= 1
            return not self._closed
