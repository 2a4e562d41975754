"""The disk tier: threads that fetch weights while the workers compute.

A worker asks by writing to a pipe, which needs no Python. The readers sleep on that pipe, so they
take no core from the workers while they wait.
"""

import io
import os
import sys
import threading
import time
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from cflow.errors import CflowError
from cflow.host.direct_io import DirectFile
from cflow.host.limits import starting_threads
from cflow.host.threads import fork_depth, join_all
from cflow.kernels.matvec import Slot, slot_address
from cflow.runtime.program import Program
from cflow.runtime.workers import Workers
from cflow.weights.sources import Backing

READER_THREADS = 4
_LEAVE, _DRAIN = -1, -2  # messages other than (task, read)
_NAP_SECONDS = 0.005  # the longest that the emulated disk takes to notice a cancellation


class Read(NamedTuple):
    reader: int
    task: int
    start_seconds: float  # on perf_counter's clock
    end_seconds: float


class Reader:
    def __init__(self, backing: Backing, workers: Workers, gb_per_second: float | None) -> None:
        self._backing = backing
        self._workers = workers
        self._cap = gb_per_second
        self._file = DirectFile(backing.file, backing.path)
        incoming, self.pipe = os.pipe()
        # Unlike bare descriptors, these can safely be closed twice.
        self._incoming, self._outgoing = io.FileIO(incoming), io.FileIO(self.pipe, "w")
        self._fork_depth = fork_depth()
        self._lock = threading.Lock()  # among the reader threads only
        self._cancelled = False
        # A barrier in two halves: each thread says that it has drained, and waits to resume.
        self._drained: SimpleQueue[None] = SimpleQueue()
        self._resume: SimpleQueue[None] = SimpleQueue()
        self._disk_free_at = 0.0
        self.program: Program | None = None
        self._error: Exception | None = None
        self.bytes_read = 0
        self.log: list[Read] | None = None
        self.threads = [
            threading.Thread(target=self._serve, args=(n,), name=f"cflow-reader-{n}", daemon=True)
            for n in range(READER_THREADS)
        ]
        with starting_threads(self.close):
            for thread in self.threads:
                thread.start()

    @property
    def mode(self) -> str:
        cap = f", capped at an emulated {self._cap:g} GB/s" if self._cap else ""
        return self._file.mode + cap

    def drain(self) -> None:
        """Drop the reads that were asked for, and wait for those under way."""
        self._cancelled = True
        self._tell_all(_DRAIN)
        for _ in self.threads:
            self._drained.get()
        self._cancelled, self._disk_free_at = False, 0.0
        self._resume_all()

    def raise_error(self) -> None:
        """If a read has failed since the last call, say why."""
        error, self._error = self._error, None
        if error:
            raise CflowError(
                f"Reading weights from {self._backing.path} failed: {error}. "
                "Check the disk and the file, then try again."
            ) from error

    def close(self) -> None:
        # A forked child shares the pipe, so whatever it wrote would reach its parent's threads.
        if self._fork_depth == fork_depth() and not self._outgoing.closed:
            self._cancelled = True
            self._resume_all()  # in case Ctrl-C cut `drain` short
            self._tell_all(_LEAVE)
            join_all(self.threads)
        self._outgoing.close()
        self._incoming.close()
        self._file.close()

    def _resume_all(self) -> None:
        for _ in self.threads:
            self._resume.put(None)

    def _tell_all(self, message: int) -> None:
        self._outgoing.write(message.to_bytes(8, sys.byteorder, signed=True) * READER_THREADS)

    def _next_message(self) -> int:
        with suppress(ValueError):  # the pipe is closed already
            if data := self._incoming.read(8):
                return int.from_bytes(data, sys.byteorder, signed=True)
        return _LEAVE

    def _serve(self, reader: int) -> None:
        while (message := self._next_message()) != _LEAVE:
            if message == _DRAIN:
                self._drained.put(None)
                self._resume.get()
            elif not self._cancelled:
                try:
                    self._fetch(reader, message >> 32, message & 0xFFFFFFFF)
                except Exception as error:  # whatever it was, the workers must not wait for ever
                    self._error = error
                    self._workers.abort()

    def _fetch(self, reader: int, task: int, index: int) -> None:
        started = time.perf_counter()
        program = self.program
        assert program
        fetch = program.plan.tasks[task].fetch
        assert fetch
        if fetch.slots is None:
            offset = fetch.start + index * fetch.size_bytes
            size = min(fetch.size_bytes, fetch.end - offset)
        else:
            slot = Slot(
                *program.view(slot_address(fetch.slots, index), len(Slot._fields), np.int64)
            )
            offset = program.plan.layout.banks[fetch.bank].offsets[slot.expert]
            size = fetch.size_bytes
        with self._lock:
            self.bytes_read += size
            if self._cap:  # an emulated disk serves one request after another, at its speed
                self._disk_free_at = max(self._disk_free_at, started) + size / (self._cap * 1e9)
            due = self._disk_free_at
        target = program.view(fetch.target + index * fetch.size_bytes, size, np.uint8)
        self._file.read_into(target, self._backing.data_offset + offset)
        # Only `time.sleep` is precise on Windows, which rounds other timed waits up to 15.6 ms.
        while not self._cancelled and (early := due - time.perf_counter()) > 0:
            time.sleep(min(early, _NAP_SECONDS))
        if self.log is not None:
            self.log.append(Read(reader, task, started, time.perf_counter()))
        self._workers.signal(program, task)
