"""Reading a file from the disk itself, and saying so truthfully when that cannot be done."""

import io
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from cflow.host.memory import PAGE_BYTES, Bytes, allocate

DIRECT = "direct I/O"
IN_RAM = "not a disk: this file system is in RAM"
UNCACHED = "uncached reads, though pages that are already cached still come from RAM"
BUFFERED = "buffered reads, which the system may serve from RAM"


class DirectFile:
    """Offsets, sizes and buffers must be aligned to PAGE_BYTES. Any thread may read."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._lock = threading.Lock()
        direct = _open_direct(file)
        self._file = io.FileIO(os.dup(file.fileno()) if direct is None else direct)
        self.mode = BUFFERED if direct is None else DIRECT
        if sys.platform == "darwin":
            import fcntl

            fcntl.fcntl(self._file.fileno(), fcntl.F_NOCACHE, 1)
            self.mode = UNCACHED
        if _file_system(path) in ("tmpfs", "ramfs"):  # accepts O_DIRECT, and serves it from RAM
            self.mode = IN_RAM

    def read_into(self, target: Bytes, offset: int) -> None:
        view = target.data
        while view:
            if hasattr(os, "preadv"):
                count = os.preadv(self._file.fileno(), [view], offset)
            else:
                with self._lock:
                    self._file.seek(offset)
                    count = self._file.readinto(view)
            if not count:
                raise OSError("the file has become shorter since it was opened")
            view = view[count:]
            offset = offset + count

    def close(self) -> None:
        self._file.close()


def _open_direct(file: BinaryIO) -> int | None:
    """Reopen the very same file, even if its name has gone. Opening can succeed where reading then
    fails, so one read is tried."""
    if sys.platform != "linux":
        return None
    with suppress(OSError):
        descriptor = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDONLY | os.O_DIRECT)
        try:
            os.preadv(descriptor, [allocate(PAGE_BYTES).data], 0)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor
    return None


def _file_system(path: Path) -> str:
    import psutil

    mounts = [
        m for m in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(m.mountpoint)
    ]
    return str(max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype) if mounts else ""
