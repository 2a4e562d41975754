"""Cache-resident execution: pinned shards, decoupled attention, and a pipeline of large caches."""

from cflow.analysis.traffic import traffic
from cflow.errors import require
from cflow.experiments.geometries import GEOMETRIES
from cflow.experiments.neighbours.study import (
    Budget,
    Curves,
    Plot,
    Study,
    cloned_model,
    medians,
    speeds_in_turns,
)
from cflow.experiments.scorecard import FAILS, HOLDS, INCONCLUSIVE, UNTESTABLE, verdict_on_ratio
from cflow.host.machine import MB, machine, size_text
from cflow.measure.bench import bench
from cflow.measure.microbenchmarks import predict
from cflow.measure.peers import is_installed
from cflow.measure.ratios import paired_ratio
from cflow.measure.workload import Workload

_SMOLLM2 = GEOMETRIES["smollm2-135m"]
_SCHEDULES = ("barrier", "dataflow", "decoupled")


def schedules(budget: Budget) -> Study:
    require(machine().cores > 1, "Schedules differ only with two or more cores.")
    shape = _SMOLLM2.replace(heads=8, kv_heads=4, head_dim=64, vocab_size=2048)
    fitting = max(1, min(30, machine().caches[-1].size_bytes // (8 * MB)))
    curves: Curves = {}
    parts = []
    gains = []
    for place, spec in (
        ("in cache", shape.replace(layers=fitting)),
        ("from RAM", shape.replace(layers=48)),
    ):
        model = cloned_model(spec, "q4_0")
        work = Workload(4, 0) if budget.quick else Workload(32, 128)
        for count in (1, 4):
            runs = [
                (
                    model,
                    work,
                    {"schedule": name, "sequences": count, "pin": True, "threads": machine().cores},
                )
                for name in _SCHEDULES
            ]
            speeds = speeds_in_turns(budget, runs)
            label = f"{place}, {count} at once"
            for name, speed in zip(_SCHEDULES, medians(speeds), strict=True):
                curves.setdefault(name, []).append((label, 1e3 / speed))
            if count == 1:
                alone = medians(speeds)[1]
                signals = paired_ratio(speeds[1], speeds[0])
        gains.append(paired_ratio(speeds[2], speeds[0]))
        parts.append(
            f"{place[0].upper()}{place[1:]} ({size_text(traffic(spec).streamed_bytes)}): ready "
            f"signals give {signals} the speed of barriers, and decoupling with 4 sequences "
            f"{gains[-1]}."
        )
        if not budget.quick and is_installed("llama.cpp"):
            result = bench(
                model,
                against="llama.cpp",
                tokens=work.tokens,
                depth=work.depth,
                pin=True,
                threads=machine().cores,
            )
            assert result.ratio
            curves.setdefault("llama.cpp", []).append(
                (f"{place}, 1 at once", 1e3 / alone * result.ratio.value)
            )
            parts.append(f"Dataflow is {result.ratio} as fast as llama.cpp.")
    return Study(
        "Cache-resident: attention on cores of its own is faster",
        "1.00 to 1.16× from that alone; 2.04 to 11.51× llama.cpp in all, on sockets with 1 GB of "
        "L3",
        " ".join(parts),
        f"Measured on {machine().cores} pinned workers with random weights. The verdict is for "
        "decoupling, in cache.",
        verdict_on_ratio(gains[0]),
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
        HOLDS if gain.low >= 1.8 else FAILS if gain.high < 1.8 else INCONCLUSIVE,
        [
            Plot(
                "sequences at once",
                "tokens per second, in all",
                {"measured": list(zip(counts, medians(speeds), strict=True))},
            )
        ],
    )


def pipelines(budget: Budget) -> Study:
    server = machine("1gb-cache-server")
    small = GEOMETRIES["llama-3.2-3b"]
    ordinary = server.replace(l3_bytes=96 * MB)
    latency: Curves = {}
    throughput: Curves = {}
    for spec in (small, GEOMETRIES["llama-2-7b"]):
        for sockets in (2, 4, 8) if budget.quick else (2, 3, 4, 6, 8, 12, 16):
            budget.check()
            result = predict(spec, machine=server, sockets=sockets, position=255)
            latency.setdefault(spec.name, []).append((sockets, 1e3 * result.seconds))
            throughput.setdefault(spec.name, []).append((sockets, result.tokens_per_second))
    caches = {
        f"{position + 1} positions, {batch} at once": [
            (
                size,
                predict(
                    small,
                    machine=server.replace(l3_bytes=size * MB),
                    sockets=4,
                    position=position,
                    sequences=batch,
                ).tokens_per_second,
            )
            for size in ((96, 1152) if budget.quick else (32, 96, 256, 512, 1152, 2304))
        ]
        for position, batch in ((255, 1), (4095, 1), (255, 8))
    }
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
