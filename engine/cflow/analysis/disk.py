"""The cost model's disk: one device, on which a needed read always goes before a guess.

A request passes two stages, and each serves one request at a time. First the reader's threads take
it in, which costs the latency, and start its reads one by one. Then the device delivers the bytes.
The stages overlap, except that the threads fall behind when the workers leave them no core.

It plays an average token, so a number of reads need not be whole. Of the n experts that a layer
needs, a share h is in the expert cache. Lookahead guesses the other (1 - h) n, and the disk reads
those guesses one at a time while it has nothing else to do. If it gets through d of them, and a
share g of the guesses is right, then (1 - h) n - g d experts are left to be read on demand.
"""

from dataclasses import dataclass

from cflow.analysis.beliefs import HitRates
from cflow.host.machine import Speeds
from cflow.plan.plan import Fetch
from cflow.runtime.disk.pieces import PIECE_BYTES


def distinct_experts(experts: float, top_k: float, tokens: int) -> float:
    """How many experts a step of so many tokens needs on average, if each chooses at random."""
    return float(experts * (1 - (1 - top_k / experts) ** tokens))


@dataclass
class _Guesses:
    """The reads that lookahead has asked for, for one node."""

    asked_at: float
    size_bytes: int  # of each
    count: float
    read: float = 0.0


class Disk:
    """One disk and its reader, which keep the times until which they are busy."""

    def __init__(
        self, speeds: Speeds, cap_gb_per_second: float | None, rates: HitRates, *, spare_core: bool
    ) -> None:
        self.speeds, self.cap, self.rates = speeds, cap_gb_per_second, rates
        self.spare_core = spare_core
        self.bytes_read = 0.0
        self._threads_free_at = self._free_at = 0.0
        self._guesses: dict[str, _Guesses] = {}  # by node, the oldest first

    def read_weights(self, now: float, fetch: Fetch) -> float:
        """The time at which the weights of a block without experts have arrived."""
        self._read_guesses(now)
        return self._read(now, fetch.count, fetch.end - fetch.start)

    def read_experts(self, now: float, node: str, experts: float, size_bytes: int) -> float:
        """The time at which so many experts, which a router has just chosen, are all in RAM."""
        self._read_guesses(now)
        missing = experts * (1 - self.rates.hit_rate)
        if guesses := self._guesses.pop(node, None):  # those that were not begun are dropped
            missing -= min(missing, guesses.read * self.rates.guess_rate)
        return self._read(now, missing, missing * size_bytes)

    def guess(self, now: float, node: str, experts: float, size_bytes: int) -> None:
        asked_at = self._take_in(now)
        self._guesses[node] = _Guesses(asked_at, size_bytes, experts * (1 - self.rates.hit_rate))

    def _take_in(self, now: float) -> float:
        """The time at which a request is taken in. Even a hit takes the latency, because a reader
        thread has to wake and look it up."""
        self._threads_free_at = max(self._threads_free_at, now) + self.speeds.disk_latency_seconds
        return self._threads_free_at

    def _read(self, now: float, reads: float, size_bytes: float) -> float:
        asked_at = self._take_in(now)
        self._threads_free_at += reads * self.speeds.disk_read_seconds
        self._free_at = max(self._free_at, asked_at) + self._seconds(reads, size_bytes)
        if not self.spare_core:
            self._threads_free_at = self._free_at
        self.bytes_read += size_bytes
        return self._free_at

    def _read_guesses(self, until: float) -> None:
        """Fill the disk's idle time. A guess is read in pieces. The piece that is under way at
        the end cannot be called back, and goes on for half its length on average."""
        for guesses in self._guesses.values():
            begin = max(self._free_at, guesses.asked_at)
            if begin < until and guesses.read < guesses.count:
                each = self._seconds(1, guesses.size_bytes)
                piece = min(PIECE_BYTES / guesses.size_bytes, 1)
                reads = min(guesses.count - guesses.read, (until - begin) / each + piece / 2)
                guesses.read += reads
                self.bytes_read += reads * guesses.size_bytes
                self._free_at = begin + reads * each

    def _seconds(self, reads: float, size_bytes: float) -> float:
        """The time for so many reads, of `size_bytes` in all.

        One read is started while another's bytes arrive, so the slower of the two sets the pace.
        An emulated cap only holds back a read that the real disk has finished too soon.
        """
        starting = reads * self.speeds.disk_read_seconds
        arriving = size_bytes / (1e9 * self.speeds.disk_gb_per_second)
        real = max(starting, arriving) + min(starting, arriving) / max(reads, 1)
        return max(real, size_bytes / (1e9 * self.cap)) if self.cap else real
