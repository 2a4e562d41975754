"""`measure_machine`: every microbenchmark, gathered into one report for this process."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from cflow.errors import CflowError, check_callback
from cflow.host.caches import Cache
from cflow.host.machine import Machine, Speeds, machine
from cflow.host.units import MIB, size_text
from cflow.measure.machine import microbenchmarks
from cflow.measure.machine.bandwidth import ram_speeds, touched_memory
from cflow.measure.machine.cliffs import Cliff, bandwidth_sweep, find_cliffs, speed_near
from cflow.measure.machine.disk import DiskSpeed, disk_speed
from cflow.simd.jit import instruction_set
from cflow.weights.sources import Progress

_LARGEST_BYTES = 256 * MIB
# What the cost model is given in place of a figure that could not be measured
_ASSUMED = {
    "small_task_seconds": 5e-7,
    "step_seconds": 1e-6,
    "wait_seconds": 1e-7,
    "attend_seconds": 5e-11,
    "row_seconds": Speeds.row_seconds,
    "tile_row_seconds": Speeds.tile_row_seconds,
    "disk_gb_per_second": 1.0,
    "disk_read_seconds": 2e-5,
    "disk_latency_seconds": 1e-4,
}
_RAM_SPEEDS = ("core_gb_per_second", "shared_gb_per_second")


@dataclass(frozen=True)
class MachineReport:
    """This computer's speeds. All is measured but the cache sizes and the speeds that `unmeasured`
    names."""

    machine: Machine  # with its speeds, for cflow.predict
    instruction_set: str
    sweep: tuple[tuple[int, float], ...]  # (working set in bytes, GB/s on one core)
    cliffs: tuple[Cliff, ...]
    f32_gops: float  # one core's peak, counting a multiply-add as two operations
    int8_gops: float
    disk: DiskSpeed | None
    unmeasured: dict[str, str] = field(default_factory=dict)  # a field of Speeds -> why

    def speed_near(self, size_bytes: float) -> float:
        """One core's GB/s at the working set of the sweep that is nearest to that size."""
        return speed_near(self.sweep, size_bytes)

    def __repr__(self) -> str:
        computer, speeds = self.machine, self.machine.speeds
        assert speeds
        levels = enumerate(zip(computer.caches, speeds.cache_gb_per_second, strict=True), 1)
        ram = self.unmeasured.get("core_gb_per_second", "measured")
        wait = f"{1e9 * speeds.wait_seconds:.0f} ns (measured)"
        lines = [
            f"{computer.name}: {computer.cores} usable cores, vector path {self.instruction_set}",
            f"Caches ({computer.basis}), and one core's measured read speed from each:",
            *(
                f"  L{level}  {_cache_text(cache)}{rate:7.1f} GB/s"
                for level, (cache, rate) in levels
            ),
            f"RAM size: {size_text(computer.ram_bytes) if computer.ram_bytes else 'unknown'}",
            f"RAM ({ram}): {speeds.core_gb_per_second:.1f} GB/s on one core, "
            f"{speeds.shared_gb_per_second:.1f} on all",
            "Cliffs found by the sweep (measured):" if self.cliffs else "The sweep found no cliff.",
            *(f"  {_cliff_text(cliff)}" for cliff in self.cliffs),
            f"Peak of one core (measured): {self.f32_gops:.0f} Gop/s in f32, "
            f"{self.int8_gops:.0f} in int8",
            "Weights that one core digests from its cache (measured):",
            *(
                f"  {name:<28}{rate:6.1f} GB/s"
                for name, rate in speeds.kernel_gb_per_second.items()
            ),
            f"A wait between workers: {self.unmeasured.get('wait_seconds', wait)}",
            f"Disk: {self.disk or self.unmeasured.get('disk_gb_per_second', 'unavailable')}",
        ]
        return "\n".join(lines)


def _cache_text(cache: Cache) -> str:
    sharing = "shared" if cache.shared else "per core"
    return f"{size_text(cache.size_bytes):>9}, {cache.ways:2}-way, {sharing:<9}"


def _cliff_text(cliff: Cliff) -> str:
    fall = f"{cliff.before_gb_per_second:.0f} to {cliff.after_gb_per_second:.0f} GB/s"
    return f"near {size_text(cliff.size_bytes)}: {fall}"


_latest: list[MachineReport] = []


def measure_machine(*, progress: Progress | None = None) -> MachineReport:
    """Measure this computer, in a few seconds. Nothing is stored: the next run may be on another
    CPU."""
    check_callback("progress", progress)
    computer = machine()
    report = progress or (lambda done, total: None)

    report(0, 4)
    memory = touched_memory(max(_LARGEST_BYTES, 4 * computer.caches[-1].size_bytes))
    sweep = bandwidth_sweep(memory)
    ram = ram_speeds(memory, computer.cores)
    unmeasured: dict[str, str] = {}
    if len(memory) <= computer.caches[-1].size_bytes:
        why = f"an upper bound: the {size_text(len(memory))} that could be read may fit the cache"
        unmeasured |= dict.fromkeys(_RAM_SPEEDS, why)
    del memory
    report(1, 4)
    f32, int8 = microbenchmarks.peak_gops("f32", 1), microbenchmarks.peak_gops("int8", 1)
    crowded = microbenchmarks.peak_gops("int8", computer.cores)
    kernels = microbenchmarks.kernel_rates()
    report(2, 4)
    found = microbenchmarks.overheads(computer.cores) | microbenchmarks.sharing()
    found |= microbenchmarks.row_overheads()
    report(3, 4)
    try:
        disk = disk_speed(ram["shared_gb_per_second"])
        found["disk_gb_per_second"] = disk.gb_per_second
        found["disk_read_seconds"] = disk.read_seconds
        found["disk_latency_seconds"] = disk.latency_seconds
    except CflowError as error:
        disk = None
        unmeasured |= {name: f"unavailable. {error}" for name in _ASSUMED if "disk" in name}
    for name in sorted(_ASSUMED.keys() - found.keys()):
        unmeasured.setdefault(name, "unavailable (lost in the noise, or there is only one core)")
    report(4, 4)

    cliffs = find_cliffs(sweep)
    usable = _usable_share(computer.caches[-1], cliffs)
    capacities = [cache.size_bytes * (usable if cache.shared else 1) for cache in computer.caches]
    speeds = Speeds(
        cache_gb_per_second=tuple(speed_near(sweep, capacity / 2) for capacity in capacities),
        usable_cache_share=usable,
        crowded_core_share=min(1.0, crowded / int8),
        kernel_gb_per_second=kernels,
        basis="measured",
        **(_ASSUMED | found | ram),
    )
    measured = dataclasses.replace(computer, speeds=speeds)
    _latest[:] = [
        MachineReport(measured, instruction_set(), sweep, cliffs, f32, int8, disk, unmeasured)
    ]
    return _latest[0]


def known_machine() -> MachineReport | None:
    """The latest measurement in this process."""
    return _latest[0] if _latest else None


def this_machine() -> MachineReport:
    return known_machine() or measure_machine()


def _usable_share(last: Cache, cliffs: Sequence[Cliff]) -> float:
    """The share of the last cache that this process gets. Neighbours on a server take a part of the
    last cache, and then its cliff comes early."""
    outer = [cliff.size_bytes for cliff in cliffs if cliff.size_bytes > last.size_bytes / 8]
    # The cost model's memory_rate is halfway down at √2 times a cache's capacity.
    return min(1.0, outer[-1] / math.sqrt(2) / last.size_bytes) if outer else 1.0
