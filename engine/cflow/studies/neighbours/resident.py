"""Cache-resident execution: pinned shards, decoupled attention, and a pipeline of large caches."""

import statistics
from typing import Any

from cflow.analysis.traffic import traffic
from cflow.errors import require
from cflow.host.machine import machine
from cflow.host.units import MIB, size_text
from cflow.measure.bench import bench
from cflow.measure.peers.rivals import is_installed
from cflow.measure.prediction import predict
from cflow.measure.ratios import paired_ratio
from cflow.measure.workload import Workload
from cflow.studies.geometries import GEOMETRIES
from cflow.studies.neighbours.study import (
    Budget,
    Curves,
    Plot,
    Study,
    curve,
    medians,
    speeds_in_turns,
)
from cflow.studies.scorecard import (
    UNTESTABLE,
    verdict_on_ratio,
    verdict_on_threshold,
)
from cflow.studies.timing_models import cloned_model
from cflow.weights.model import Model

_SMOLLM2 = GEOMETRIES["smollm2-135m"]
_SCHEDULES = ("barrier", "dataflow", "decoupled")


def schedules(budget: Budget) -> Study:
    require(machine().cores > 1, "Schedules differ only with two or more cores.")
    shape = _SMOLLM2.replace(heads=8, kv_heads=4, head_dim=64, vocab_size=2048)
    fitting = max(1, min(30, machine().caches[-1].size_bytes // (8 * MIB)))
    work = Workload(4, 0) if budget.quick else Workload(32, 128)
    pinned: dict[str, Any] = {"pin": True, "threads": machine().cores}
    curves: Curves = {}

    def race(model: Model, place: str, sequences: int) -> dict[str, list[float]]:
        options = pinned | {"sequences": sequences}
        runs = [(model, work, options | {"schedule": name}) for name in _SCHEDULES]
        speeds = speeds_in_turns(budget, runs)
        for name, speed in zip(_SCHEDULES, medians(speeds), strict=True):
            curves.setdefault(name, []).append((f"{place}, {sequences} at once", 1e3 / speed))
        return dict(zip(_SCHEDULES, speeds, strict=True))

    parts, gains = [], {}
    for place, layers in (("In cache", fitting), ("From RAM", 48)):
        model = cloned_model(shape.replace(layers=layers), "q4_0")
        one, four = race(model, place, 1), race(model, place, 4)
        gains[place] = paired_ratio(four["decoupled"], four["barrier"])
        parts.append(
            f"{place} ({size_text(traffic(model.spec).streamed_bytes)}): ready signals give "
            f"{paired_ratio(one['dataflow'], one['barrier'])} the speed of barriers, and "
            f"decoupling with 4 sequences {gains[place]}."
        )
        if not budget.quick and is_installed("llama.cpp"):
            peer = bench(model, against="llama.cpp", tokens=work.tokens, depth=work.depth, **pinned)
            assert peer.ratio
            milliseconds = 1e3 / statistics.median(one["dataflow"]) * peer.ratio.value
            curves.setdefault("llama.cpp", []).append((f"{place}, 1 at once", milliseconds))
            parts.append(f"Dataflow is {peer.ratio} as fast as llama.cpp.")
    return Study(
        "Cache-resident: attention on cores of its own is faster",
        "1.00 to 1.16× from that alone; 2.04 to 11.51× llama.cpp in all, on sockets with 1 GB of "
        "L3",
        " ".join(parts),
        f"Measured on {machine().cores} pinned workers with random weights. The verdict is for "
        "decoupling, in cache.",
        verdict_on_ratio(gains["In cache"]),
        [Plot("model and sequences", "ms a token", curves, "y")],
    )


def batches(budget: Budget) -> Study:
    model = cloned_model(_SMOLLM2, "q4_0")
    counts = (1, 8) if budget.quick else (1, 2, 4, 8, 16)
    work = Workload(4 if budget.quick else 32)
    speeds = speeds_in_turns(budget, [(model, work, {"sequences": count}) for count in counts])
    gain = paired_ratio(speeds[counts.index(8)], speeds[0])
    return Study(
        "Cache-resident: several sequences share one pass over the weights",
        "no figure; its pipeline keeps several in flight",
        f"8 sequences at once give {gain} the tokens per second of one.",
        "Measured from RAM, in SmolLM2-135M's shape with random weights. It holds at 1.8× or more.",
        verdict_on_threshold(gain, 1.8),
        [
            Plot(
                "sequences at once",
                "tokens per second, in all",
                {"measured": curve(counts, medians(speeds))},
            )
        ],
    )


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
        "Cache-resident: a model that fits the caches of a pipeline is many times as fast",
        "13.9× llama.cpp, by its analytical model",
        f"On 4 sockets, 1,152 MiB of L3 each makes Llama-3.2-3B {short:.1f}× as fast as 96 MiB "
        f"does at 256 positions, and {long:.1f}× at 32,768, since a stage's KV cache does not "
        "shrink.",
        "Predicted by extrapolation, for a described server with assumed bandwidths, in Q4_0. No "
        "such machine was measured.",
        UNTESTABLE,
        [
            Plot("sockets, one stage each", "ms a token", latency, "y"),
            Plot("sockets, one stage each", "tokens per second, in all", throughput, "y"),
            Plot("MiB of L3, on each of 4 sockets", "tok/s, Llama-3.2-3B", caches, "xy"),
        ],
    )
