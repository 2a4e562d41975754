"""What is read from the disk, where to, and in which order. `reader.py` does the reading.

When a router has chosen, each of its experts is one of three things:

    a hit       it is in the cache, and nothing is read
    guessed     lookahead has read it, or has begun to
    a miss      it is read now: into the cache, or if no frame is free, into the plan's own buffer

An expert comes in pieces (see `pieces.py`). Those of the experts' first matrices are read first, so
the workers can multiply by them while the last matrix is on its way.

A needed read always goes before a guess. So a guess is read only when the disk has nothing else to
do, and one piece at a time, which lets a needed read overtake it. A wrong guess that has not
started when the real router chooses costs nothing. The life of a guess:

    queued      in `_guesses`. It has no frame yet
    begun       it has a frame, and counts as wasted. It is `_guess` until its last piece is begun
    needed      the real router chose it too. It counts as guessed, and is read like any other
    retired     it has arrived, or was wrong and is given up

Nothing here is thread-safe: the reader calls it under one lock.
"""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from cflow.host.memory import Bytes, allocate
from cflow.kernels.product import Assignment, assignment_address
from cflow.plan.plan import Arena, Fetch
from cflow.runtime.disk.disk_weights import DiskWeights
from cflow.runtime.disk.expert_cache import ExpertCache, frame_bytes
from cflow.runtime.disk.pieces import Piece, Recipe
from cflow.runtime.disk.policies import Key
from cflow.runtime.program import Program

HIT, MISS, GUESS, WASTED = "hit", "read", "guess", "wasted"
# A step of so many tokens needs most of a layer's experts. Its guesses are seldom wrong, so as many
# pieces are read at a time as there are threads.
_MANY_TOKENS = 32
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
class _Countdown:
    """The pieces that one task waits for. The task is signalled when none is left."""

    program: Program
    task: int
    left: int = 1  # it starts by waiting for itself, until all its pieces are queued


class Transfer:
    """An expert or a block on its way from the disk to a buffer or a frame."""

    def __init__(self, task: int, recipe: Recipe, expert: int | None, target: Bytes) -> None:
        self.task = task  # that asked for it
        self.recipe, self.expert, self.target = recipe, expert, target[: recipe.size_bytes]
        self.outcome = MISS  # a guess is WASTED until it is needed
        self.key: Key | None = None  # if the target is a frame of the cache
        self.is_needed = False
        self.unasked = list(recipe.pieces)  # neither begun, nor queued as needed
        self.missing: dict[Piece, list[_Countdown]] = {piece: [] for piece in recipe.pieces}
        self.in_place: set[Piece] = set()  # the reader threads add to this without the lock


class PieceRead(NamedTuple):
    """One piece of a transfer, which is one reader thread's work."""

    transfer: Transfer
    piece: Piece


class ReadQueue:
    """The transfers that are waiting or under way, and the memory of the expert cache."""

    def __init__(
        self, weights: DiskWeights, cache: ExpertCache, signal: Callable[[Program, int], None]
    ) -> None:
        self._weights, self._signal = weights, signal
        self._cache = cache
        self._frame_bytes = frame_bytes(weights.layout)
        self._frames = allocate(
            cache.frames * self._frame_bytes, huge_pages=True, wipe_on_fork=True
        )
        self._address = self._frames.ctypes.data
        self._step: tuple[Program, int] | None = None
        self._guesses_are_safe = False
        self._holding: list[int] = []  # the tasks whose experts are still in use
        self._needed: deque[PieceRead] = deque()
        self._guesses: deque[tuple[int, Key]] = deque()  # not yet begun, each with its task
        self._guess: Transfer | None = None  # the one whose next piece an idle disk reads
        self._unconfirmed: dict[Key, Transfer] = {}  # this step's guesses that nobody has needed
        self._arriving: dict[Key, Transfer] = {}  # these have a frame, but are not yet in it
        self._running: set[PieceRead] = set()
        self._at_disk: set[PieceRead] = set()  # those of them that are not just being retiled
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
        """Whether `begin` may have a piece to give."""
        return bool(self._needed or ((self._guesses or self._guess) and self._may_guess()))

    def request(self, program: Program, index: int) -> int:
        """Queue what one task of the plan asks for. Returns its number of hits."""
        if self._step != (program, program.epoch):
            self._begin_step(program)
        task = program.plan.tasks[index]
        assert task.fetch
        fetch, hits = task.fetch, 0
        early, late, transfers = _Countdown(program, index), None, []
        if fetch.assignments is None:
            recipe = self._weights.block_recipe(fetch)
            target = program.view(fetch.target, recipe.size_bytes, np.uint8)
            transfers = [Transfer(index, recipe, None, target)]
        elif task.guess:
            self._queue_guesses(program, index, fetch)
        else:
            transfers, hits = self._place_experts(program, index, fetch)
            late = _Countdown(program, program.plan.expert_readers[index][0])
        self._need(transfers, early, is_late=False)
        if late:
            self._need(transfers, late, is_late=True)
        return hits

    def begin(self) -> PieceRead | None:
        """What to read next, if anything."""
        if self._needed:
            read = self._needed.popleft()
        elif self._may_guess() and (guess := self._guess or self._next_guess()):
            read = PieceRead(guess, guess.unasked.pop(0))
            self._guess = guess if guess.unasked else None
        else:
            return None
        self._running.add(read)
        self._at_disk.add(read)
        return read

    def leave_disk(self, read: PieceRead) -> None:
        """Note that the disk is done with a piece, though that is not yet in its place."""
        self._at_disk.discard(read)

    def end(self, read: PieceRead) -> None:
        """Note that a piece is in its place."""
        for countdown in read.transfer.missing.pop(read.piece):
            self._count_down(countdown)
        self._stop(read)

    def fail(self, read: PieceRead) -> bool:
        """Note that a piece could not be read, and say whether anything was waiting for it."""
        transfer = read.transfer
        transfer.unasked.append(read.piece)  # a guess is tried again if it becomes needed
        if transfer is self._guess:
            self._guess = None
        self._stop(read)
        return transfer.is_needed

    def clear(self) -> None:
        """Forget a step that was cut short. No read may be under way."""
        for transfer in list(self._arriving.values()):
            self._retire(transfer)
        self._needed.clear()
        self._guesses.clear()
        self._step = self._guess = None

    def close(self) -> None:
        """Give the cache's memory back, which the next engine may need. The counts remain."""
        self._frames = np.empty(0, np.uint8)
        self._cache = ExpertCache(0)
        self._guess = None
        for transfers in (self._needed, self._unconfirmed, self._arriving):
            transfers.clear()  # their targets are views of that memory

    def _begin_step(self, program: Program) -> None:
        self._step = program, program.epoch
        tokens = sum(step.tokens for step in program.steps)
        self._guesses_are_safe = tokens >= _MANY_TOKENS
        self._cache.release_all()
        for key, transfer in self._arriving.items():  # a wrong guess may outlast its step
            self._cache.hold(transfer, self._cache.frame_of[key])
        self._cache.advance(tokens)
        self._holding.clear()
        self._unconfirmed.clear()
        if self.distrusted:
            self.distrusted = False
            for key in self._cache.frame_of.keys() - self._arriving.keys():
                self._cache.evict(key)

    def _place_experts(
        self, program: Program, task: int, fetch: Fetch
    ) -> tuple[list[Transfer], int]:
        """Point each of the router's assignments at the place where its expert is, or will be.
        Returns the transfers of those that are not there yet, and the number of hits."""
        cache, table = self._cache, _assignments(program, fetch)
        self._release_finished(program, task)
        parts = list(map(Assignment._make, table.tolist()))
        keys = [(fetch.bank, part.expert) for part in parts]
        frames = [cache.use(k, part.last - part.first) for k, part in zip(keys, parts, strict=True)]
        transfers, hits = [], 0
        for key, frame in zip(keys, frames, strict=True):
            if frame is not None:
                cache.hold(task, frame)
                hits += self._count_found(key) == HIT
                if transfer := self._arriving.get(key):
                    transfer.is_needed = True
                    transfers.append(transfer)
        if fetch.guessed_by is not None:
            self._drop_guesses(fetch.guessed_by)
        for place, (key, frame) in enumerate(zip(keys, frames, strict=True)):
            if frame is None:
                self._counts[MISS] += 1
                self._unconfirmed.pop(key, None)  # a guess at it was dropped or has failed
                if (frame := cache.admit(key)) is None:
                    start = fetch.target.offset + place * fetch.size_bytes
                    buffer = program.arenas[Arena.DISK_BUFFERS][start:]
                    transfers.append(self._transfer(task, key, buffer))
                    continue
                cache.hold(task, frame)
                transfers.append(self._into_frame(task, key, frame))
            table[place, _RECORD] = self._address + frame * self._frame_bytes
        return transfers, hits

    def _release_finished(self, program: Program, task: int) -> None:
        """Free the frames of each earlier request whose last reader this one had to wait for."""
        plan = program.plan
        for earlier in self._holding.copy():
            if plan.closures[task] >> plan.expert_readers[earlier][-1] & 1:
                self._cache.release(earlier)
                self._holding.remove(earlier)
        self._holding.append(task)

    def _count_found(self, key: Key) -> str:
        outcome = HIT
        if guess := self._unconfirmed.pop(key, None):
            guess.outcome = outcome = GUESS
            self._counts[WASTED] -= 1
        self._counts[outcome] += 1
        return outcome

    def _need(self, transfers: list[Transfer], countdown: _Countdown, *, is_late: bool) -> None:
        """Make a task wait for the transfers' early pieces or for their late ones."""
        for transfer in transfers:
            transfer.is_needed = True
            if transfer is self._guess:
                self._guess = None
            for piece, waiting in transfer.missing.items():
                if piece.is_late == is_late:
                    waiting.append(countdown)
                    countdown.left += 1
                    if piece in transfer.unasked:
                        transfer.unasked.remove(piece)
                        self._needed.append(PieceRead(transfer, piece))
        self._count_down(countdown)

    def _may_guess(self) -> bool:
        return self._guesses_are_safe or not self._at_disk

    def _queue_guesses(self, program: Program, task: int, fetch: Fetch) -> None:
        """Queue a router's guesses, the likeliest first. Those that are in the cache are kept
        there."""
        for part in map(Assignment._make, _assignments(program, fetch).tolist()):
            key = fetch.bank, part.expert
            if (frame := self._cache.frame_of.get(key)) is None:
                self._guesses.append((task, key))
            else:
                self._cache.hold((GUESS, task), frame)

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
            self._unconfirmed[key] = guess = self._into_frame(task, key, frame)
            guess.outcome = WASTED
            self._counts[WASTED] += 1
            return guess
        return None

    def _drop_guesses(self, task: int) -> None:
        """Drop what is left of a task's guesses. The real router has chosen, so they are wrong."""
        self._cache.release((GUESS, task))
        self._guesses = deque(guess for guess in self._guesses if guess[0] != task)
        if (guess := self._guess) and guess.task == task:
            self._guess = None
            self._retire_if_over(guess)

    def _transfer(self, task: int, key: Key, target: Bytes) -> Transfer:
        bank, expert = key
        return Transfer(task, self._weights.recipes[bank], expert, target)

    def _into_frame(self, task: int, key: Key, frame: int) -> Transfer:
        transfer = self._transfer(task, key, self._frames[frame * self._frame_bytes :])
        self._arriving[key], transfer.key = transfer, key
        self._cache.hold(transfer, frame)
        return transfer

    def _stop(self, read: PieceRead) -> None:
        self._running.remove(read)
        self._at_disk.discard(read)
        self._retire_if_over(read.transfer)

    def _retire_if_over(self, transfer: Transfer) -> None:
        """Retire a transfer that is whole, or that nobody wants and no thread is writing to."""
        is_wanted = transfer.is_needed or transfer is self._guess
        if not transfer.missing or not (
            is_wanted or any(read.transfer is transfer for read in self._running)
        ):
            self._retire(transfer)

    def _retire(self, transfer: Transfer) -> None:
        """Stop reading a transfer. If it is not whole, its frame holds no expert."""
        if transfer.key:
            del self._arriving[transfer.key]
            self._cache.release(transfer)
            if transfer.missing:
                self._cache.evict(transfer.key)

    def _count_down(self, countdown: _Countdown) -> None:
        countdown.left -= 1
        if not countdown.left:
            self._signal(countdown.program, countdown.task)


def _assignments(program: Program, fetch: Fetch) -> np.ndarray:
    """The distinct experts that a router chose, as [expert, the fields of an Assignment]."""
    assert fetch.assignments
    count, fields = int(program.view(fetch.assignments, 1, np.int64)[0]), len(Assignment._fields)
    return program.view(assignment_address(fetch.assignments, 0), count * fields, np.int64).reshape(
        -1, fields
    )
