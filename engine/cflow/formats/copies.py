"""Converted copies of a model's experts, which are kept in our cache from one run to the next.

A copy is a folder with a file for each bank: the bank's records, and then the CRC-32 of each. A
file gets its name only when it is whole. So an engine can use each bank as soon as it is there, a
copy that was interrupted goes on where it stopped, and two processes can share the work.

The folder's name ends in two hashes. The first is of what was asked for: the source's paths, the
formats and the tile. The second is of the source's contents as the system knows them (sizes, inodes
and times), and of a few converted experts, which would show a change in our own rounding. A copy
with the same first hash and another second one is out of date, and is removed. Of the copies of
one source in one format, such as those for several tiles, only the latest two are kept: enough to
compare them, while trying one tile after another does not fill the disk.
"""

import hashlib
import json
import re
import shutil
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cflow.errors import CflowError, require, warn
from cflow.host.files import cache_folder, read_json, replacing
from cflow.host.limits import starting_threads
from cflow.host.memory import Bytes
from cflow.host.open_file import CheckedSpan, OpenFile
from cflow.host.threads import join_all
from cflow.host.units import size_text
from cflow.weights.layout import Layout
from cflow.weights.packing import pack_entry
from cflow.weights.sources import Progress, Source

_ABOUT, _SUFFIX = "about.json", ".experts"
_FOLDER_NAME = re.compile(r".*-[0-9a-f]{8}-[0-9a-f]{12}")
_CHECKSUM = np.dtype("<u4")
_SPARE_BYTES = 1_000_000_000  # of the disk, which a copy leaves free
_PATIENCE_SECONDS = 0.1  # between looks at the banks that others are converting


@dataclass(frozen=True)
class ConvertedCopy:
    """A copy of one model's experts in another format."""

    name: str
    source: str  # the file that it was made from, or the first of several
    quant: str
    size_bytes: int  # what it takes of the disk now
    is_complete: bool
    folder: Path

    def remove(self) -> None:
        """Delete it. An engine that has it open goes on, and a later one makes it again."""
        try:
            with suppress(FileNotFoundError):
                shutil.rmtree(self.folder)
        except OSError as error:
            raise CflowError(
                f"Cannot remove {self.folder}: {error.strerror}. Close the engines that use it."
            ) from error


def copies() -> list[ConvertedCopy]:
    """The converted copies of experts that engines have kept on the disk. Each has `remove()`."""
    found = []
    for folder in sorted(_root().glob("*")):
        if folder.is_dir() and _FOLDER_NAME.fullmatch(folder.name):
            about, size_bytes = {}, 0
            with suppress(CflowError):
                about = read_json(folder / _ABOUT)
            for path in folder.glob("*"):
                with suppress(OSError):  # a file that is being written may just have been renamed
                    size_bytes += path.stat().st_size
            is_complete = len(list(folder.glob(f"*{_SUFFIX}"))) == about.get("banks")
            source, quant = (str(about.get(key, "")) for key in ("source", "quant"))
            found.append(ConvertedCopy(folder.name, source, quant, size_bytes, is_complete, folder))
    return found


def _root() -> Path:
    return cache_folder() / "copies"


def _hash(value: object, digits: int) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:digits]


class _StoppedError(Exception):
    """What leaves a half-written bank, once the engine has been closed."""


class Copier:
    """The maker of one copy. It gives each bank's file to `use`, as soon as that exists."""

    def __init__(
        self, name: str, source: Source, layout: Layout, use: Callable[[str, OpenFile], None]
    ) -> None:
        self._name, self._source, self._layout, self._use = name, source, layout, use
        self._entries = {bank: layout.record_entries(bank) for bank in layout.banks}
        experts = layout.only(entry for own in self._entries.values() for entry in own)
        origin = source.origin(experts.tensors)
        assert origin
        paths = [str(file.path.absolute()) for file in origin.files]
        places = [(key, e.quant, e.offset, e.size_bytes) for key, e in experts.entries.items()]
        by_formats = {tuple(e.quant for e in own): bank for bank, own in self._entries.items()}
        samples = [zlib.crc32(self._record(bank, 0).data) for bank in by_formats.values()]
        self._asked = _hash([paths, origin.settings, places, layout.tile], 8)
        contents = _hash([[file.version() for file in origin.files], samples, self._asked], 12)
        title = re.sub(r"[^A-Za-z0-9.]+", "-", name).strip("-.")[-60:] or "model"
        self._folder = _root() / f"{title}-{self._asked}-{contents}"
        self._quant = "+".join(sorted(experts.quants))
        self._about = {"source": paths[0], "quant": self._quant, "banks": len(layout.banks)}
        self._missing = list(layout.banks)
        self._stopped = False
        self._thread = threading.Thread(target=self.finish, name="cflow-copier", daemon=True)

    @property
    def is_done(self) -> bool:
        return not self._missing

    def start(self) -> None:
        """Use the banks that exist, and begin to write the others in the background."""
        for bank in self._missing.copy():
            self._adopt(bank)
        if self.is_done:
            return
        for old in self._outdated():
            shutil.rmtree(old, ignore_errors=True)
        with self._giving_up():
            self._require_space()
        if not self._stopped:
            warn(
                f"The experts of {self._name} are being converted to {self._quant}, in the "
                f"background. The copy takes {size_text(self._layout.bank_bytes)} in "
                f"{self._folder}, and answers are slower until it is done. It is kept for later "
                "runs: `cflow-lab copies` lists and removes such copies."
            )
            with starting_threads(self.stop):
                self._thread.start()

    def finish(self, progress: Progress | None = None) -> None:
        """Work on the copy until it is done, or has been given up. Several threads may do so."""
        while self._missing and not self._stopped:
            if progress:
                progress(self._layout.bank_bytes - self._missing_bytes(), self._layout.bank_bytes)
            with self._giving_up():
                if not any(map(self._convert_unless_claimed, self._missing.copy())):
                    time.sleep(_PATIENCE_SECONDS)

    def stop(self) -> None:
        self._stopped = True
        join_all([self._thread])

    def _outdated(self) -> Iterator[Path]:
        """The copies that this one replaces."""
        others = [copy for copy in copies() if copy.folder != self._folder]
        yield from (copy.folder for copy in others if copy.name.split("-")[-2] == self._asked)
        own = self._about["source"], self._quant
        alike = [copy.folder for copy in others if (copy.source, copy.quant) == own]
        with suppress(OSError):  # another process is removing them
            yield from sorted(filter(Path.exists, alike), key=lambda f: f.stat().st_mtime)[:-1]

    @contextmanager
    def _giving_up(self) -> Iterator[None]:
        """An engine does not need its copy, so whatever goes wrong here only ends the copying."""
        try:
            yield
        except (CflowError, OSError, _StoppedError) as error:
            was_stopped, self._stopped = self._stopped, True
            if not was_stopped:
                warn(
                    f"The experts of {self._name} have no whole copy in {self._quant}, so they are "
                    f"converted each time that they are read, which is slow. {error}"
                )

    def _convert_unless_claimed(self, bank: str) -> bool:
        """Make a bank's file, unless another thread or process is at it. The system releases the
        claim of a process that dies."""
        from filelock import FileLock, Timeout

        self._folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            try:
                held.enter_context(FileLock(self._path(bank).with_suffix(".lock"), timeout=0))
            except Timeout:
                return False
            except NotImplementedError:
                pass  # without locks the work may be done twice, but no file is ever half there
            if bank in self._missing and not self._adopt(bank):
                self._write(bank)
                require(self._adopt(bank), f"{self._folder} has been removed.")
        return True

    def _write(self, bank: str) -> None:
        self._require_space()
        if not (self._folder / _ABOUT).exists():
            (self._folder / _ABOUT).write_text(json.dumps(self._about), encoding="utf-8")
        checksums = np.zeros(len(self._layout.banks[bank].offsets), _CHECKSUM)
        with replacing(self._path(bank)) as partial, partial.open("wb") as file:
            for expert in range(len(checksums)):
                if self._stopped:
                    raise _StoppedError
                record = self._record(bank, expert)
                checksums[expert] = zlib.crc32(record.data)
                file.write(record.data)
            file.write(checksums.tobytes())

    def _record(self, bank: str, expert: int) -> Bytes:
        record = np.zeros(self._layout.banks[bank].record_bytes, np.uint8)
        for entry in self._entries[bank]:
            target = record[entry.offset :][: entry.size_bytes]
            pack_entry(self._source, entry, expert, self._layout.tile, target)
        return record

    def _adopt(self, bank: str) -> bool:
        """Use a bank's file, if there is a whole one."""
        experts, size = len(self._layout.banks[bank].offsets), self._layout.banks[bank].record_bytes
        try:
            file = OpenFile(self._path(bank))
            if file.size_bytes != experts * (size + _CHECKSUM.itemsize):
                return False
            checksums = file.read(experts * size, experts * _CHECKSUM.itemsize).view(_CHECKSUM)
        except CflowError:
            return False
        file.spans = [CheckedSpan(n * size, size, int(crc)) for n, crc in enumerate(checksums)]
        file.remedy = f"Run `cflow-lab copies --remove {self._folder.name}`, and load it again."
        self._use(bank, file)
        with suppress(ValueError):  # without locks, two threads may get here
            self._missing.remove(bank)
        return True

    def _path(self, bank: str) -> Path:
        return self._folder / f"{list(self._layout.banks).index(bank)}{_SUFFIX}"

    def _missing_bytes(self) -> int:
        unwritten = [name for name in self._missing.copy() if not self._path(name).exists()]
        banks = [self._layout.banks[name] for name in unwritten]
        return sum(len(bank.offsets) * bank.record_bytes for bank in banks)

    def _require_space(self) -> None:
        _root().mkdir(parents=True, exist_ok=True)
        needed_bytes, free_bytes = self._missing_bytes(), shutil.disk_usage(_root()).free
        require(
            needed_bytes + _SPARE_BYTES <= free_bytes,
            f"The copy needs {size_text(needed_bytes)} and leaves {size_text(_SPARE_BYTES)} to "
            f"spare, but the disk that holds {_root()} has only {size_text(free_bytes)} free. Free "
            "some space, or set CFLOW_CACHE to a folder with room.",
        )
