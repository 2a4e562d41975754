"""The folder of compiled kernels, and how the processes that share it keep out of each other's way.

Nothing here may fail: without a folder to write to, each process compiles for itself.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from cflow.host.files import cache_folder

_POLL_SECONDS = 0.01


def root() -> Path:
    return Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder() / "kernels")


def is_writable() -> bool:
    with suppress(OSError):
        root().mkdir(parents=True, exist_ok=True)
        return os.access(root(), os.W_OK)
    return False


def read(symbol: str) -> bytes | None:
    """The cached code, if it is whole. A file starts with a SHA-256 of its code, of which one
    flipped bit could crash us."""
    with suppress(OSError):
        data = (root() / f"{symbol}.kernel").read_bytes()
        if hashlib.sha256(data[32:]).digest() == data[:32]:
            return data[32:]
    return None


def write(symbol: str, code: bytes) -> None:
    with suppress(OSError):
        root().mkdir(parents=True, exist_ok=True)
        (root() / f"{symbol}.kernel").write_bytes(hashlib.sha256(code).digest() + code)


@contextmanager
def claim(symbol: str, seconds: float) -> Iterator[bool]:
    """Tell other processes that this one is compiling that kernel. If one of them has said so
    first, wait for it, and give False if it is still at work after `seconds`.

    The claim is a lock on a file, which the system lets go of when a process dies.
    """
    from filelock import FileLock, Timeout

    with ExitStack() as held:
        is_ours = True
        try:
            if is_writable():
                lock = FileLock(root() / f"{symbol}.lock")
                held.enter_context(lock.acquire(seconds, _POLL_SECONDS))
        except Timeout:
            is_ours = False
        except (OSError, NotImplementedError):  # some network file systems have no locks
            pass
        yield is_ours


class WarmUp:
    """The permit of a process that fills the cache before anybody needs it.

    Low priority would not keep it from spoiling a timing: it shares the caches, the memory bus and
    a container's quota. So any other process deletes the permit before it runs its first kernel.
    """

    is_this_process = False

    @staticmethod
    def permit() -> Path:
        return root() / "warm-up.permit"

    @classmethod
    def dismiss(cls) -> None:
        if not cls.is_this_process:
            with suppress(OSError):
                cls.permit().unlink()
