"""A file that a model keeps open, because its weights are read only when they are needed."""

import io
import mmap
import os
import sys
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cflow.errors import CflowError
from cflow.host.files import cache_folder
from cflow.host.limits import require_memory
from cflow.host.memory import PAGE_BYTES, Bytes, prefer_huge_pages

SMALL_FILE_BYTES = 128_000_000  # reading all of a larger file would take a noticeable time
_CHUNK_BYTES = 4 << 20
_SAMPLES = 512


class Span(NamedTuple):
    """A run of a file's bytes, and the CRC-32 that it should have."""

    start: int
    size_bytes: int
    checksum: int


class OpenFile:
    """Any thread, engine or forked process may read at once, since each read names its offset.

    If another file takes this one's name, reads still come from this one. If it is changed in
    place, `check` notices.
    """

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        """Given a `descriptor`, this takes it over, and `path` only appears in messages."""
        self.path = path
        self._real_path = path.resolve()
        with self._explained():
            self._raw = io.FileIO(_open_for_reading(path) if descriptor is None else descriptor)
        weakref.finalize(self, self._raw.close)
        self._position_lock = threading.Lock()
        self.size_bytes = os.fstat(self.fileno()).st_size
        self._stamp = self._current_stamp()
        self.spans: list[Span] = []  # what `check` knows the contents by

    def fileno(self) -> int:
        return self._raw.fileno()

    def close(self) -> None:
        self._raw.close()

    def read(self, offset: int, size_bytes: int) -> Bytes:
        """Bytes that are as they were when the file was opened."""
        data = np.empty(size_bytes, np.uint8)
        with self._explained():
            self.read_into(data, offset)
        self.check()
        return data

    def read_into(self, target: Bytes, offset: int) -> None:
        """Fill `target`, or raise OSError. This does not `check`."""
        view = target.data
        while view:
            count = self._read_some(view, offset)
            if not count:
                raise OSError("the file has become shorter since it was opened")
            view = view[count:]
            offset += count

    def _read_some(self, view: memoryview, offset: int) -> int:
        # A descriptor's position is shared with its duplicates and with forked processes, so a
        # seek and then a read could get someone else's bytes.
        if hasattr(os, "preadv"):
            return os.preadv(self.fileno(), [view], offset)
        if hasattr(os, "pread"):  # older macOS
            data = os.pread(self.fileno(), min(len(view), _CHUNK_BYTES), offset)
            view[: len(data)] = data
            return len(data)
        with self._position_lock:  # Windows has no fork, so every reader comes through this lock
            self._raw.seek(offset)
            return self._raw.readinto(view)

    def mapped(self, offset: int, size_bytes: int) -> Bytes:
        """Bytes without a copy. `check` before each use: touching a page that has been cut off
        the file kills the process with SIGBUS."""
        with self._explained():
            mapping = mmap.mmap(self.fileno(), 0, access=mmap.ACCESS_READ)
        self.check()
        prefer_huge_pages(mapping)
        return np.frombuffer(mapping, np.uint8, size_bytes, offset)

    def checksum(self, start: int, size_bytes: int) -> int:
        buffer = np.empty(min(size_bytes, _CHUNK_BYTES), np.uint8)
        checksum = 0
        with self._explained():
            for done in range(0, size_bytes, _CHUNK_BYTES):
                chunk = buffer[: size_bytes - done]
                self.read_into(chunk, start + done)
                checksum = zlib.crc32(chunk.data, checksum)
        return checksum

    def is_intact(self, span: Span) -> bool:
        return self.checksum(span.start, span.size_bytes) == span.checksum

    def take_fingerprint(self) -> None:
        """For a file with no checksums of its own: all of a small one, or pages of a large one."""
        if self.size_bytes <= SMALL_FILE_BYTES:
            places = [(0, self.size_bytes)]
        else:
            last = self.size_bytes - PAGE_BYTES
            places = [(last * n // _SAMPLES, PAGE_BYTES) for n in range(_SAMPLES + 1)]
        self.spans = [Span(start, size, self.checksum(start, size)) for start, size in places]

    def check(self) -> None:
        """Raise if the contents have changed. It takes one system call, unless the file's times
        have moved: then the checksums tell a write from a mere `touch`."""
        stamp = self._current_stamp()
        if stamp == self._stamp:
            return
        size_bytes = stamp[0]
        if size_bytes != self.size_bytes or not all(map(self.is_intact, self.spans)):
            change = "become shorter" if size_bytes < self.size_bytes else "been overwritten"
            raise CflowError(
                f"{self.path} has {change} since the model was loaded from it. Load it again."
            )
        self._stamp = stamp

    def has_its_name(self) -> bool:
        """Whether the path still leads to this very file."""
        try:
            return os.path.samestat(self._real_path.stat(), os.fstat(self.fileno()))
        except OSError:
            return False

    def _current_stamp(self) -> tuple[int, ...]:
        try:
            status = os.fstat(self.fileno())
        except OSError as error:
            raise self._unreadable(error) from error
        # The ctime reveals a writer that puts the old mtime back. But it also moves at every
        # rename, which should not make us read a large file again.
        ctime = status.st_ctime_ns if status.st_size <= SMALL_FILE_BYTES else 0
        return status.st_size, status.st_ino, status.st_mtime_ns, ctime

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._unreadable(error) from error

    def _unreadable(self, error: OSError) -> CflowError:
        return CflowError(
            f"Cannot read {self.path}: {error.strerror or error}. Check it, and load it again."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the file's name, or its bytes if the name no longer leads to it."""
        self.check()
        known = {"size_bytes": self.size_bytes, "spans": self.spans, "_stamp": self._stamp}
        if self.has_its_name():
            return OpenFile, (self._real_path,), known
        require_memory(2 * self.size_bytes, "Pickling this model", "Save it, and load that file.")
        return _temporary_copy, (self.path, self.read(0, self.size_bytes)), known

    def __setstate__(self, known: dict[str, Any]) -> None:
        vars(self).update(known)
        self.check()


def _temporary_copy(path: Path, contents: Bytes) -> OpenFile:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(contents.data)
            file.flush()
            return OpenFile(path, os.dup(file.fileno()))
    except OSError as error:
        raise CflowError(
            f"Cannot write the model to {folder}: {error.strerror}. Set CFLOW_CACHE to a folder "
            "with room."
        ) from error


def _open_for_reading(path: Path) -> int:
    if sys.platform == "win32":
        import ctypes
        import msvcrt
        from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID

        # Python's own `open` leaves out FILE_SHARE_DELETE, and then nobody can rename the file.
        create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
        create_file.argtypes = LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE
        create_file.restype = HANDLE
        generic_read, share_everything, open_existing = 0x80000000, 0b111, 3
        handle = create_file(
            str(path), generic_read, share_everything, None, open_existing, 0, None
        )
        if handle == HANDLE(-1).value:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)
    return os.open(path, os.O_RDONLY)
