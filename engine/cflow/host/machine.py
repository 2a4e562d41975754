"""Descriptions of computers: this one, and those of the papers."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from cflow.errors import CflowError, check_choice, check_int, check_number, require
from cflow.host import limits
from cflow.host.caches import Cache, system_caches
from cflow.host.cpu import cpu_name
from cflow.host.units import KIB, MIB, size_text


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


def _assumed(
    *, core: float, shared: float, caches: tuple[float, ...], digest: float, disk: float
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
        core_gb_per_second=core,
        shared_gb_per_second=shared,
        cache_gb_per_second=caches,
        usable_cache_share=1.0,
        crowded_core_share=1.0,
        kernel_gb_per_second=kernels,
        wait_seconds=3e-7,
        small_task_seconds=5e-7,
        step_seconds=5e-6,
        scan_seconds=5e-11,
        disk_gb_per_second=disk,
        disk_read_seconds=2e-5,
        disk_latency_seconds=1e-4,
        basis="assumed",
    )


_DESCRIBED = {
    # The paper's miss counts come from this one.
    "xeon-e5-2650": Machine(
        "Xeon E5-2650",
        8,
        (Cache(32 * KIB, 8, False), Cache(256 * KIB, 8, False), Cache(20 * MIB, 20, True)),
        "described",
        _assumed(core=9, shared=40, caches=(60, 30, 18), digest=5, disk=0.5),
    ),
    # Its 5.94 tok/s come from this one: 32 vCPUs are 16 cores, half of an Ice Lake socket.
    "r6i.8xlarge": Machine(
        "r6i.8xlarge",
        16,
        (Cache(48 * KIB, 12, False), Cache(1280 * KIB, 20, False), Cache(54 * MIB, 12, True)),
        "described",
        _assumed(core=12, shared=120, caches=(200, 80, 25), digest=30, disk=1.25),
    ),
    # One socket of a server with stacked cache, such as cache-resident inference is meant for.
    "1gb-cache-server": Machine(
        "A server with 1 GB of L3",
        96,
        (Cache(32 * KIB, 8, False), Cache(MIB, 8, False), Cache(1152 * MIB, 16, True)),
        "described",
        _assumed(core=25, shared=370, caches=(180, 90, 40), digest=35, disk=6),
    ),
}
_TYPICAL = (Cache(32 * KIB, 8, False), Cache(MIB, 16, False), Cache(16 * MIB, 16, True))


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
    caches = system_caches()
    basis = "as the system reports" if caches else "typical sizes: the system reports none"
    return Machine(cpu_name(), min(limits.usable_cores(), 256), caches or _TYPICAL, basis)
