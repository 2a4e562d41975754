"""Claims 13 to 15, of cache-resident inference: decoupled attention, batches and large caches."""

from collections.abc import Sequence
from typing import Any

from cflow.analysis.traffic import traffic
from cflow.errors import require
from cflow.host.machine import machine
from cflow.host.units import MIB, size_text
from cflow.kernels.groups import GROUP
from cflow.measure.bench import bench
from cflow.measure.estimate import Ratio
from cflow.measure.peers.rivals import is_installed
from cflow.measure.prediction import predict
from cflow.measure.ratios import paired_ratio, typical
from cflow.measure.workload import Workload
from cflow.studies.geometries import GEOMETRIES
from cflow.studies.lab import Lab, typical_curve
from cflow.studies.rules import verdict_on_ratio, verdict_on_threshold
from cflow.studies.scorecard import PREDICTED, UNTESTABLE, Claim, Curves, Plot, figure
from cflow.weights.timing_models import cloned_model

DECOUPLING = Claim(
    13,
    "Cache-resident: attention on cores of its own is faster",
    "1.00 to 1.16× from that alone; 2.04 to 11.51× llama.cpp in all, on sockets with 1 GB of L3",
)
BATCH = Claim(
    14,
    "Cache-resident: several sequences share one pass over the weights",
    "no figure; its pipeline keeps several in flight",
)
PIPELINE = Claim(
    15,
    "Cache-resident: a model spread over the caches of several CPUs is many times as fast",
    "13.9× llama.cpp, by its analytical model",
)

_SMOLLM2 = GEOMETRIES["smollm2-135m"]
_SHARED_CORES = ("barrier", "dataflow")  # the schedules in which every core does every kind of work
# "decoupled" splits the sequences into two groups. With this many, each group fills the widest
# kernel, so both sides multiply with the same one.
SEQUENCES = 2 * GROUP
# "decoupled" gives attention a quarter of the cores, but at least one. With fewer cores than
# these, that is too large a share.
_FEWEST_CORES = 4


def schedules(lab: Lab) -> Claim:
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
        speeds = lab.speeds(runs)
        for name, speed in typical_curve(names, speeds):
            curves[place].setdefault(name, []).append((f"{sequences} at once", 1e3 / speed))
        return speeds

    # Without a context, attention would have no work to take to its own cores.
    in_context = Workload(2 if lab.quick else 8, 128)
    *shared, apart = race("In cache", (*_SHARED_CORES, "decoupled"), SEQUENCES, in_context)
    gain = paired_ratio(apart, max(shared, key=typical))
    others = []
    work = Workload(4, 0) if lab.quick else Workload(32, 128)
    for place, model in models.items():
        barrier, dataflow = race(place, _SHARED_CORES, 1, work)
        case = f"{place} ({size_text(traffic(model.spec).streamed_bytes)} of weights)"
        over_barrier = paired_ratio(dataflow, barrier)
        others.append(figure(f"{case}, speed of dataflow against barrier", over_barrier))
        if not lab.quick and is_installed("llama.cpp"):
            peer = bench(model, against="llama.cpp", tokens=work.tokens, depth=work.depth, **pinned)
            assert peer.ratio
            milliseconds = 1e3 / typical(dataflow) * peer.ratio.value
            curves[place]["llama.cpp"] = [("1 at once", milliseconds)]
            others.append(figure(f"{case}, speed against llama.cpp", peer.ratio))
    return DECOUPLING.tested(
        judge_decoupling(gain, cores),
        judged=[
            figure(f"Cores of the test machine (a fair test needs {_FEWEST_CORES})", cores, ""),
            figure("Speed with attention on cores of its own", gain),
        ],
        others=others,
        method=f"Measured on {cores} workers, each held on one core, with random weights that fit "
        f"the cache. There are {SEQUENCES} sequences, so that both sides multiply {GROUP} at a "
        "time. The control is the faster of the two schedules in which all cores share all work: "
        "a task waits only for its inputs (dataflow), or for every task before it (barrier). The "
        "other figures are for one sequence, and are not judged.",
        plots=[Plot(f"{place}: sequences", "ms a token", curves[place]) for place in models],
    )


def judge_decoupling(gain: Ratio, cores: int) -> str:
    return verdict_on_ratio(gain) if cores >= _FEWEST_CORES else UNTESTABLE


def batches(lab: Lab) -> Claim:
    model = cloned_model(_SMOLLM2, "q4_0")
    counts = (1, 8) if lab.quick else (1, 2, 4, 8, 16)
    work = Workload(4 if lab.quick else 16)
    speeds = lab.speeds([(model, work, {"sequences": count}) for count in counts])
    gain = paired_ratio(speeds[counts.index(8)], speeds[0])
    curves = {"measured": typical_curve(counts, speeds)}
    return BATCH.tested(
        judge_batch(gain),
        judged=[figure("Tokens per second of 8 sequences at once, against one", gain)],
        method="Measured from RAM, in SmolLM2-135M's shape with random weights. If nothing were "
        "shared, the ratio would be 1. The claim holds at 1.8× or more, which is our own "
        "threshold.",
        plots=[Plot("sequences at once", "tokens per second, in all", curves)],
    )


def judge_batch(gain: Ratio) -> str:
    return verdict_on_threshold(gain, 1.8)


def pipelines(lab: Lab) -> Claim:
    server = machine("1gb-cache-server")
    small = GEOMETRIES["llama-3.2-3b"]
    ordinary = server.replace(l3_bytes=96 * MIB)
    latency: Curves = {}
    throughput: Curves = {}
    for spec in (small, GEOMETRIES["llama-2-7b"]):
        for sockets in (2, 4, 8) if lab.quick else (2, 3, 4, 6, 8, 12, 16):
            lab.allow_cancel()
            result = predict(spec, machine=server, sockets=sockets, position=255)
            latency.setdefault(spec.name, []).append((sockets, 1e3 * result.seconds))
            throughput.setdefault(spec.name, []).append((sockets, result.tokens_per_second))
    caches: Curves = {}
    for position, batch in ((255, 1), (4095, 1), (255, 8)):
        points = caches[f"{position + 1} positions, {batch} at once"] = []
        for size in (96, 1152) if lab.quick else (32, 96, 256, 512, 1152, 2304):
            socket = server.replace(l3_bytes=size * MIB)
            result = predict(small, machine=socket, sockets=4, position=position, sequences=batch)
            points.append((size, result.tokens_per_second))
    short, long = (
        predict(small, machine=ordinary, sockets=4, position=at).seconds
        / predict(small, machine=server, sockets=4, position=at).seconds
        for at in (255, 32767)
    )
    name = "Speed with 1,152 MiB of L3 a CPU, against 96 MiB"
    return PIPELINE.tested(
        UNTESTABLE,  # because the figures are only predicted
        judged=[figure(f"{name}, at 256 tokens of context", short, "×", PREDICTED)],
        others=[figure(f"{name}, at 32,768 tokens of context", long, "×", PREDICTED)],
        method="Predicted by the cost model, for Llama-3.2-3B in Q4_0 on 4 CPUs of a server whose "
        "bandwidths are assumed. Each CPU (a socket) runs some of the layers (a stage). In the "
        "longer context the KV cache no longer fits. No such machine was measured, so the "
        "prediction settles nothing.",
        plots=[
            Plot("sockets, one stage each", "ms a token", latency, "y"),
            Plot("sockets, one stage each", "tokens per second, in all", throughput, "y"),
            Plot("MiB of L3, on each of 4 sockets", "tok/s, Llama-3.2-3B", caches, "xy"),
        ],
    )
