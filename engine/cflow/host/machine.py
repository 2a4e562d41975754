"""Descriptions of computers: this one, those of the papers, and those that users give."""

import dataclasses
import functools
import json
import os
from dataclasses import dataclass
from numbers import Real
from typing import Any

from cflow.errors import CflowError, brief, check_int, require
from cflow.fields import PositiveFloat, check_fields, from_json
from cflow.host import limits
from cflow.host.caches import Cache, system_caches
from cflow.host.cpu import cpu_name
from cflow.host.data_sheet import Cores, DataSheet, ram_bytes_of
from cflow.host.files import PathLike, as_path, malformed, read_json, replacing
from cflow.host.speeds import Speeds, assumed_speeds
from cflow.host.units import GIB, KIB, MIB, size_text

__all__ = ["DESCRIBED", "Machine", "Speeds", "check_machine", "machine", "machine_from_json"]
_FIRST_NAMES = {"scan_seconds": "attend_seconds"}  # of speeds in the files of earlier releases


@dataclass(frozen=True)
class Machine:
    """A computer as the cache simulator and the cost model see it."""

    name: str
    cores: Cores
    caches: tuple[Cache, ...]  # for data, from L1 outwards
    basis: str  # where the cache sizes come from
    speeds: Speeds | None = None  # None for this computer, until it is measured
    ram_bytes: int | None = None  # None if its description does not say

    def __post_init__(self) -> None:
        if isinstance(self.ram_bytes, Real) and self.ram_bytes % 1 == 0:  # such as 16e9
            object.__setattr__(self, "ram_bytes", int(self.ram_bytes))
        if self.ram_bytes is not None:
            check_int("ram_bytes", self.ram_bytes, MIB, 1 << 50, "it counts bytes, not GB")
        check_fields(self)
        require(1 <= len(self.caches) <= 3, "A machine has one to three levels of cache.")
        require(
            not self.speeds or len(self.speeds.cache_gb_per_second) == len(self.caches),
            "cache_gb_per_second must have one speed for each level of cache.",
        )

    def replace(self, **changes: Any) -> "Machine":
        """A changed copy, for asking "what if?". Takes `name`, `cores`, `ram_bytes`, one of the
        speeds, `line_bytes`, or a level's `l1_bytes`, `l1_ways` or `l1_line_bytes`, and so on."""
        if changes.keys() <= {"name", "ram_bytes"}:  # what was measured still holds
            return dataclasses.replace(self, **changes)
        all_levels = {"line_bytes": changes.pop("line_bytes")} if "line_bytes" in changes else {}
        by_level: list[dict[str, Any]] = [dict(all_levels) for _ in self.caches]
        of_caches = {
            f"l{number}_{name.removeprefix('size_')}": (level, name)
            for number, level in enumerate(by_level, 1)
            for name in ("size_bytes", "ways", "line_bytes")
        }
        rates = [f.name for f in dataclasses.fields(Speeds) if f.type == PositiveFloat]
        speeds = {}
        own = {"name": f"{self.name}, changed"}
        for key, value in changes.items():
            if key in of_caches:
                level, name = of_caches[key]
                level[name] = value
            elif key in rates:
                require(self.speeds, f"{key} is not known yet. Start from cflow.measure_machine().")
                speeds[key] = value
            elif key in ("name", "cores", "ram_bytes"):
                own[key] = value
            else:
                known = ", ".join(["name", "cores", "ram_bytes", "line_bytes", *of_caches, *rates])
                raise CflowError(f"A machine has no {key!r}. It has {known}.")
        caches = (
            dataclasses.replace(c, **new) for c, new in zip(self.caches, by_level, strict=True)
        )
        changed = self.speeds and dataclasses.replace(self.speeds, **speeds, basis="extrapolation")
        fields: dict[str, Any] = own | {"caches": tuple(caches), "speeds": changed}
        return dataclasses.replace(self, **fields, basis="described")

    def save(self, path: PathLike) -> None:
        """Write the machine as JSON, which `cflow.machine(path)` reads."""
        require(
            self.speeds,
            "Its speeds are not known yet, and another computer could not measure them. Save "
            "cflow.measure_machine().machine instead.",
        )
        text = json.dumps({"machine": dataclasses.asdict(self)}, indent=2, default=float)
        with replacing(as_path(path)) as partial:
            partial.write_text(text + "\n")

    def __repr__(self) -> str:
        levels = [f"L{n} {size_text(cache.size_bytes)}" for n, cache in enumerate(self.caches, 1)]
        levels += [f"RAM {size_text(self.ram_bytes)}"] if self.ram_bytes else []
        return f"<Machine {self.name}: {self.cores} cores, {', '.join(levels)} ({self.basis})>"


DESCRIBED = {
    # The paper's miss counts come from this one.
    "xeon-e5-2650": Machine(
        "Xeon E5-2650",
        8,
        (Cache(32 * KIB, 8, False), Cache(256 * KIB, 8, False), Cache(20 * MIB, 20, True)),
        "described",
        assumed_speeds(core=9, shared=40, caches=(60, 30, 18), digest=5, disk=0.5),
        64 * GIB,
    ),
    # Its 5.94 tok/s come from this one: 32 vCPUs are 16 cores, half of an Ice Lake socket.
    "r6i.8xlarge": Machine(
        "r6i.8xlarge",
        16,
        (Cache(48 * KIB, 12, False), Cache(1280 * KIB, 20, False), Cache(54 * MIB, 12, True)),
        "described",
        assumed_speeds(core=12, shared=120, caches=(200, 80, 25), digest=30, disk=1.25),
        256 * GIB,
    ),
    # One socket of a server with stacked cache, such as cache-resident inference is meant for.
    "1gb-cache-server": Machine(
        "A server with 1 GB of L3",
        96,
        (Cache(32 * KIB, 8, False), Cache(MIB, 8, False), Cache(1152 * MIB, 16, True)),
        "described",
        assumed_speeds(core=25, shared=370, caches=(180, 90, 40), digest=35, disk=6),
        768 * GIB,
    ),
}
_TYPICAL = (Cache(32 * KIB, 8, False), Cache(MIB, 16, False), Cache(16 * MIB, 16, True))


def machine(name: PathLike | None = None, **data_sheet: Any) -> Machine:
    """This computer, a machine's JSON file, or "xeon-e5-2650", "r6i.8xlarge" or "1gb-cache-server".

    Or describe one by its data sheet, and its speeds are assumed from that:

        machine("My laptop", cores=4, ghz=3.5, ram_gb=16, memory="DDR4-3200", channels=2)

    `memory_gb_per_second` can stand for `memory` and `channels`. `disk_gb_per_second` is optional.

    `ram_gb` and `cores`, with no name and no other number, change this computer.
    """
    if data_sheet and name is None and data_sheet.keys() <= {"ram_gb", "cores"}:
        if "ram_gb" in data_sheet:
            data_sheet["ram_bytes"] = ram_bytes_of(data_sheet.pop("ram_gb"))
        return _this_computer().replace(**data_sheet)
    if data_sheet:
        return _from_data_sheet(data_sheet if name is None else data_sheet | {"name": name})
    if name is None:
        return _this_computer()
    if isinstance(name, str) and name in DESCRIBED:
        return DESCRIBED[name]
    is_path = isinstance(name, os.PathLike) or (isinstance(name, str) and name != "")
    require(
        is_path and (str(name).lower().endswith(".json") or as_path(name).is_file()),
        f"The machine must be one of {', '.join(map(repr, DESCRIBED))}, or a JSON file, not "
        f"{brief(name)}.",
    )
    path = as_path(name)
    with malformed(path, "machine file"):
        described = machine_from_json(read_json(path), path.stem)
        require(described.speeds, "It has no speeds. Write it with `cflow-lab machine --json`.")
    return described


def check_machine(given: Machine | PathLike | None) -> Machine:
    return given if isinstance(given, Machine) else machine(given)


def machine_from_json(data: dict[str, Any], name: str = DataSheet.name) -> Machine:
    """A machine from what `Machine.save` or `cflow-lab machine --json` writes, or from a data
    sheet."""
    if "machine" not in data and "caches" not in data:
        return _from_data_sheet({"name": name} | data)
    own = data.get("machine", data)
    if "ram_bytes" in data:  # it is easily added to an older file at the wrong depth
        own = own | {"ram_bytes": data["ram_bytes"]}
    caches = tuple(from_json(Cache, cache, "A cache") for cache in own["caches"])
    stored = {_FIRST_NAMES.get(key, key): v for key, v in dict(own.get("speeds") or {}).items()}
    speeds = from_json(Speeds, stored, '"speeds"') if stored else None
    return from_json(Machine, own | {"caches": caches, "speeds": speeds}, "A machine")


def _from_data_sheet(numbers: dict[str, Any]) -> Machine:
    sheet = from_json(DataSheet, numbers, "A data sheet")
    basis = "assumed from a data sheet"
    ram_bytes = ram_bytes_of(sheet.ram_gb)
    return Machine(sheet.name, sheet.cores, _TYPICAL, basis, sheet.speeds(), ram_bytes)


@functools.cache
def _this_computer() -> Machine:
    caches = system_caches()
    basis = "as the system reports" if caches else "typical sizes: the system reports none"
    cores = min(limits.usable_cores(), 256)
    return Machine(cpu_name(), cores, caches or _TYPICAL, basis, ram_bytes=limits.total_bytes())
