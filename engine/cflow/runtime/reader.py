"""The disk tier: threads that fetch weights while the workers compute.

A worker asks by writing to a pipe, which needs no Python. The readers sleep on that pipe, so they
take no core from the workers while they wait.
"""

import os
import sys
import threading
import time
from typing import NamedTuple

import numpy as np

from cflow.host.direct_io import DirectFile
from cflow.host.limits import starting_threads
from cflow.kernels.matvec import Slot, slot_address
from cflow.runtime.program import Program
from cflow.runtime.workers import Workers
from cflow.weights.sources import Backing

READER_THREADS = 4
_LEAVE, _DRAIN = -1, -2  # messages other than (task, read)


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
        self._incoming, self.pipe = os.pipe()
        self._lock = threading.Lock()
        self._cancelled = threading.Event()
        self._drained = threading.Barrier(READER_THREADS + 1)
        self._disk_free_at = 0.0
        self.program: Program | None = None
        self.error: Exception | None = None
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
        self._cancelled.set()
        self._tell_all(_DRAIN)
        self._drained.wait()
        self._cancelled.clear()
        self._disk_free_at = 0.0

    def close(self) -> None:
        self._cancelled.set()
        self._drained.abort()
        self._tell_all(_LEAVE)
        for thread in self.threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()
        self._file.close()
        os.close(self._incoming)
        os.close(self.pipe)

    def _tell_all(self, message: int) -> None:
        os.write(self.pipe, message.to_bytes(8, sys.byteorder, signed=True) * READER_THREADS)

    def _serve(self, reader: int) -> None:
        while True:
            message = int.from_bytes(os.read(self._incoming, 8), sys.byteorder, signed=True)
            if message == _LEAVE:
                return
            try:
                if message == _DRAIN:
                    self._drained.wait()
                elif not self._cancelled.is_set():
                    self._fetch(reader, message >> 32, message & 0xFFFFFFFF)
            except Exception as error:  # whatever it was, the workers must not wait for ever
                self.error = error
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
        if (early := due - time.perf_counter()) > 0:
            self._cancelled.wait(early)
        if self.log is not None:
            self.log.append(Read(reader, task, started, time.perf_counter()))
        self._workers.signal(program, task)
