"""Cache-resident execution: pinned shards, decoupled attention, and a pipeline of large caches."""

from collections.abc import Sequence
from typing import Any

from cflow.analysis.traffic import traffic
from cflow.errors import require
from cflow.host.machine import machine
from cflow.host.units import MIB, size_text
from cflow.kernels.panels import GROUP
from cflow.measure.bench import bench
from cflow.measure.estimate import Ratio
from cflow.measure.peers.rivals import is_installed
from cflow.measure.prediction import predict
from cflow.measure.ratios import paired_ratio, typical
from cflow.measure.workload import Workload
from cflow.studies.geometries import GEOMETRIES
from cflow.studies.neighbours.study import (
    Budget,
    Curves,
    Plot,
    Study,
    curve,
    speeds_in_turns,
    typical_speeds,
)
from cflow.studies.scorecard import (
    UNTESTABLE,
    verdict_on_ratio,
    verdict_on_threshold,
)
from cflow.studies.timing_models import cloned_model

_SMOLLM2 = GEOMETRIES["smollm2-135m"]
_SHARED_CORES = ("barrier", "dataflow")  # the schedules in which every core does every kind of work
# "decoupled" splits the sequences into two groups. With this many, each group fills the widest
# kernel, so both sides multiply with the same one.
SEQUENCES = 2 * GROUP
# It gives attention a quarter of the cores, but at least one. Of fewer, that is too large a share.
_FEWEST_CORES = 4


def schedules(budget: Budget) -> Study:
    cores = machine().cores
    require(cores > 1, f"Attention needs cores of its own: {_FEWEST_CORES} or more in all.")
    shape = _SMOLLM2.replace(heads=8, kv_heads=4, head_dim=64, vocab_size=2048)
    fitting = max(1, min(30, machine().caches[-1].size_bytes // (8 * MIB)))
    models = {
        place: cloned_model(shape.replace(layers=layers), "q4_0")
        for place, layers in (("In cache", fitting), ("From RAM", 48))
    }
    pinned: dict[str, Any] = {"pin": True, "threads": cores}
    curves: dict[str, Curves] = {place: {} for place in models}

    def race(place: str, names: Sequence[str], sequences: int, work: Workload) -> list[list[float]]:
        options = pinned | {"sequences": sequences}
        runs = [(models[place], work, options | {"schedule": name}) for name in names]
        speeds = speeds_in_turns(budget, runs)
        for name, speed in zip(names, typical_speeds(speeds), strict=True):
            curves[place].setdefault(name, []).append((f"{sequences} at once", 1e3 / speed))
        return speeds

    # Without a context, attention would have no work to take to its own cores.
    in_context = Workload(2 if budget.quick else 8, 128)
    *shared, apart = race("In cache", (*_SHARED_CORES, "decoupled"), SEQUENCES, in_context)
    gain = paired_ratio(apart, max(shared, key=typical))
    parts = [f"With attention on cores of its own, decoding runs at {gain} the speed."]
    if cores < _FEWEST_CORES:
        parts.insert(
            0, f"A fair test needs {_FEWEST_CORES} cores, and the test machine has {cores}."
        )
    work = Workload(4, 0) if budget.quick else Workload(32, 128)
    for place, model in models.items():
        barrier, dataflow = race(place, _SHARED_CORES, 1, work)
        parts.append(
            f"{place} ({size_text(traffic(model.spec).streamed_bytes)} of weights), one sequence "
            f"runs at {paired_ratio(dataflow, barrier)} the speed if a task waits only for its "
            "inputs (dataflow), and not for every task before it (barrier)."
        )
        if not budget.quick and is_installed("llama.cpp"):
            peer = bench(model, against="llama.cpp", tokens=work.tokens, depth=work.depth, **pinned)
            assert peer.ratio
            milliseconds = 1e3 / typical(dataflow) * peer.ratio.value
            curves[place]["llama.cpp"] = [("1 at once", milliseconds)]
            parts.append(f"That is {peer.ratio} the speed of llama.cpp.")
    return Study(
        "Cache-resident: attention on cores of its own is faster",
        "1.00 to 1.16× from that alone; 2.04 to 11.51× llama.cpp in all, on sockets with 1 GB of "
        "L3",
        " ".join(parts),
        f"Measured on {cores} workers, each held on one core, with random weights that fit the "
        f"cache. There are {SEQUENCES} sequences, so that both sides multiply {GROUP} at a time. "
        "The control is the faster of the two schedules in which all cores share all work. The "
        "figures for one sequence are not judged.",
        judge_decoupling(gain, cores),
        [Plot(f"{place}: sequences", "ms a token", curves[place]) for place in models],
    )


def judge_decoupling(gain: Ratio, cores: int) -> str:
    return verdict_on_ratio(gain) if cores >= _FEWEST_CORES else UNTESTABLE


def batches(budget: Budget) -> Study:
    model = cloned_model(_SMOLLM2, "q4_0")
    counts = (1, 8) if budget.quick else (1, 2, 4, 8, 16)
    work = Workload(4 if budget.quick else 16)
    speeds = speeds_in_turns(budget, [(model, work, {"sequences": count}) for count in counts])
    gain = paired_ratio(speeds[counts.index(8)], speeds[0])
    return Study(
        "Cache-resident: several sequences share one pass over the weights",
        "no figure; its pipeline keeps several in flight",
        f"8 sequences at once give {gain} the tokens per second of one.",
        "Measured from RAM, in SmolLM2-135M's shape with random weights. If nothing were shared, "
        "the ratio would be 1. The claim holds at 1.8× or more, which is our own threshold.",
        judge_batch(gain),
        [
            Plot(
                "sequences at once",
                "tokens per second, in all",
                {"measured": curve(counts, typical_speeds(speeds))},
            )
        ],
    )


def judge_batch(gain: Ratio) -> str:
    return verdict_on_threshold(gain, 1.8)


def pipelines(budget: Budget) -> Study:
    server = machine("1gb-cache-server")
    small = GEOMETRIES["llama-3.2-3b"]
    ordinary = server.replace(l3_bytes=96 * MIB)
    latency: Curves = {}
    throughput: Curves = {}
    for spec in (small, GEOMETRIES["llama-2-7b"]):
        for sockets in (2, 4, 8) if budget.quick else (2, 3, 4, 6, 8, 12, 16):
            budget.check()
            result = predict(spec, machine=server, sockets=sockets, position=255)
            latency.setdefault(spec.name, []).append((sockets, 1e3 * result.seconds))
            throughput.setdefault(spec.name, []).append((sockets, result.tokens_per_second))
    caches: Curves = {}
    for position, batch in ((255, 1), (4095, 1), (255, 8)):
        points = caches[f"{position + 1} positions, {batch} at once"] = []
        for size in (96, 1152) if budget.quick else (32, 96, 256, 512, 1152, 2304):
            socket = server.replace(l3_bytes=size * MIB)
            result = predict(small, machine=socket, sockets=4, position=position, sequences=batch)
            points.append((size, result.tokens_per_second))
    short, long = (
        predict(small, machine=ordinary, sockets=4, position=at).seconds
        / predict(small, machine=server, sockets=4, position=at).seconds
        for at in (255, 32767)
    )
    return Study(
        "Cache-resident: a model spread over the caches of several CPUs is many times as fast",
        "13.9× llama.cpp, by its analytical model",
        f"On 4 CPUs with 1,152 MiB of L3 each, Llama-3.2-3B would be {short:.1f}× as fast as with "
        f"96 MiB each. That is with 256 tokens of context. With 32,768 it is {long:.1f}×, because "
        "the KV cache no longer fits.",
        "Predicted by the cost model, in Q4_0, for a server whose bandwidths are assumed. Each CPU "
        "(a socket) runs some of the layers (a stage). No such machine was measured, so the row "
        "is not judged.",
        UNTESTABLE,
        [
            Plot("sockets, one stage each", "ms a token", latency, "y"),
            Plot("sockets, one stage each", "tokens per second, in all", throughput, "y"),
            Plot("MiB of L3, on each of 4 sockets", "tok/s, Llama-3.2-3B", caches, "xy"),
        ],
    )
