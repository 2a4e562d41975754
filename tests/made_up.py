"""Results that are made up, for the views to draw."""

import dataclasses

import cflow
from cflow.analysis.cost import Prediction
from cflow.analysis.misses import Misses
from cflow.host.machine import Speeds, check_machine
from cflow.measure.machine.cliffs import Cliff
from cflow.measure.machine.this_machine import MachineReport
from cflow.measure.timeline import DISK_STALL, WAIT, Span, Timeline
from cflow_lab.drawing.answer import Picture

SPEC = cflow.preset("standard", size="paper", dense_delay=1, expert_delay=2)

GRAPH = SPEC.graph

NODE = next(node.name for node in GRAPH.nodes if node.kind == "dense")

NO_DAG = Picture("", 600, 150)

PLAIN = Prediction(100.0, 0.01, 1.0, "a computer", False)

KERNELS = {
    "q4_0 × int8": 20.0,
    "q4_0 × f32": 6.0,
    "q8_0 × int8": 38.0,
    "q8_0 × f32": 12.0,
    "ternary × int8": 11.0,
    "f32 × f32": 45.0,
}

MISSES = Misses(
    900,
    300,
    None,
    {"weights": (600, 300), "activations": (200, 0), "KV cache": (100, 0)},
    {"up": (700, 200), "down": (200, 100)},
    ((900, 300),),
    "a computer",
    False,
)


def machine_report():
    speeds = Speeds(11, 20, (90, 60, 30), 1, 1, KERNELS, 1, 1, 1, 1, 1, 1, 1, "measured")
    xeon = check_machine("xeon-e5-2650")
    machine = dataclasses.replace(xeon, speeds=speeds)
    sweep = ((1 << 14, 90.0), (1 << 20, 30.0), (1 << 28, 10.0))
    return MachineReport(machine, "avx2", sweep, (Cliff(1 << 24, 30, 10),), 90.0, 250.0, None)


def recording(seconds, workers=1, *, disk=False):
    spans = [
        span
        for thread in (f"worker {number}" for number in range(workers))
        for span in (
            Span(thread, NODE, "dense", "up", 0, seconds / 2),
            Span(thread, NODE, DISK_STALL if disk else WAIT, "stop", seconds / 2, seconds),
        )
    ]
    if disk:
        spans += [Span(f"reader {n}", NODE, "read", "read", seconds / 2, seconds) for n in (0, 1)]
    return Timeline(tuple(spans), seconds, workers)


def cached_recording():
    """Experts that arrive in every way, for both nodes of a split layer."""
    ways = {
        "experts.0": ["hit"] * 3 + ["guess", "wasted"],
        "late_experts.0": ["hit", "read", "guess"],
    }
    spans = [
        Span("reader 0", node, "read", way, 0.001 * n, 0.001 * (n + (way != "hit")))
        for node in ways
        for n, way in enumerate(ways[node])
    ]
    spans.append(Span("worker 0", "experts.0", "experts", "guess router", 0, 0.001))
    return Timeline((*recording(0.01).spans, *spans), 0.01, 1)
