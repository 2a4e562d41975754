"""What is read from the disk, where to, and in which order. `reader.py` does the reading.

When a router has chosen, each of its experts is one of three things:

    a hit       it is in the cache, and nothing is read
    guessed     lookahead has read it, or has begun to
    a miss      it is read now: into the cache, or if no frame is free, into the plan's own buffer

A needed read always goes before a guess. So a guess starts only when the disk has nothing else to
do, and is read a piece at a time, which lets a needed read overtake it. A wrong guess that has not
started when the real router chooses costs nothing. The life of a guess:

    queued      in `_guesses`. It has no frame yet
    begun       it is `_guess`, the only one. It has a frame, and counts as wasted
    needed      the real router chose it too. It counts as guessed, and is read like any other
    retired     it has arrived, or was wrong and is given up

Nothing here is thread-safe: the reader calls it under one lock.
"""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import astuple, dataclass, field

import numpy as np

from cflow.host.memory import Bytes, allocate
from cflow.kernels.product import Assignment, assignment_address
from cflow.plan.plan import Arena, Fetch
from cflow.runtime.disk.expert_cache import ExpertCache, Key, frame_bytes
from cflow.runtime.program import Program
from cflow.weights.layout import Layout

HIT, MISS, GUESS, WASTED = "hit", "read", "guess", "wasted"
GUESS_PIECE_BYTES = 1 << 20
_RECORD = Assignment._fields.index("record")


@dataclass(frozen=True)
class ExpertCounts:
    """How the experts have arrived since the engine was made. A step counts each expert that it
    needs once."""

    hits: int = 0  # found in the cache
    guessed: int = 0  # lookahead had read them, or had begun to
    misses: int = 0  # read on demand
    wasted: int = 0  # reads that lookahead began for a step that did not need them

    @property
    def needed(self) -> int:
        return self.hits + self.guessed + self.misses

    @property
    def hit_rate(self) -> float:
        """The share of the needed experts that did not have to be read."""
        return self.hits / max(self.needed, 1)

    def __sub__(self, earlier: "ExpertCounts") -> "ExpertCounts":
        pairs = zip(astuple(self), astuple(earlier), strict=True)
        return ExpertCounts(*(now - before for now, before in pairs))


@dataclass
class _TaskReads:
    """One task's reads. The task is signalled when none is left."""

    program: Program
    task: int
    left: int = 1  # it starts by waiting for itself, until all its reads are queued


@dataclass(eq=False)
class Transfer:
    """A run of bytes on its way from the file to a buffer or a frame."""

    task: int  # that asked for it
    offset: int  # in the weights
    target: Bytes
    outcome: str = MISS  # a guess is WASTED until it is needed
    key: Key | None = None  # if the target is a frame of the cache
    done_bytes: int = 0
    waiting: list[_TaskReads] = field(default_factory=list)


class ReadQueue:
    """The transfers that are waiting or under way, and the memory of the expert cache."""

    def __init__(
        self, layout: Layout, cache: ExpertCache, signal: Callable[[Program, int], None]
    ) -> None:
        self._layout, self._signal = layout, signal
        self._cache = cache
        self._frame_bytes = frame_bytes(layout)
        self._frames = allocate(
            cache.frames * self._frame_bytes, huge_pages=True, wipe_on_fork=True
        )
        self._address = self._frames.ctypes.data
        self._step: tuple[Program, int] | None = None
        self._holding: list[int] = []  # the tasks whose experts are still in use
        self._needed: deque[Transfer] = deque()
        self._guesses: deque[tuple[int, Key]] = deque()  # not yet begun, each with its task
        self._guess: Transfer | None = None  # the one that has been begun, and is not yet needed
        self._guess_is_wrong = False
        self._unconfirmed: dict[Key, Transfer] = {}  # this step's guesses that nobody has needed
        self._arriving: dict[Key, Transfer] = {}  # these have a frame, but are not yet in it
        self._running: set[Transfer] = set()
        self._counts: Counter[str] = Counter()
        self.distrusted = False  # any thread may set this, to have the next step empty the cache

    @property
    def counts(self) -> ExpertCounts:
        return ExpertCounts(*(self._counts[outcome] for outcome in (HIT, GUESS, MISS, WASTED)))

    @property
    def empty_bytes(self) -> int:
        """The part of the cache that has never been filled, and so takes no RAM yet."""
        return len(self._frames) - len(self._cache.frame_of) * self._frame_bytes

    @property
    def is_reading(self) -> bool:
        return bool(self._running)

    @property
    def startable(self) -> bool:
        """Whether `begin` may have a transfer to give."""
        return bool(self._needed or ((self._guesses or self._guess) and not self._running))

    def request(self, program: Program, index: int) -> int:
        """Queue what one task of the plan asks for. Returns its number of hits."""
        if self._step != (program, program.epoch):
            self._begin_step(program)
        task, request, hits = program.plan.tasks[index], _TaskReads(program, index), 0
        assert task.fetch
        if task.fetch.assignments is None:
            self._need_runs(request, task.fetch)
        elif task.guess:
            self._queue_guesses(request, task.fetch)
        else:
            hits = self._need_experts(request, task.fetch)
        self._count_down(request)
        return hits

    def begin(self) -> tuple[Transfer, int] | None:
        """What to read next, if anything: a transfer, and how many more of its bytes."""
        if self._needed:
            transfer = self._needed.popleft()
        elif not self._running and (guess := self._guess or self._next_guess()):
            transfer = guess
        else:
            return None
        self._running.add(transfer)
        left_bytes = len(transfer.target) - transfer.done_bytes
        return transfer, left_bytes if transfer.waiting else min(left_bytes, GUESS_PIECE_BYTES)

    def end(self, transfer: Transfer, size_bytes: int) -> None:
        """Note that so many more of a transfer's bytes have arrived."""
        self._running.remove(transfer)
        transfer.done_bytes += size_bytes
        if transfer.done_bytes == len(transfer.target):
            self._retire(transfer)
            for request in transfer.waiting:
                self._count_down(request)
        elif transfer.waiting:  # a guess that has become needed meanwhile
            self._needed.appendleft(transfer)
        elif self._guess_is_wrong:
            self._retire(transfer)

    def fail(self, transfer: Transfer) -> bool:
        """Give up a transfer whose read has failed, and say whether anything was waiting for it."""
        self._running.remove(transfer)
        self._retire(transfer)
        return bool(transfer.waiting)

    def clear(self) -> None:
        """Forget a step that was cut short. No read may be under way."""
        for transfer in list(self._arriving.values()):
            self._retire(transfer)
        self._needed.clear()
        self._guesses.clear()
        self._step = None

    def close(self) -> None:
        """Give the cache's memory back, which the next engine may need. The counts remain."""
        self._frames = np.empty(0, np.uint8)
        self._cache = ExpertCache(0)
        self._guess = None
        for transfers in (self._needed, self._unconfirmed, self._arriving, self._running):
            transfers.clear()  # their targets are views of that memory

    def _begin_step(self, program: Program) -> None:
        self._step = program, program.epoch
        self._cache.release_all(but=self._guess)  # a wrong guess may outlast its step
        self._cache.advance(sum(step.tokens for step in program.steps))
        self._holding.clear()
        self._unconfirmed.clear()
        if self.distrusted:
            self.distrusted = False
            for key in self._cache.frame_of.keys() - self._arriving.keys():
                self._cache.evict(key)

    def _need_runs(self, request: _TaskReads, fetch: Fetch) -> None:
        for start in range(fetch.start, fetch.end, fetch.size_bytes):
            size_bytes = min(fetch.size_bytes, fetch.end - start)
            target = request.program.view(
                fetch.target + (start - fetch.start), size_bytes, np.uint8
            )
            self._need(request, Transfer(request.task, start, target))

    def _need_experts(self, request: _TaskReads, fetch: Fetch) -> int:
        """Point each of the router's assignments at the place where its expert is, or will be."""
        cache, table = self._cache, _assignments(request.program, fetch)
        self._release_finished(request)
        parts = list(map(Assignment._make, table.tolist()))
        keys = [(fetch.bank, part.expert) for part in parts]
        frames = [cache.use(k, part.last - part.first) for k, part in zip(keys, parts, strict=True)]
        hits = 0
        for key, frame in zip(keys, frames, strict=True):
            if frame is not None:
                cache.hold(request.task, frame)
                hits += self._found(request, key) == HIT
        if fetch.guessed_by is not None:
            self._drop_guesses(fetch.guessed_by)
        for place, (key, frame) in enumerate(zip(keys, frames, strict=True)):
            if frame is None:
                frame = self._missed(request, fetch, key, place)
            if frame is not None:
                table[place, _RECORD] = self._address + frame * self._frame_bytes
        return hits

    def _release_finished(self, request: _TaskReads) -> None:
        """Free the frames of each earlier request whose last reader this one had to wait for."""
        plan = request.program.plan
        for earlier in self._holding.copy():
            if plan.closures[request.task] >> plan.last_readers[earlier] & 1:
                self._cache.release(earlier)
                self._holding.remove(earlier)
        self._holding.append(request.task)

    def _found(self, request: _TaskReads, key: Key) -> str:
        """Count an expert that has a frame, and wait for it if it is still on its way there."""
        outcome = HIT
        if guess := self._unconfirmed.pop(key, None):
            guess.outcome = outcome = GUESS
            self._counts[WASTED] -= 1
        self._counts[outcome] += 1
        if transfer := self._arriving.get(key):
            request.left += 1
            transfer.waiting.append(request)
            if transfer is self._guess:
                self._guess = None
                if transfer not in self._running:
                    self._needed.append(transfer)
        return outcome

    def _missed(self, request: _TaskReads, fetch: Fetch, key: Key, place: int) -> int | None:
        """Queue the expert's read. Returns its frame, if it gets one."""
        self._counts[MISS] += 1
        self._unconfirmed.pop(key, None)  # a guess at it was dropped or has failed
        if (frame := self._cache.admit(key)) is not None:
            self._cache.hold(request.task, frame)
            self._need(request, self._into_frame(request.task, key, frame, MISS))
            return frame
        start = fetch.target.offset + place * fetch.size_bytes
        target = request.program.arenas[Arena.DISK_BUFFERS][start : start + fetch.size_bytes]
        offset = self._layout.banks[fetch.bank].offsets[key[1]]
        self._need(request, Transfer(request.task, offset, target))
        return None

    def _need(self, request: _TaskReads, transfer: Transfer) -> None:
        request.left += 1
        transfer.waiting.append(request)
        self._needed.append(transfer)

    def _queue_guesses(self, request: _TaskReads, fetch: Fetch) -> None:
        """Queue a router's guesses, the likeliest first. Those that are in the cache are kept
        there."""
        for part in map(Assignment._make, _assignments(request.program, fetch).tolist()):
            key = fetch.bank, part.expert
            if (frame := self._cache.frame_of.get(key)) is None:
                self._guesses.append((request.task, key))
            else:
                self._cache.hold((GUESS, request.task), frame)

    def _next_guess(self) -> Transfer | None:
        while self._guesses:
            task, key = self._guesses[0]
            if key in self._cache.frame_of:
                self._guesses.popleft()
                continue
            if (frame := self._cache.admit(key)) is None:
                return None
            self._guesses.popleft()
            self._cache.hold((GUESS, task), frame)
            self._guess = self._unconfirmed[key] = self._into_frame(task, key, frame, WASTED)
            self._guess_is_wrong = False
            self._counts[WASTED] += 1
            return self._guess
        return None

    def _drop_guesses(self, task: int) -> None:
        """Drop what is left of a task's guesses. The real router has chosen, so they are wrong."""
        self._cache.release((GUESS, task))
        self._guesses = deque(guess for guess in self._guesses if guess[0] != task)
        if self._guess and self._guess.task == task:
            self._guess_is_wrong = True
            if self._guess not in self._running:
                self._retire(self._guess)

    def _into_frame(self, task: int, key: Key, frame: int, outcome: str) -> Transfer:
        bank = self._layout.banks[key[0]]
        target = self._frames[frame * self._frame_bytes :][: bank.record_bytes]
        self._arriving[key] = transfer = Transfer(task, bank.offsets[key[1]], target, outcome, key)
        self._cache.hold(transfer, frame)
        return transfer

    def _retire(self, transfer: Transfer) -> None:
        """Stop reading a transfer. If it is not whole, its frame holds no expert."""
        if transfer is self._guess:
            self._guess = None
        if transfer.key:
            del self._arriving[transfer.key]
            self._cache.release(transfer)
            if transfer.done_bytes < len(transfer.target):
                self._cache.evict(transfer.key)

    def _count_down(self, request: _TaskReads) -> None:
        request.left -= 1
        if not request.left:
            self._signal(request.program, request.task)


def _assignments(program: Program, fetch: Fetch) -> np.ndarray:
    """The distinct experts that a router chose, as [expert, the fields of an Assignment]."""
    assert fetch.assignments
    count, fields = int(program.view(fetch.assignments, 1, np.int64)[0]), len(Assignment._fields)
    return program.view(assignment_address(fetch.assignments, 0), count * fields, np.int64).reshape(
        -1, fields
    )
