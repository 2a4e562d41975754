"""Reading a folder of machine files that students have handed in."""

import os
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from cflow import CflowError
from cflow.errors import check_number, require
from cflow.host.files import malformed, read_json
from cflow.host.machine import Machine, Speeds, machine_from_json
from cflow.measure.machine.cliffs import Cliff, Sweep

_MOST_FILES = 2000
_LARGEST_FILE_BYTES = 1_000_000  # a real one has a few thousand
_SIZE_RANGE, _SPEED_RANGE = (1, 2**50), (1e-3, 1e6)  # in bytes, and in GB/s


@dataclass(frozen=True)
class Computer:
    """One student's computer. A file of a described machine, or one from `Machine.save`, has no
    sweep and no cliffs."""

    file: str  # its path inside the folder
    machine: Machine
    speeds: Speeds
    sweep: Sweep
    cliffs: tuple[Cliff, ...]
    ram_is_bound: bool  # too little memory was free to be sure that the reads came from RAM

    @property
    def name(self) -> str:
        return self.file.removesuffix(".json")

    @property
    def basis(self) -> str:
        """Where its RAM speeds come from."""
        return "an upper bound" if self.ram_is_bound else printable(str(self.speeds.basis))


def read_class(folder: Path) -> tuple[list[Computer], dict[str, str]]:
    """The computers, and for each other file the reason why it could not be read."""
    computers, problems = [], {}
    for path in _handed_in(folder):
        file = printable(path.relative_to(folder).as_posix())
        try:
            computers.append(_computer(path, file))
        except CflowError as error:
            problems[file] = printable(str(error).replace(str(path), file))
    return computers, problems


def _handed_in(folder: Path) -> list[Path]:
    """Every file under the folder. Course platforms give each student a subfolder, and students
    name their files freely."""
    require(folder.is_dir(), f"{folder} is not a folder. Give the one that holds the files.")
    visible = (
        path
        for path in folder.rglob("*")
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    paths = list(islice(visible, _MOST_FILES + 1))
    require(
        len(paths) <= _MOST_FILES,
        f"{folder} holds over {_MOST_FILES:,} files. Give a folder with only the class's files.",
    )
    return sorted(path for path in paths if not _is_searched(path))


def _is_searched(path: Path) -> bool:
    """Whether it is a folder whose files `rglob` lists."""
    return os.path.isdir(path) and not path.is_symlink() and os.access(path, os.R_OK | os.X_OK)  # noqa: PTH112


def _computer(path: Path, file: str) -> Computer:
    require(os.path.isfile(path), f"{path} is not a file that can be opened.")  # noqa: PTH113
    size_bytes = path.stat().st_size
    require(size_bytes, f"{path} is empty.")
    require(size_bytes <= _LARGEST_FILE_BYTES, f"{path} is too large to be a machine file.")
    data = read_json(path)
    with malformed(path, "machine file"):
        machine = machine_from_json(data, path.stem)
        if not machine.speeds:
            raise CflowError("It has no speeds.")
        _speed(machine.speeds.core_gb_per_second)  # an absurd one would flatten everybody else's
        _speed(machine.speeds.shared_gb_per_second)
        sweep = sorted((_size(size), _speed(speed)) for size, speed in data.get("sweep", ()))
        cliffs = tuple(map(_cliff, data.get("cliffs", ())))
        is_bound = "core_gb_per_second" in data.get("unmeasured", ())
        return Computer(file, machine, machine.speeds, sweep, cliffs, is_bound)


def _cliff(data: dict[str, Any]) -> Cliff:
    before, after = (_speed(data[f"{side}_gb_per_second"]) for side in ("before", "after"))
    return Cliff(_size(data["size_bytes"]), before, after)


def _size(value: Any) -> int:
    return round(check_number("A working set's size in bytes", value, *_SIZE_RANGE))


def _speed(value: Any) -> float:
    return check_number("A speed in GB/s", value, *_SPEED_RANGE)


def printable(text: str) -> str:
    """The text as valid Unicode. A name may hold bytes that are not UTF-8, and those could not be
    saved."""
    return text.encode(errors="replace").decode()
