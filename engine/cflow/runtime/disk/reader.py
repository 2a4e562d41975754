"""The disk tier: threads that fetch weights while the workers compute.

A worker asks by writing its task's number to a pipe, which needs no Python. The dispatcher thread
sleeps on that pipe, and hands each request to `read_queue.py`, which decides what has to be read.
The reader threads sleep until there is something, so none of them takes a core while it waits.

Each thread reads one piece at a time, so together they keep the disk's queue deep. A thread that
has to retile its piece does so while the others read, on a core that a waiting worker gives up.
"""

import io
import os
import sys
import threading
import time
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple

from cflow.errors import CflowError
from cflow.host.libc import sleep_precisely
from cflow.host.limits import starting_threads
from cflow.host.memory import HUGE_PAGE_BYTES, PAGE_BYTES, Bytes, allocate, round_up
from cflow.host.threads import fork_depth, join_all
from cflow.runtime.disk.disk_weights import DiskWeights
from cflow.runtime.disk.expert_cache import ExpertCache
from cflow.runtime.disk.pieces import PIECE_READERS
from cflow.runtime.disk.read_queue import PieceRead, ReadQueue, Transfer
from cflow.runtime.program import Program
from cflow.runtime.workers import Workers

_WHOLE_READERS = 4  # the threads that fetch experts which are one read each
_LEAVE = -1  # a message above this is a task's number, and one below it asks for a drain
_NAP_SECONDS = 0.005  # the longest that the emulated disk takes to notice a cancellation


class Read(NamedTuple):
    """One read from the disk, as a timeline shows it."""

    reader: int
    task: int
    start_seconds: float  # on perf_counter's clock
    end_seconds: float
    transfer: Transfer | None  # None for a hit in the cache, which takes no time


class Reader:
    """The dispatcher and the reader threads of one engine, with the weights that they read."""

    def __init__(
        self,
        weights: DiskWeights,
        workers: Workers,
        cache: ExpertCache,
        gb_per_second: float | None,
    ) -> None:
        self._weights = weights
        self._workers = workers
        self._cap = gb_per_second
        self.queue = ReadQueue(weights, cache, workers.signal)
        incoming, self.pipe = os.pipe()
        # Unlike bare descriptors, these can safely be closed twice.
        self._incoming, self._outgoing = io.FileIO(incoming), io.FileIO(self.pipe, "w")
        self._fork_depth = fork_depth()
        self._lock = threading.Condition()  # among these threads only, which Ctrl-C never strikes
        self._cancelled = False
        self._wake: SimpleQueue[bool] = SimpleQueue()  # False tells a reader thread to leave
        self._latest_drain = _LEAVE
        self._drained: SimpleQueue[int] = SimpleQueue()
        self._disk_free_at = 0.0
        self.program: Program | None = None
        self._error: Exception | None = None
        self.bytes_read = 0
        self.log: list[Read] | None = None
        count = PIECE_READERS if weights.most_pieces > 1 else _WHOLE_READERS
        self.threads = [
            threading.Thread(
                target=self._serve, args=own, name=f"cflow-reader-{own[0]}", daemon=True
            )
            for own in enumerate(_staging_buffers(count, weights.staging_bytes))
        ]
        self.threads.append(
            threading.Thread(target=self._dispatch, name="cflow-dispatcher", daemon=True)
        )
        with starting_threads(self.close):
            for thread in self.threads:
                thread.start()

    @property
    def mode(self) -> str:
        cap = f", capped at an emulated {self._cap:g} GB/s" if self._cap else ""
        return self._weights.mode + cap

    def begin_step(self, program: Program) -> None:
        """Serve the requests of this program from now on."""
        self.check_file()
        self.program = program

    def check_file(self) -> None:
        """Raise if a file of weights has changed."""
        try:
            self._weights.check()
        except CflowError:
            self.queue.distrusted = True  # the file may be put right, but not what was cached
            raise

    def drain(self) -> None:
        """Drop the reads that were asked for, and wait for those under way.

        Ctrl-C can leave an earlier call's answer unread, so each call waits for its own number.
        """
        self._cancelled = True
        self._latest_drain -= 1
        self._tell(self._latest_drain)
        while self._drained.get() != self._latest_drain:
            pass
        self._cancelled, self._disk_free_at = False, 0.0

    def raise_error(self) -> None:
        """If a read has failed since the last call, say why."""
        error, self._error = self._error, None
        if isinstance(error, CflowError):
            raise error
        if error:
            raise CflowError(
                f"Reading weights from {self._weights.place} failed: {error}. "
                "Check the disk and the file, then try again."
            ) from error

    def close(self) -> None:
        # A forked child shares the pipe, so whatever it wrote would reach its parent's threads.
        if self._fork_depth == fork_depth() and not self._outgoing.closed:
            self._cancelled = True
            self._tell(_LEAVE)
            for _ in self.threads:
                self._wake.put(False)
            join_all(self.threads)
        self._outgoing.close()
        self._incoming.close()
        self._weights.close()
        if not any(thread.is_alive() for thread in self.threads):  # a stalled read may outlast us
            self.queue.close()

    def _tell(self, message: int) -> None:
        self._outgoing.write(message.to_bytes(8, sys.byteorder, signed=True))

    def _next_message(self) -> int:
        with suppress(ValueError):  # the pipe is closed already
            if data := self._incoming.read(8):
                return int.from_bytes(data, sys.byteorder, signed=True)
        return _LEAVE

    def _dispatch(self) -> None:
        while (message := self._next_message()) != _LEAVE:
            with self._lock:
                if message < _LEAVE:
                    self._lock.wait_for(lambda: not self.queue.is_reading)
                    self.queue.clear()
                    self._drained.put(message)
                elif not self._cancelled:
                    self._request(message)

    def _request(self, task: int) -> None:
        log, now = self.log, time.perf_counter()
        try:
            assert self.program
            hits = self.queue.request(self.program, task)
        except Exception as error:
            self._give_up(error)
            return
        if log is not None:
            log += [Read(0, task, now, now, None)] * hits
        if self.queue.startable:
            self._wake.put(True)

    def _serve(self, reader: int, staging: Bytes) -> None:
        sleep_precisely()  # or the emulated disk would be slower than its cap
        while self._wake.get():
            while self._read_next(reader, staging):
                pass

    def _read_next(self, reader: int, staging: Bytes) -> bool:
        """Fetch the next piece, and say whether there was one."""
        with self._lock:
            if self._cancelled or not (read := self.queue.begin()):
                return False
            (transfer, piece), log, started = read, self.log, time.perf_counter()
            if self.queue.startable:  # each reader wakes the next, so the first need not wait
                self._wake.put(True)
            self.bytes_read += piece.size_bytes
            if self._cap:  # an emulated disk serves one request after another, at its speed
                seconds = piece.size_bytes / (self._cap * 1e9)
                self._disk_free_at = max(self._disk_free_at, started) + seconds
            due = self._disk_free_at
        failure = None
        try:
            self._fetch(read, staging, due)
        except Exception as error:
            failure = error
        if log is not None:
            log.append(Read(reader, transfer.task, started, time.perf_counter(), transfer))
        with self._lock:
            if failure is None:
                self.queue.end(read)
            elif self.queue.fail(read):  # a guess that nobody waits for may fail unnoticed
                self._give_up(failure)
            self._lock.notify()
        return True

    def _fetch(self, read: PieceRead, staging: Bytes, due: float) -> None:
        """Put a piece in its place. The thread that brings a transfer's last piece verifies the
        whole, so no step ends well on weights that are damaged."""
        transfer, piece = read
        retile = piece.read(transfer.expert, transfer.target, staging)
        # Only `time.sleep` is precise on Windows, which rounds other timed waits up to 15.6 ms.
        while not self._cancelled and (early := due - time.perf_counter()) > 0:
            time.sleep(min(early, _NAP_SECONDS))
        if retile:
            with self._lock:
                self.queue.leave_disk(read)
                if self.queue.startable:
                    self._wake.put(True)
            retile()
        transfer.in_place.add(piece)
        if transfer.recipe.verify and len(transfer.in_place) == len(transfer.recipe.pieces):
            transfer.recipe.verify(transfer.expert, transfer.target)

    def _give_up(self, error: Exception) -> None:
        """Whatever went wrong, the workers must not wait for ever."""
        self._error = error
        self._workers.abort()


def _staging_buffers(count: int, size_bytes: int) -> list[Bytes]:
    """A buffer for each thread, for a file's rows before they are retiled. Direct reads are fastest
    into huge pages."""
    size_bytes = round_up(size_bytes, PAGE_BYTES)
    whole = allocate(
        round_up(count * size_bytes, HUGE_PAGE_BYTES), huge_pages=True, wipe_on_fork=True
    )
    return [whole[number * size_bytes :][:size_bytes] for number in range(count)]
