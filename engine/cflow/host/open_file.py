"""A file that a model keeps open, because its weights are read only when they are needed."""

import io
import os
import sys
import tempfile
import threading
import weakref
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from cflow.errors import CflowError, require
from cflow.host.files import cache_folder, read_bytes
from cflow.host.limits import require_memory
from cflow.host.memory import Bytes

SMALL_FILE_BYTES = 128_000_000  # reading all of a larger file would take a noticeable time
_CHUNK_BYTES = 4 << 20


class CheckedSpan(NamedTuple):
    """A run of a file's bytes, and the CRC-32 that it should have."""

    start: int
    size_bytes: int
    checksum: int


class _Stamp(NamedTuple):
    """What the system says of a file. Every write changes it."""

    size_bytes: int
    inode: int
    modified_ns: int
    changed_ns: int  # this reveals a writer that puts the old time of modification back
    links_and_rights: tuple[int, ...]


class OpenFile:
    """An open file that notices when its contents change. Any thread, engine or forked process may
    read at once, since each read names its offset.

    If another file takes this one's name, reads still come from this one. If it is changed in
    place, `check` notices. The file is never mapped, because touching a page that has been cut off
    a mapped file kills the process with SIGBUS.
    """

    remedy = "Get a fresh copy."  # for a wrong checksum

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        """Open `path`. A `descriptor` is taken over instead, and then `path` only appears in
        messages."""
        self.path = path
        self._real_path = path.resolve()
        if descriptor is None:
            read_bytes(path, 64)  # a missing file and a Git LFS pointer each get their own message
        with self._explained():
            self._raw = io.FileIO(_open_for_reading(path) if descriptor is None else descriptor)
        weakref.finalize(self, self._raw.close)
        self._position_lock = threading.Lock()
        self._stamp = self._current_stamp()
        self.size_bytes = self._stamp.size_bytes
        self.spans: list[CheckedSpan] = []  # the checksums that are known, in the file's order
        self._verified: set[CheckedSpan] = set()

    def fileno(self) -> int:
        return self._raw.fileno()

    def close(self) -> None:
        self._raw.close()

    def read(self, offset: int, size_bytes: int) -> Bytes:
        data = np.empty(size_bytes, np.uint8)
        self.fill(data, offset)
        return data

    def fill(self, target: Bytes, offset: int) -> None:
        """Read bytes that are as they were when the file was opened, and as its checksums say."""
        with self._explained():
            self.read_into(target, offset)
        self.check()
        self.verify(target, offset)

    def read_into(self, target: Bytes, offset: int, spare_bytes: int = 0) -> None:
        """Fill `target`, except perhaps its last `spare_bytes`, or raise OSError. This does not
        `check` or `verify`."""
        view = target.data
        while len(view) > spare_bytes:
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

    def verify(self, data: Bytes, offset: int) -> None:
        """Raise if `data`, which was just read from `offset`, is damaged. Each span is verified
        only once. One that reaches beyond `data` has to be read again, whole."""
        start_of = attrgetter("start")
        first = max(bisect_right(self.spans, offset, key=start_of) - 1, 0)
        for span in self.spans[first : bisect_left(self.spans, offset + len(data), key=start_of)]:
            if span not in self._verified:
                start, end = span.start - offset, span.start - offset + span.size_bytes
                is_inside = start >= 0 and end <= len(data)
                if is_inside and zlib.crc32(data[start:end].data) == span.checksum:
                    self._verified.add(span)
                else:
                    self.verify_span(span)
                    require(not is_inside, f"{self.path} gave other bytes when it was read again.")

    def verify_span(self, span: CheckedSpan) -> None:
        require(
            self.is_intact(span),
            f"{self.path} is corrupt: the checksum of its weights from byte {span.start:,} to "
            f"{span.start + span.size_bytes:,} is wrong. {self.remedy}",
        )
        self._verified.add(span)

    def checksum(self, start: int, size_bytes: int) -> int:
        buffer = np.empty(min(size_bytes, _CHUNK_BYTES), np.uint8)
        checksum = 0
        with self._explained():
            for done in range(0, size_bytes, _CHUNK_BYTES):
                chunk = buffer[: size_bytes - done]
                self.read_into(chunk, start + done)
                checksum = zlib.crc32(chunk.data, checksum)
        return checksum

    def is_intact(self, span: CheckedSpan) -> bool:
        return self.checksum(span.start, span.size_bytes) == span.checksum

    def take_fingerprint(self) -> None:
        """Give a small file that has no checksums one, so that a mere `touch` can be forgiven."""
        if self.size_bytes <= SMALL_FILE_BYTES:
            self.spans = [CheckedSpan(0, self.size_bytes, self.checksum(0, self.size_bytes))]
            self._verified = set(self.spans)

    def check(self) -> None:
        """Raise if the contents may have changed. It takes one system call, unless the file's times
        have moved. Then only its checksums, if it has any, can show that it is still the same."""
        stamp = self._current_stamp()
        if stamp == self._stamp:
            return
        if stamp.size_bytes != self.size_bytes:
            change = "become shorter" if stamp.size_bytes < self.size_bytes else "been overwritten"
        elif self._was_only_renamed(stamp) or (self.spans and all(map(self.is_intact, self.spans))):
            self._stamp = stamp
            return
        else:
            change = "been overwritten" if self.spans else "been overwritten or touched"
        raise CflowError(
            f"{self.path} has {change} since the model was loaded from it. Load it again."
        )

    def _was_only_renamed(self, now: _Stamp) -> bool:
        """Whether the file was only renamed, deleted, linked or given other permissions. All these
        move the time of change."""
        before = self._stamp
        return (now.inode, now.modified_ns) == (before.inode, before.modified_ns) and (
            now.links_and_rights != before.links_and_rights or not self.has_its_name()
        )

    def version(self) -> tuple[int, ...]:
        """Numbers that tell these contents from any others that the file has had or will have."""
        self.check()
        now = self._stamp
        return now.size_bytes, now.inode, now.modified_ns, now.changed_ns

    def has_its_name(self) -> bool:
        return self.is_at(self._real_path)

    def is_at(self, path: Path) -> bool:
        """Whether `path` leads to this very file."""
        try:
            return os.path.samestat(path.stat(), os.fstat(self.fileno()))
        except OSError:
            return False

    def _current_stamp(self) -> _Stamp:
        try:
            status = os.fstat(self.fileno())
        except OSError as error:
            raise self._unreadable(error) from error
        rights = status.st_nlink, status.st_mode, status.st_uid, status.st_gid
        return _Stamp(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns, rights)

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
        """What a pickle holds: the file's name, or its bytes if the name no longer leads to it."""
        self.check()
        known = {"size_bytes": self.size_bytes, "spans": self.spans}
        if self.has_its_name():
            return OpenFile, (self._real_path,), known | {"_stamp": self._stamp}
        require_memory(2 * self.size_bytes, "Pickling this model", "Save it, and load that file.")
        return _temporary_copy, (self.path, self.read(0, self.size_bytes)), known

    def __setstate__(self, known: dict[str, Any]) -> None:
        vars(self).update(known)
        self.check()


@contextmanager
def unnamed_file(other_remedy: str = "") -> Iterator[tuple[BinaryIO, Path]]:
    """A file for a model's weights, which goes when its last descriptor is closed, and its folder.

    That is our cache, because the system's temporary folder is often in RAM.
    """
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            yield file, folder
    except OSError as error:
        raise CflowError(
            f"Cannot write the model to {folder}: {error.strerror}. Set CFLOW_CACHE to a folder "
            f"with room{other_remedy}."
        ) from error


def _temporary_copy(path: Path, contents: Bytes) -> OpenFile:
    with unnamed_file() as (file, _):
        file.write(contents.data)
        file.flush()
        return OpenFile(path, os.dup(file.fileno()))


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
