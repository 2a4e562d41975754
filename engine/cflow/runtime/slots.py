"""Which sequence's tokens the KV cache holds, and what is left to compute.

The KV cache has one slot for each of an Engine's `sequences`. The ids are the truth, and a slot is
only a cache of them: whatever it lacks is computed again, which gives the same bits. So a sequence
that loses its slot, or whose step is interrupted, loses time but never gives another answer.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from cflow.host.threads import fork_safe_lock
from cflow.quants.formats import Floats
from cflow.runtime.executor import Executor
from cflow.runtime.snapshots import Snapshot, StateCopier


@dataclass(eq=False)
class History:
    """A sequence's tokens, and how far the engine has got with them."""

    ids: list[int] = field(default_factory=list)
    cached: int = 0  # its slot, if it still has one, holds ids[:cached]
    written: int = 0  # how far any step has got in that slot, with guesses or before `truncate`
    logits: Floats | None = None  # for the token after `ids`, if they are known
    computed: int = 0  # tokens that went through the model, each time that they did
    mark: int = 0  # the position to which it is most likely to be truncated
    snapshot: Snapshot | None = None  # from near the mark, or from near an earlier one

    def extend(self, ids: list[int]) -> None:
        self.logits = None
        self.ids += ids

    def append(self, token: int) -> bool:
        """Add a sampled token. Like `Speculation.append`, this says whether it had been guessed."""
        self.logits = None
        self.ids.append(token)
        return False

    def accept(self, guess: int, logits: Floats) -> None:
        """Add a token that `Slots.look_ahead` has computed already."""
        self.extend([guess])
        self.cached = len(self.ids)
        self.logits = logits


class Slots:
    """The slots of an engine's KV cache. Call the other methods inside `with slots.turn()`."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._lock = fork_safe_lock()
        # The least recently used comes first. A history that is dropped frees its slot.
        self._slots: WeakKeyDictionary[History, int] = WeakKeyDictionary()
        self._can_rewind = executor.graph.can_rewind
        self._copier = StateCopier(executor)

    def turn(self) -> AbstractContextManager[object]:
        """One thread at a time uses the engine. This is the bare lock, because Ctrl-C could stop
        a wrapper written in Python from releasing it."""
        self._executor.crew.require_open()
        return self._lock

    def truncate(self, history: History, length: int) -> None:
        if length < len(history.ids):
            history.logits = None
            self._go_back(history, length)
            del history.ids[length:]

    def evict_all(self) -> None:
        for history in list(self._slots):
            self._evict(history)

    def logits_from(self, history: History, first: int) -> Iterator[Floats]:
        """The logits at positions `first` and later, some at a time, each valid until the next."""
        self._go_back(history, first)
        slot, end = self._claim(history), len(history.ids)
        stops = [end]
        if history.cached < history.mark < end and not self._can_rewind(end, history.mark):
            stops.insert(0, history.mark)  # a snapshot can be taken only between two steps
        for stop in stops:
            start = history.cached
            tokens = [(history.ids[position], position, slot) for position in range(start, stop)]
            self._begin_step(history, stop)
            for logits in self._executor.forward(tokens, max(first - start, 0)):
                yield self._executor.finite(logits)
            history.cached = stop
            history.computed += len(tokens)
        history.logits = logits[-1].copy()

    def next_logits(self, batch: list[History]) -> list[Floats]:
        """Each history's logits for its next token. Those that lack one token share a step."""
        stepping, tokens = [], []
        for history in batch:
            if history.logits is None:
                slot, last = self._claim(history), len(history.ids) - 1
                if history.cached == last:
                    self._begin_step(history, last + 1)
                    stepping.append(history)
                    tokens.append((history.ids[last], last, slot))
                else:
                    list(self.logits_from(history, last))
        if len(tokens) == 1:
            self._end_step(stepping[0], 1, self._executor.decode(*tokens[0]))
        elif tokens:
            for history, logits in zip(stepping, self._executor.forward_batch(tokens), strict=True):
                self._end_step(history, 1, logits)
        return [history.logits for history in batch if history.logits is not None]

    def lacks_one_token(self, history: History) -> bool:
        """Whether its next logits are one plain step away."""
        is_cached = history in self._slots and self._is_within_reach(history)
        return is_cached and history.cached == len(history.ids) - 1

    def look_ahead(self, history: History, guesses: list[int]) -> list[Floats]:
        """Compute the one token that it lacks, and in the same step the `guesses` at what follows.
        Returns the logits after each guess. The guesses lie in the slot beyond `cached`, where
        later steps overwrite them unless they are accepted."""
        slot, ids = self._claim(history), [history.ids[-1], *guesses]
        tokens = [(token, history.cached + n, slot) for n, token in enumerate(ids)]
        self._begin_step(history, history.cached + len(tokens))
        steps = map(self._executor.finite, self._executor.forward(tokens))
        first, *later = [row for rows in steps for row in rows.copy()]
        self._end_step(history, len(tokens), first)
        return later

    def _claim(self, history: History) -> int:
        """The history's own slot, or else a free one, or else the least recently used."""
        slot = self._slots.pop(history, None)
        if slot is None:
            self._start_again(history)
            owners = list(self._slots.items())
            free = set(range(self._executor.options.sequences)) - {taken for _, taken in owners}
            slot = min(free) if free else self._evict(owners[0][0])
        elif not self._is_within_reach(history):
            self._return_to_snapshot(history, slot)
        self._slots[history] = slot
        return slot

    def _evict(self, history: History) -> int:
        """Take its slot away. Its snapshot is of no use without the rest of that slot."""
        history.snapshot = None
        return self._slots.pop(history)

    def _is_within_reach(self, history: History) -> bool:
        """Whether every mixer's state can go back from where it is to `cached`."""
        return self._can_rewind(history.written, history.cached)

    def _start_again(self, history: History) -> None:
        history.snapshot = None
        history.cached = history.written = 0

    def _return_to_snapshot(self, history: History, slot: int) -> None:
        """Put the snapshot's states back, if they can reach a position that is still valid."""
        snapshot = history.snapshot
        if snapshot and self._can_rewind(snapshot.written, snapshot.cached):
            self._copier.restore(slot, snapshot.data)
            history.cached, history.written = snapshot.cached, snapshot.written
        else:
            self._start_again(history)

    def _go_back(self, history: History, position: int) -> None:
        if history.snapshot:
            history.snapshot.cached = min(history.snapshot.cached, position)
        history.cached = min(history.cached, position)

    def _begin_step(self, history: History, end: int) -> None:
        """Note how far a step will write. This comes first, because a step that is interrupted may
        have changed the state too."""
        if 0 < history.mark <= history.cached and not self._can_rewind(end, history.mark):
            self._take_snapshot(history)
        history.written = max(history.written, end)

    def _take_snapshot(self, history: History) -> None:
        """Copy the states, once for each mark. That is put off until a step is about to carry them
        out of the mark's reach, so a chat that stays within a window never needs a copy."""
        old, mark = history.snapshot, history.mark
        if old and old.mark == mark <= old.cached:
            return
        history.snapshot = None  # its buffer is overwritten now
        buffer = old.data if old else self._copier.new_buffer()
        if buffer is not None:
            self._copier.save(self._slots[history], buffer)
            history.snapshot = Snapshot(buffer, mark, history.cached, history.written)
        else:
            history.mark = 0

    def _end_step(self, history: History, count: int, logits: Floats) -> None:
        logits = self._executor.finite(logits.copy())
        history.cached = len(history.ids)
        history.computed += count
        history.logits = logits
