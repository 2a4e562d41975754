"""Memory for compiled code to read by address."""

import gc
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

from cflow.errors import CflowError
from cflow.host.units import size_text

Bytes = NDArray[np.uint8]
LINE_BYTES = 64
PAGE_BYTES = 4096  # the alignment of direct I/O and of our files, whatever the system's page is
HUGE_PAGE_BYTES = 2 << 20
_MADV_WIPEONFORK, _MAP_NORESERVE = 18, 0x4000  # Linux's numbers, which `mmap` has no names for


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def allocate(
    size_bytes: int, *, huge_pages: bool = False, wipe_on_fork: bool = False, sparse: bool = False
) -> Bytes:
    """Zeroed, page-aligned bytes that cost nothing until touched, and go back when dropped.

    With `wipe_on_fork`, a forked child gets zeros. Buffers for direct I/O need that: if their pages
    became copy-on-write during a read, the parent could lose what the disk delivers.
    A `sparse` range will be touched only here and there, so it may be larger than the RAM.
    """
    huge_pages = huge_pages and size_bytes >= HUGE_PAGE_BYTES
    alignment = HUGE_PAGE_BYTES if huge_pages else PAGE_BYTES
    mapped_bytes = round_up(size_bytes, alignment) + alignment  # the last page is a whole one too
    try:
        if sys.platform == "win32":
            mapping = mmap.mmap(-1, mapped_bytes)
        else:
            unreserved = _MAP_NORESERVE if sparse and sys.platform == "linux" else 0
            mapping = mmap.mmap(-1, mapped_bytes, flags=mmap.MAP_PRIVATE | unreserved)
    except (OSError, OverflowError) as error:
        raise CflowError(
            f"The system refused {size_text(size_bytes)} of memory. Choose a smaller model or "
            "context, or close other programs."
        ) from error
    if huge_pages:
        _prefer_huge_pages(mapping)
    if wipe_on_fork and sys.platform == "linux":
        with suppress(OSError):
            mapping.madvise(_MADV_WIPEONFORK)
    whole = np.frombuffer(mapping, np.uint8)
    start = -whole.ctypes.data % alignment
    return whole[start : start + size_bytes]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turn the garbage collector off, for work that makes very many small objects and keeps them.
    The collector would spend a tenth of the time going through them."""
    collects = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if collects:
            gc.enable()


def _prefer_huge_pages(mapping: mmap.mmap) -> None:
    """Ask for 2 MB pages. With 4 KB pages, streaming weights costs a page-table walk every 64 cache
    lines."""
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        with suppress(OSError):
            mapping.madvise(advice)
