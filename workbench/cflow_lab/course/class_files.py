"""Reading a folder of machine files that students have handed in."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cflow import CflowError
from cflow.errors import check_number
from cflow.host.machine import Machine, Speeds, machine_from_json
from cflow.measure.machine.cliffs import Cliff, Sweep
from cflow_lab.course.handed_in import printable, read_handed_in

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
    computers, problems = read_handed_in(
        folder,
        _computer,
        what="machine file",
        most_files=_MOST_FILES,
        largest_bytes=_LARGEST_FILE_BYTES,
    )
    return list(computers.values()), problems


def _computer(data: dict[str, Any], file: str) -> Computer:
    machine = machine_from_json(data, Path(file).stem)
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
