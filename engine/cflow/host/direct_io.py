"""Reading a file from the disk itself, and saying so truthfully when that cannot be done."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from cflow.host.memory import PAGE_BYTES, Bytes, allocate
from cflow.host.open_file import OpenFile

DIRECT = "direct I/O"
IN_RAM = "not a disk: this file system is in RAM"
UNCACHED = "uncached reads, though pages that are already cached still come from RAM"
BUFFERED = "buffered reads, which the system may serve from RAM"


class DirectFile:
    """A file that is read past the system's page cache, where the system allows that. Offsets,
    sizes and buffers must be aligned to PAGE_BYTES. Any thread may read."""

    def __init__(self, file: OpenFile, path: Path) -> None:
        direct = _open_direct(file)
        self._shared, self._size_bytes = direct is None, file.size_bytes
        self._file = file if direct is None else OpenFile(path, direct)
        self.mode = BUFFERED if direct is None else DIRECT
        if sys.platform == "darwin":
            import fcntl

            fcntl.fcntl(self._file.fileno(), fcntl.F_NOCACHE, 1)
            self.mode = UNCACHED
        if _file_system(path) in ("tmpfs", "ramfs"):  # accepts O_DIRECT, and serves it from RAM
            self.mode = IN_RAM

    def read_into(self, target: Bytes, offset: int) -> None:
        """Fill `target`. Its last page may reach beyond the end of the file."""
        self._file.read_into(target, offset, max(offset + len(target) - self._size_bytes, 0))

    def close(self) -> None:
        if not self._shared:
            self._file.close()


def _open_direct(file: OpenFile) -> int | None:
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
