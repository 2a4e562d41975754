"""A data cache, and how Linux, macOS and Windows describe this computer's."""

import dataclasses
import struct
import sys
from dataclasses import dataclass
from typing import Annotated

from cflow.errors import CflowError, check_choice, check_int
from cflow.fields import Meta, check_fields
from cflow.host import limits
from cflow.host.limits import cpu_list, read_setting, sysctl
from cflow.host.units import KIB, MIB


@dataclass(frozen=True)
class Cache:
    """One level of data cache."""

    size_bytes: int
    ways: Annotated[int, Meta(ge=1, le=1024)]
    shared: bool  # by all the cores that decode; otherwise each has its own
    line_bytes: int = 64

    def __post_init__(self) -> None:
        check_fields(self)
        check_choice("A cache's line_bytes", self.line_bytes, (32, 64, 128, 256))
        check_int("A cache's size_bytes", self.size_bytes, self.ways * self.line_bytes, 1 << 34)

    @property
    def sets(self) -> int:
        return self.size_bytes // (self.ways * self.line_bytes)


def system_caches() -> tuple[Cache, ...]:
    """This computer's data caches, from L1 outwards, or none if the system does not say."""
    readers = {"linux": linux_caches, "darwin": apple_caches, "win32": _windows_caches}
    try:
        return readers.get(sys.platform, tuple)()[:3]
    except (CflowError, ValueError, OSError):  # virtual machines report all sorts of things
        return ()


def linux_caches() -> tuple[Cache, ...]:
    """The caches as the first fast core sees them. So a Ryzen's L3 is that of one die, not the
    sum."""
    first = limits.fast_cpus()[0]
    cpu, siblings = limits.CPU_ROOT / f"cpu{first}", len(limits.hardware_threads(first))
    found = {}
    for folder in cpu.glob("cache/index*"):
        size = read_setting(folder / "size")
        if size and read_setting(folder / "type") != "Instruction":
            level = int(read_setting(folder / "level"))
            sharers = len(cpu_list(read_setting(folder / "shared_cpu_list")))
            found[level] = Cache(
                size_bytes=int(size[:-1]) * {"K": KIB, "M": MIB}[size[-1]],
                ways=int(read_setting(folder / "ways_of_associativity") or 0) or 8,
                shared=level > 2 or sharers > siblings,
                line_bytes=int(read_setting(folder / "coherency_line_size") or 64),
            )
    return tuple(found[level] for level in sorted(found))


def apple_caches() -> tuple[Cache, ...]:
    """The caches of a Mac's performance cores. `hw.l2cachesize` describes the efficiency cores, so
    ask for the performance cores first."""
    line = int(sysctl("hw.cachelinesize") or 64)
    caches = []
    for name, ways in (("l1d", 8), ("l2", 16), ("l3", 16)):  # macOS does not report the ways
        reported = sysctl(f"hw.perflevel0.{name}cachesize") or sysctl(f"hw.{name}cachesize")
        if size := int(reported or 0):
            caches.append(Cache(size, ways, False, line))
    return (*caches[:-1], dataclasses.replace(caches[-1], shared=True)) if caches else ()


def _windows_caches() -> tuple[Cache, ...]:
    if sys.platform != "win32":
        return ()
    import ctypes

    size = ctypes.c_ulong(1 << 16)
    records = ctypes.create_string_buffer(size.value)
    ok = ctypes.windll.kernel32.GetLogicalProcessorInformation(records, ctypes.byref(size))
    return parse_windows_caches(records.raw[: size.value]) if ok else ()


def parse_windows_caches(records: bytes) -> tuple[Cache, ...]:
    """The first processor's data caches, from SYSTEM_LOGICAL_PROCESSOR_INFORMATION records."""
    relation_cache = 2
    instruction_cache = 1
    found = {}
    for mask, relation, level, ways, line, size, kind in struct.iter_unpack(
        "<QI4xBBHII4x", records
    ):
        if relation == relation_cache and mask & 1 and kind != instruction_cache:
            found[level] = Cache(size, ways or 8, level > 2 or mask.bit_count() > 2, line)
    return tuple(found[level] for level in sorted(found))
