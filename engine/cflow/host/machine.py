"""Descriptions of computers: this one, and those of the papers."""

import dataclasses
import functools
import platform
import struct
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cflow.errors import CflowError, check_choice, check_int, check_number, require
from cflow.host import limits
from cflow.host.limits import cpu_list, read_setting, sysctl

KB, MB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Cache:
    size_bytes: int
    ways: int
    shared: bool  # by all the cores that decode; otherwise each has its own
    line_bytes: int = 64

    def __post_init__(self) -> None:
        check_choice("A cache's line_bytes", self.line_bytes, (32, 64, 128, 256))
        check_int("A cache's ways", self.ways, 1, 1024)
        check_int("A cache's size_bytes", self.size_bytes, self.ways * self.line_bytes, 1 << 34)


@dataclass(frozen=True)
class Speeds:
    """What the cost model needs to know. Rates are for one core unless they say "shared"."""

    core_gb_per_second: float  # from RAM
    shared_gb_per_second: float  # from RAM, all cores together
    cache_gb_per_second: tuple[float, ...]  # from each level
    usable_cache_share: float  # of a shared cache; neighbours on a server take the rest
    crowded_core_share: float  # of its speed that a core keeps while the others work too
    kernel_gb_per_second: dict[str, float]  # weights that a kernel can digest, by its name
    wait_seconds: float  # from one worker's signal until another starts
    small_task_seconds: float  # a norm, a RoPE or a route
    step_seconds: float  # Python's part in each token
    scan_seconds: float  # for each cached value that attention multiplies
    disk_gb_per_second: float
    disk_read_seconds: float  # for each read, whatever its size
    disk_latency_seconds: float
    basis: str  # "measured", or where the figures come from

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is float:
                check_number(field.name, getattr(self, field.name), 0, above=True)


@dataclass(frozen=True)
class Machine:
    name: str
    cores: int
    caches: tuple[Cache, ...]  # for data, from L1 outwards
    basis: str  # where the cache sizes come from
    speeds: Speeds | None = None  # None for this computer, until it is measured

    def __post_init__(self) -> None:
        check_int("cores", self.cores, 1, 256)
        require(1 <= len(self.caches) <= 3, "A machine has one to three levels of cache.")

    def replace(self, **changes: Any) -> "Machine":
        """What if? Takes `name`, `cores`, `l1_bytes`, `l2_bytes`, `l3_bytes`, or one of the
        speeds."""
        caches = list(self.caches)
        speeds = {}
        own = {"name": f"{self.name}, changed"}
        for key, value in changes.items():
            sizes = [f"l{level + 1}_bytes" for level in range(len(caches))]
            rates = [f.name for f in dataclasses.fields(Speeds) if f.type is float]
            if key in sizes:
                level = sizes.index(key)
                caches[level] = dataclasses.replace(caches[level], size_bytes=value)
            elif key in rates:
                require(self.speeds, f"{key} is not known yet. Start from cflow.measure_machine().")
                speeds[key] = value
            elif key in ("name", "cores"):
                own[key] = value
            else:
                known = ", ".join(["name", "cores", *sizes, *rates])
                raise CflowError(f"A machine has no {key!r}. It has {known}.")
        changed = self.speeds and dataclasses.replace(self.speeds, **speeds, basis="extrapolation")
        fields: dict[str, Any] = own | {"caches": tuple(caches), "speeds": changed}
        return dataclasses.replace(self, **fields, basis="described")

    def __repr__(self) -> str:
        levels = [f"L{n} {size_text(cache.size_bytes)}" for n, cache in enumerate(self.caches, 1)]
        return f"<Machine {self.name}: {self.cores} cores, {', '.join(levels)} ({self.basis})>"


def size_text(size_bytes: float) -> str:
    units = ((1 << 30, "GiB"), (MB, "MiB"), (KB, "KiB"))
    unit, name = next((pair for pair in units if size_bytes >= pair[0]), (1, "bytes"))
    return f"{size_bytes / unit:.{3 if size_bytes < 1000 * unit else 4}g} {name}"


def _assumed(
    core: float, shared: float, caches: tuple[float, ...], digest: float, disk: float
) -> Speeds:
    """`digest` is for Q4_0 tiles with int8 activations. The other kernels are in proportion."""
    shares = {
        "q4_0 × int8": 1,
        "q8_0 × int8": 1.3,
        "q4_0 × f32": 0.2,
        "q8_0 × f32": 0.4,
        "f32 × f32": 1.5,
        "ternary × int8": 0.55,
        "ternary × f32": 0.09,
    }
    kernels = {name: digest * share for name, share in shares.items()}
    kernels |= {f"{name}, row-major": rate / 2 for name, rate in kernels.items()}
    return Speeds(
        core,
        shared,
        caches,
        1.0,
        1.0,
        kernels,
        3e-7,
        5e-7,
        5e-6,
        5e-11,
        disk,
        2e-5,
        1e-4,
        "assumed",
    )


_DESCRIBED = {
    # The paper's miss counts come from this one.
    "xeon-e5-2650": Machine(
        "Xeon E5-2650",
        8,
        (Cache(32 * KB, 8, False), Cache(256 * KB, 8, False), Cache(20 * MB, 20, True)),
        "described",
        _assumed(9, 40, (60, 30, 18), 5, 0.5),
    ),
    # Its 5.94 tokens a second come from this one: 32 vCPUs are 16 cores,
    # half of an Ice Lake socket.
    "r6i.8xlarge": Machine(
        "r6i.8xlarge",
        16,
        (Cache(48 * KB, 12, False), Cache(1280 * KB, 20, False), Cache(54 * MB, 12, True)),
        "described",
        _assumed(12, 120, (200, 80, 25), 30, 1.25),
    ),
    # One socket of a server with stacked cache, such as cache-resident inference is meant for.
    "1gb-cache-server": Machine(
        "A server with 1 GB of L3",
        96,
        (Cache(32 * KB, 8, False), Cache(MB, 8, False), Cache(1152 * MB, 16, True)),
        "described",
        _assumed(25, 370, (180, 90, 40), 35, 6),
    ),
}
_TYPICAL = (Cache(32 * KB, 8, False), Cache(MB, 16, False), Cache(16 * MB, 16, True))


def machine(name: str | None = None) -> Machine:
    """This computer, or a described one: "xeon-e5-2650", "r6i.8xlarge" or "1gb-cache-server"."""
    if name is None:
        return _this_computer()
    check_choice("The machine", name, _DESCRIBED)
    return _DESCRIBED[name]


def check_machine(given: Machine | str | None) -> Machine:
    return given if isinstance(given, Machine) else machine(given)


@functools.cache
def _this_computer() -> Machine:
    readers = {"linux": linux_caches, "darwin": apple_caches, "win32": _windows_caches}
    try:
        caches = readers.get(sys.platform, tuple)()
    except (CflowError, ValueError, OSError):  # virtual machines report all sorts of things
        caches = ()
    basis = "as the system reports" if caches else "typical sizes: the system reports none"
    return Machine(_cpu_name(), min(limits.usable_cores(), 256), caches[:3] or _TYPICAL, basis)


def cpu_features() -> frozenset[str]:
    """The vector instructions that the CPU has, whatever Numba is told to use."""
    flags = set(_cpu_info("flags").split() + _cpu_info("Features").split())
    names = {"avx512_vnni": "avx512vnni", "asimd": "neon", "asimddp": "dotprod"}
    if flags:
        return frozenset(names.get(flag, flag) for flag in flags)
    return frozenset({"neon", "dotprod"} if platform.machine() == "arm64" else {"avx2"})


def _cpu_info(key: str) -> str:
    lines = (line.partition(":") for line in read_setting(Path("/proc/cpuinfo")).splitlines())
    return next((value.strip() for name, _, value in lines if name.strip() == key), "")


def _cpu_name() -> str:
    name = _cpu_info("model name") or sysctl("machdep.cpu.brand_string") or platform.processor()
    if name and not any(map(str.isdigit, name)) and _cpu_info("cpu family"):  # hidden by a VM
        name += f" (family {_cpu_info('cpu family')}, model {_cpu_info('model')})"
    return name or platform.machine()


def linux_caches() -> tuple[Cache, ...]:
    """As one usable core sees them. So a Ryzen's L3 is that of one die, not the sum."""
    cpu = limits.CPU_ROOT / f"cpu{limits.allowed_cpus()[0]}"
    siblings = len(cpu_list(read_setting(cpu / "topology/thread_siblings_list"))) or 1
    found = {}
    for folder in cpu.glob("cache/index*"):
        size = read_setting(folder / "size")
        if size and read_setting(folder / "type") != "Instruction":
            level = int(read_setting(folder / "level"))
            found[level] = Cache(
                size_bytes=int(size[:-1]) * {"K": KB, "M": MB}[size[-1]],
                ways=int(read_setting(folder / "ways_of_associativity") or 0) or 8,
                shared=level > 2
                or len(cpu_list(read_setting(folder / "shared_cpu_list"))) > siblings,
                line_bytes=int(read_setting(folder / "coherency_line_size") or 64),
            )
    return tuple(found[level] for level in sorted(found))


def apple_caches() -> tuple[Cache, ...]:
    """`hw.l2cachesize` describes the efficiency cores, so ask for the performance cores first."""
    line = int(sysctl("hw.cachelinesize") or 64)
    caches = []
    for name, ways in (("l1d", 8), ("l2", 16), ("l3", 16)):  # macOS does not report the ways
        if size := int(
            sysctl(f"hw.perflevel0.{name}cachesize") or sysctl(f"hw.{name}cachesize") or 0
        ):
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
