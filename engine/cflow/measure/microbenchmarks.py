"""This computer, measured: the bandwidth sweep and its cliffs, the peaks, the kernels, the disk."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cflow.analysis.cost import Prediction, kernel_name, predict_on
from cflow.analysis.pipeline import predict_pipeline
from cflow.analysis.subject import one_matrix
from cflow.errors import CflowError, check_int
from cflow.host.jit import callback, instruction_set
from cflow.host.machine import KB, Machine, Speeds, check_machine, machine, size_text
from cflow.kernels import probes
from cflow.measure.bandwidth import read_speed, together, touched_memory
from cflow.measure.disk import DiskSpeed, disk_speed
from cflow.measure.timeline import timeline
from cflow.model.model import Model
from cflow.model.net import Net, Value
from cflow.model.quant import QUANTS
from cflow.model.random_weights import random_model
from cflow.model.spec import ModelSpec
from cflow.model.tiles import DEFAULT_TILE, ROW_MAJOR
from cflow.model.weights import Progress
from cflow.runtime.engine import Engine

KERNELS = [(quant, a) for quant in QUANTS for a in ("int8", "f32") if (quant, a) != ("f32", "int8")]
_CLIFF_FALL = 1.25
_LARGEST_BYTES = 256 << 20


@dataclass(frozen=True)
class Cliff:
    size_bytes: int  # where the speed is halfway down
    before_gb_per_second: float
    after_gb_per_second: float


@dataclass(frozen=True)
class MachineReport:
    """Measured, except for the cache sizes."""

    machine: Machine  # with its speeds, for cflow.predict
    instruction_set: str
    sweep: tuple[tuple[int, float], ...]  # (working set in bytes, GB/s on one core)
    cliffs: tuple[Cliff, ...]
    f32_gops: float  # one core's peak, counting a multiply-add as two operations
    int8_gops: float
    disk: DiskSpeed | None

    def __repr__(self) -> str:
        computer, speeds = self.machine, self.machine.speeds
        assert speeds
        lines = [
            f"{computer.name}: {computer.cores} usable cores, vector path {self.instruction_set}"
        ]
        lines.append(f"Caches ({computer.basis}), and one core's measured read speed from each:")
        for level, (cache, rate) in enumerate(
            zip(computer.caches, speeds.cache_gb_per_second, strict=True), 1
        ):
            sharing = "shared" if cache.shared else "per core"
            lines.append(
                f"  L{level}  {size_text(cache.size_bytes):>9}, {cache.ways}-way, "
                f"{sharing:<9}{rate:7.1f} GB/s"
            )
        lines.append(
            f"RAM (measured): {speeds.core_gb_per_second:.1f} GB/s on one core, "
            f"{speeds.shared_gb_per_second:.1f} on all"
        )
        lines.append(
            "Cliffs found by the sweep (measured):" if self.cliffs else "The sweep found no cliff."
        )
        for cliff in self.cliffs:
            fall = f"{cliff.before_gb_per_second:.0f} to {cliff.after_gb_per_second:.0f} GB/s"
            lines.append(f"  near {size_text(cliff.size_bytes)}: {fall}")
        lines.append(
            f"Peak of one core (measured): {self.f32_gops:.0f} Gop/s in f32, {self.int8_gops:.0f} "
            "in int8"
        )
        lines.append("Weights that one core digests from its cache (measured):")
        lines += [
            f"  {name:<26}{rate:6.1f} GB/s" for name, rate in speeds.kernel_gb_per_second.items()
        ]
        lines.append(f"A wait between workers (measured): {1e9 * speeds.wait_seconds:.0f} ns")
        return "\n".join([*lines, f"Disk: {self.disk or 'unavailable (no writable cache folder)'}"])


_latest: list[MachineReport] = []


def measure_machine(*, progress: Progress | None = None) -> MachineReport:
    """Takes a few seconds. Nothing is stored: the next run may be on another CPU."""
    computer = machine()
    stages = iter(range(6))

    def stage() -> None:
        if progress:
            progress(next(stages), 5)

    stage()
    memory = touched_memory(max(_LARGEST_BYTES, 4 * computer.caches[-1].size_bytes))
    sizes = [
        int(8 * KB * 2 ** (step / 2)) // KB * KB
        for step in range(int(2 * math.log2(len(memory) / (8 * KB))) + 1)
    ]
    rounds = [
        [read_speed(memory[:size], 1, trials=1, quick=True) for size in sizes] for _ in range(3)
    ]
    sweep = tuple(zip(sizes, map(max, zip(*rounds, strict=True)), strict=True))
    cliffs = find_cliffs(sweep)
    stage()
    core, shared = (
        statistics.median(read_speed(memory, n, trials=1) for _ in range(5))
        for n in (1, computer.cores)
    )
    address = memory.ctypes.data
    memory[: 4 * KB] = 0
    f32, int8, crowded = (
        2e-9
        * count
        * 10**6
        / _typical(lambda k=k, n=n: together(n, lambda _: callback(k).ctypes(address, 10**6)))  # type: ignore[misc]
        for k, count, n in (
            (probes.multiply_floats, probes.FLOAT_MULTIPLIES, 1),
            (probes.multiply_int8, probes.INT8_MULTIPLIES, 1),
            (probes.multiply_int8, probes.INT8_MULTIPLIES, computer.cores),
        )
    )
    del memory
    stage()
    kernels = {
        kernel_name(quant, activations, tile == ROW_MAJOR): _digest_rate(quant, activations, tile)
        for tile in (DEFAULT_TILE, ROW_MAJOR)
        for quant, activations in KERNELS
    }
    stage()
    overheads = _overheads(computer.cores)
    stage()
    try:
        disk = disk_speed()
    except CflowError:
        disk = None
    stage()
    last = computer.caches[-1]
    outer = [cliff.size_bytes for cliff in cliffs if cliff.size_bytes > last.size_bytes / 8]
    # memory_rate is halfway down at √2 times a cache's capacity.
    usable = min(1.0, outer[-1] / math.sqrt(2) / last.size_bytes) if outer else 1.0
    speeds = Speeds(
        core_gb_per_second=core,
        shared_gb_per_second=max(shared, core),
        cache_gb_per_second=_level_rates(computer, sweep, usable),
        usable_cache_share=usable,
        crowded_core_share=min(1.0, crowded / int8),
        kernel_gb_per_second=kernels,
        disk_gb_per_second=disk.gb_per_second if disk else 1.0,
        disk_read_seconds=disk.read_seconds if disk else 2e-5,
        disk_latency_seconds=disk.latency_seconds if disk else 1e-4,
        basis="measured",
        **overheads,
    )
    measured = dataclasses.replace(computer, speeds=speeds)
    _latest[:] = [MachineReport(measured, instruction_set(), sweep, cliffs, f32, int8, disk)]
    return _latest[0]


def known_machine() -> MachineReport | None:
    """The latest measurement in this process."""
    return _latest[0] if _latest else None


def this_machine() -> MachineReport:
    return known_machine() or measure_machine()


def with_speeds(given: Machine | MachineReport | str | None) -> Machine:
    """A described machine as it is. This computer, or a changed copy of it, with its speeds
    measured."""
    computer = check_machine(given.machine if isinstance(given, MachineReport) else given)
    if computer.speeds:
        return computer
    speeds = this_machine().machine.speeds
    assert speeds
    basis = "extrapolation" if computer.basis == "described" else speeds.basis
    return dataclasses.replace(computer, speeds=dataclasses.replace(speeds, basis=basis))


def predict(
    model: Model | ModelSpec,
    *,
    machine: Machine | str | None = None,
    quant: str | None = None,
    position: int = 32,
    sockets: int = 1,
    **engine_options: Any,
) -> Prediction:
    """Decode speed by the cost model. For this computer, the first call runs the microbenchmarks.

    With several `sockets`, each is one `machine` and one stage of a pipeline over the layers.
    """
    computer = with_speeds(machine)
    if check_int("sockets", sockets, 1, 1024) > 1:
        return predict_pipeline(computer, model, quant, position, sockets, engine_options)
    return predict_on(computer, model, quant, position, engine_options)


def find_cliffs(sweep: Sequence[tuple[int, float]]) -> tuple[Cliff, ...]:
    """Each stretch over which the speed keeps falling, if it falls by a quarter or more in all."""
    # Noise only ever slows a point down, so a larger working set's speed is a floor for it.
    speeds = [max(speed for _, speed in sweep[index:]) for index in range(len(sweep))]
    cliffs = []
    top = 0
    for index in range(1, len(speeds) + 1):
        if index < len(speeds) and speeds[index] < 0.93 * speeds[index - 1]:
            continue
        before, after = speeds[top], speeds[index - 1]
        if before > _CLIFF_FALL * after:
            middle = next(i for i in range(top, index) if speeds[i] <= math.sqrt(before * after))
            cliffs.append(
                Cliff(round(math.sqrt(sweep[middle - 1][0] * sweep[middle][0])), before, after)
            )
        top = index
    return tuple(cliffs)


def _level_rates(
    computer: Machine, sweep: Sequence[tuple[int, float]], usable: float
) -> tuple[float, ...]:
    halves = [cache.size_bytes * (usable if cache.shared else 1) / 2 for cache in computer.caches]
    return tuple(min(sweep, key=lambda point: abs(math.log(point[0] / half)))[1] for half in halves)


def _typical(measure: Callable[[], float], times: int = 5) -> float:
    return statistics.median(measure() for _ in range(times))


def _digest_rate(quant: str, activations: str, tile: Any) -> float:
    """A matrix that stays in L2, so that only the kernel's arithmetic counts."""
    rows = 200 * KB // (32 * QUANTS[quant].block_bytes) // 16 * 16
    model = random_model(one_matrix(rows, 1024), quant=quant)
    with Engine(model, threads=1, tile=tile, activations=activations, context=32) as engine:
        seconds = next(s.seconds for s in timeline(engine, tokens=15).spans if s.operator == "head")
    return rows * 32 * QUANTS[quant].block_bytes / seconds / 1e9


def _overheads(cores: int) -> dict[str, float]:
    """From chains of tasks that stream next to nothing, and from one long scan."""

    def norms_and_tiny_matrices(net: Net) -> Value:
        x = net.embedding()
        for _ in net.layers():
            x = x + net.dense(x)
        return net.head(x)

    def step_seconds(layers: int, threads: int) -> tuple[float, int]:
        shape: dict[str, Any] = {"width": 64, "heads": 1, "dense_width": 64, "vocab_size": 64}
        spec = ModelSpec(wiring=norms_and_tiny_matrices, layers=layers, **shape)
        with Engine(random_model(spec), threads=threads, context=1) as engine:

            def once() -> float:
                started = time.perf_counter()
                engine._executor.decode(0, 0)
                return time.perf_counter() - started

            return _typical(once, 300), len(engine._executor.decoder.plan.tasks)

    short, few = step_seconds(1, 1)
    alone, many = step_seconds(64, 1)
    team, _ = step_seconds(64, min(cores, 2))
    small = (alone - short) / (many - few)
    spec = ModelSpec(width=128, layers=1, heads=2, dense_width=0, vocab_size=64)
    with Engine(random_model(spec), threads=1, context=512) as engine:
        scan = sum(s.seconds for s in timeline(engine, position=500).spans if s.operator == "scan")
    return {
        "small_task_seconds": small,
        "step_seconds": max(short - few * small, 1e-6),
        "wait_seconds": max((team - alone) / many, 1e-7),
        "scan_seconds": scan / (2 * 128 * 500),
    }
