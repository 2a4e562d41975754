"""Memory that has been promised, but that the system still counts as free.

A page takes RAM only when it is first written. So an empty KV cache looks like free memory, and
whoever asks next would be given the same bytes again.
"""

import ctypes
import mmap
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from cflow.host.limits import require_memory
from cflow.host.memory import Bytes
from cflow.host.threads import fork_safe_lock
from cflow.host.units import size_text


class Holder(Protocol):
    """An object that has memory which it has not yet written to."""

    def untouched_bytes(self) -> int:
        """How much more RAM the holder will take without asking again."""


_holders: weakref.WeakSet[Holder] = weakref.WeakSet()
_lock = fork_safe_lock()


def promise(holder: Holder) -> None:
    """Reserve a holder's untouched memory, for as long as the holder exists."""
    with _lock:
        _holders.add(holder)


@dataclass(eq=False)
class _Reserve:
    size_bytes: int

    def untouched_bytes(self) -> int:
        return self.size_bytes


@contextmanager
def reserving(size_bytes: int) -> Iterator[None]:
    """Have the engines that are made meanwhile leave so many bytes to their caller."""
    promise(reserve := _Reserve(size_bytes))
    try:
        yield
    finally:
        reserve.size_bytes = 0


def promised_bytes() -> int:
    with _lock:
        return sum(holder.untouched_bytes() for holder in _holders)


def require_room(needed_bytes: int, what: str, remedy: str) -> None:
    """`require_memory` for what is kept while engines run, and so must leave them their share."""
    if promised := promised_bytes():
        remedy += f" The need includes {size_text(promised)} that open engines have yet to fill."
    require_memory(needed_bytes + promised, what, remedy)


def resident_bytes(memory: Bytes) -> int:
    """How much of what `allocate` gave is in RAM. Windows has no `mincore`, so none counts."""
    pages = np.zeros(-(-len(memory) // mmap.PAGESIZE), np.uint8)
    if sys.platform != "win32":
        # Given an array, ctypes would run Python code, and turn a Ctrl-C there into another error.
        start, out = ctypes.c_void_p(memory.ctypes.data), ctypes.c_void_p(pages.ctypes.data)
        ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(memory)), out)
    return min(int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE, len(memory))


def give_back(memory: Bytes) -> None:
    """Free the RAM behind what `allocate` gave, even if something still refers to it. Its contents
    are lost. Windows frees it only with the last reference."""
    if sys.platform != "win32":
        start, size = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(memory))
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)
