"""The paper's eight claims, each against a control, and the comparison that it did not make."""

import dataclasses
import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from cflow.analysis.misses import matvec_misses, moment_at, simulate
from cflow.analysis.traffic import traffic
from cflow.errors import require
from cflow.formats.loading import load, save
from cflow.host.direct_io import DIRECT
from cflow.host.files import scratch_folder
from cflow.host.machine import machine
from cflow.host.units import MIB
from cflow.kernels.step import share
from cflow.measure.bench import bench
from cflow.measure.compare import Comparison, Configuration, compare
from cflow.measure.counters import counters
from cflow.measure.peers.rivals import is_installed, peer_process
from cflow.measure.ratios import FASTER, change, paired_ratio, take_turns
from cflow.measure.workload import EngineRunner, Workload
from cflow.model.isolated import one_matrix
from cflow.model.nodes import Embedding, Head
from cflow.model.presets import preset
from cflow.runtime.engine import Engine
from cflow.runtime.text import prompt_ids
from cflow.simd.jit import instruction_set
from cflow.studies.geometries import GEOMETRIES
from cflow.studies.scorecard import (
    FAILS,
    HOLDS,
    Finding,
    verdict,
    verdict_on_ratio,
)
from cflow.studies.timing_models import cloned_model, in_memory
from cflow.tasks.plan import Plan
from cflow.weights.layout import Layout
from cflow.weights.model import Model
from cflow.weights.random import random_model
from cflow.weights.sources import Progress, pack_all
from cflow.weights.tiles import PAPER_TILE, ROW_MAJOR

_STORY = (
    "Once upon a time, there was a little girl named Lily. She had a big red ball, and she "
    "liked to play with it in the park. One day, the ball rolled away."
)


@dataclass
class Lab:
    """What the claims share: a time budget, and one model too large for the caches."""

    quick: bool
    progress: Progress | None

    @functools.cached_property
    def model(self) -> Model:
        shape = {"layers": 8, "dense_width": 4096} if self.quick else {}
        return cloned_model(preset("standard", size="deep", **shape), "q4_0")

    @property
    def about(self) -> str:
        return (
            f"{self.model.spec.layers} layers of width {self.model.spec.width} with random weights"
        )

    def compare(self, a: Configuration, b: Configuration) -> Comparison:
        return compare(a, b, seconds=0.4 if self.quick else 4.0, progress=self.progress)


def only_chosen_experts(lab: Lab) -> Finding:
    spec = preset(
        "standard", layers=2, dense_width=0, vocab_size=256, experts=128, expert_width=128, top_k=8
    )
    chosen = random_model(spec)
    every = chosen.replace(top_k=128)
    counts = []
    for model in (every, chosen):
        with Engine(model, storage="disk", context=4) as engine:
            sequence = engine.sequence()
            for token in range(4):  # as in decoding: the tokens of one step would share their reads
                sequence.append([token])
            counts.append(engine.disk_bytes / 4)
    saving = counts[0] / counts[1]
    return Finding(
        f"{saving:.1f}× fewer expert bytes: {counts[0] / 1e6:.1f} MB a token falls to "
        f"{counts[1] / 1e6:.2f}. From RAM, decoding is {lab.compare(every, chosen).ratio} as fast.",
        "Measured: the bytes that the reader fetches, with top-8 of 128 experts against all 128.",
        HOLDS if saving >= 15.5 else FAILS,
    )


def tiles_cut_misses(lab: Lab) -> Finding:
    def saving(activations: str, computer: str | None, rows: int) -> float:
        plain, tiled = (
            matvec_misses(rows, 32768, tile=t, activations=activations, machine=computer).l1
            for t in (ROW_MAJOR, PAPER_TILE)
        )
        return plain / tiled

    rows = 1024 if lab.quick else 8192
    model = in_memory(random_model(one_matrix(rows, 32768)), PAPER_TILE)
    papers = saving("f32", "xeon-e5-2650", 8192)
    parts = []
    for activations in ("f32", "int8"):
        options: dict[str, Any] = {"threads": 1, "activations": activations, "context": 64}
        options["read_streams"] = 1  # as row-major has, so that only the layout differs
        with Engine(model, **options) as tiled, Engine(model, tile=ROW_MAJOR, **options) as plain:
            counts = [
                counters(engine, tokens=2).counts.get("L1 read misses") for engine in (plain, tiled)
            ]
            counted = f"{counts[0] / counts[1]:.2f}×" if counts[0] and counts[1] else "unavailable"
            against_rows = lab.compare(plain, tiled).ratio
            panels = {"model": model, "tile": (128, 32768), **options}
            against_panels = lab.compare(panels, tiled).ratio
        parts.append(
            f"Here with {activations}: {saving(activations, None, rows):.2f}× fewer (counters: "
            f"{counted}); speed {against_rows} "
            f"that of row-major, and {against_panels} that of the same panels without column tiles."
        )
    return Finding(
        f"{papers:.2f}× fewer L1 misses on the paper's Xeon with f32. {' '.join(parts)}",
        f"Misses simulated; time measured on one thread and one read stream, on {rows}×32768. It "
        "holds if the Xeon's ratio is within 15% of the paper's.",
        HOLDS if abs(papers / 7.29 - 1) < 0.15 else FAILS,
    )


def simd_matches(lab: Lab) -> Finding:
    model = load("arch2_4_combined")
    work = Workload(64)
    ids = prompt_ids(model, _STORY, len(_STORY))
    job = {"path": "arch2_4_combined", "ids": ids, "work": dataclasses.asdict(work)}
    with (
        Engine(model.replace(quant="f32")) as exact,
        Engine(model, threads=1) as engine,
        peer_process("cflow.measure.peers.portable", job, NUMBA_CPU_NAME="generic") as portable,
    ):
        ours = engine.logits(ids)
        references = {
            "float arithmetic": exact.logits(ids),
            "the portable path": np.array(portable.about["logits"]),
        }
        runners: list[Callable[[], float]] = [EngineRunner(engine, work), portable]
        speed = paired_ratio(*take_turns(runners, 6))
    parts = []
    good = True
    for name, reference in references.items():
        tops = (np.argsort(-logits)[:, :32] for logits in (ours, reference))
        shared = float(np.mean([len(set(a) & set(b)) for a, b in zip(*tops, strict=True)]))
        same = float(np.mean(ours.argmax(1) == reference.argmax(1)))
        parts.append(
            f"Against {name}: {shared:.1f} of the top 32, and the same argmax at {same:.0%}."
        )
        good &= shared >= 27 and same >= 0.9
    return Finding(
        f"{' '.join(parts)} {instruction_set()} is {speed} as fast as portable.",
        f"Measured on a shipped model over {len(ids)} positions; the portable path runs in a "
        "second process.",
        HOLDS if good else FAILS,
    )


def unfused(plan: Plan) -> Plan:
    """A barrier plan in which Q, K, V, gate and up each pass over the activations alone."""
    split = dataclasses.replace(plan, tasks=[], closures=[])
    for task in plan.tasks:
        passes = {"qkv": 3, "gate_up": 2}.get(task.operator, 1)
        for index in range(passes):
            op = task.operands
            if passes > 1:
                top, bottom = share(0, -(-op.last_row // op.unit_rows), index, passes)
                if top == bottom:  # a small matrix has too few rows for every pass
                    continue
                last_row = min(bottom * op.unit_rows, op.last_row)
                op = op._replace(first_row=top * op.unit_rows, last_row=last_row)
            waits = (len(split.tasks) - 1,) if split.tasks else ()
            split.add(dataclasses.replace(task, operands=op, waits=waits))
    return split


def fusing_helps(lab: Lab) -> Finding:
    with (
        Engine(lab.model, schedule="barrier", context=64) as fused,
        Engine(lab.model, schedule="barrier", context=64) as apart,
    ):
        executor = apart.executor
        executor.decoder = executor.bind(unfused(executor.decoder.plan))
        result = lab.compare(apart, fused)
        counts = []
        for plan in (executor.decoder.plan, fused.executor.decoder.plan):
            moment = moment_at(plan, executor.graph, 0, {}, np.random.default_rng(0))
            first_layer = [task for task in plan.tasks if executor.graph[task.node].layer == 0]
            missed = simulate(plan, executor.graph, first_layer, machine(), [moment], None)
            counts.append(missed.by_cause["activations"][0])
    saving = counts[0] / counts[1]
    return Finding(
        f"Fusing gives {1 / saving:.2f}× the L1 misses on activations, and {result.ratio} the "
        "speed. With tiles, every band reads the activations again, fused or not.",
        f"Misses simulated, time measured, on {lab.about}. The control runs the same rows as "
        "three and two separate tasks. It holds if either improves.",
        HOLDS if saving > 1.1 else verdict_on_ratio(result.ratio),
    )


def compute_order(lab: Lab) -> Finding:
    graph, source = lab.model.spec.graph, lab.model.weights.source
    nodes = random.Random(0).sample(graph.nodes, len(graph.nodes))
    layout = Layout.of(graph, source.quant_of, lab.model.layout().tile, nodes)
    shuffled = Model(lab.model.spec, pack_all(source, layout))

    def forward_share(model: Model) -> float:
        layout = model.layout()
        blocks = (node for node in graph.nodes if not isinstance(node, Embedding | Head))
        offsets = [
            e.offset
            for node in blocks
            for e in layout.entries_of(node).values()
            if not e.fused.experts
        ]
        return float(np.mean([a < b for a, b in pairwise(offsets)]))

    ordered = forward_share(lab.model)
    return Finding(
        f"{ordered:.0%} of steps between tensors go forward, against "
        f"{forward_share(shuffled):.0%} when blocks are shuffled. From RAM, compute order runs at "
        f"{lab.compare(shuffled, lab.model).ratio} the shuffled speed.",
        f"Offsets analytic, time measured, on {lab.about}. It holds if every step goes forward.",
        HOLDS if ordered == 1 else FAILS,
    )


def prefetch_helps(lab: Lab) -> Finding:
    results = []
    for streams, storage in ((1, "ram"), (1, "disk_blocking"), (2, "ram")):
        on = {"model": lab.model, "read_streams": streams, "storage": storage}
        results.append(lab.compare(on | {"prefetch_bytes": 0}, on))
    return Finding(
        f"With prefetch, decoding runs at {results[0].ratio} the speed from RAM, and "
        f"{results[1].ratio} with experts on disk. With two read streams, which the paper lacks, "
        f"it is {results[2].ratio} from RAM.",
        f"Measured on {lab.about}. The verdict is that from RAM, on one read stream.",
        verdict_on_ratio(results[0].ratio),
    )


def delays_pay(lab: Lab) -> Finding:
    plain, late = (traffic(preset(name)) for name in ("standard", "arch2_4_combined"))
    assert plain.law_bytes and late.law_bytes
    delayed = lab.model.replace(dense_delay=1, expert_delay=2)
    in_ram = lab.compare(lab.model, delayed)
    # The reader needs a core too, for the system's part in each read.
    options: dict[str, Any] = {
        "storage": "disk",
        "threads": max(1, machine().cores - 1),
        "context": 64,
    }
    with Engine(lab.model, **options) as waiting, Engine(delayed, **options) as staged:
        on_disk = lab.compare(waiting, staged)
    shorter = plain.law_bytes / late.law_bytes > 1.99 and late.path_bytes < plain.path_bytes
    return Finding(
        f"The law falls from {plain.law_bytes / MIB:.2f} to {late.law_bytes / MIB:.2f} MiB, and "
        f"the path from {plain.path_bytes / MIB:.2f} to {late.path_bytes / MIB:.2f}. "
        f"Delayed, decoding runs at {in_ram.ratio} the speed from RAM, and {on_disk.ratio} with "
        "experts on disk.",
        f"Bytes analytic, at paper size. Time measured on {lab.about}, by {staged.storage_mode}. "
        "It holds if the bytes fall and the disk run is faster.",
        verdict(holds=shorter and change(on_disk.ratio) == FASTER, fails=not shorter),
    )


def stage_major_helps(lab: Lab) -> Finding:
    options: dict[str, Any] = {"storage": "disk", "stream": "all", "context": 64}
    with scratch_folder() as folder:
        paths = [folder / "model.cflow", folder / "model.vflow"]
        for path in paths:
            save(lab.model.replace(dense_delay=1, expert_delay=2), path)
        with (
            Engine(load(paths[0]), **options) as layered,
            Engine(load(paths[1]), **options) as staged,
        ):
            require(
                staged.storage_mode == DIRECT,
                f"Reads cannot be made cold here: {staged.storage_mode}.",
            )
            result = lab.compare(layered, staged)
    return Finding(
        f".vflow runs at {result.ratio} the speed of .cflow ({result.a_tokens_per_second:.1f} "
        "tok/s).",
        f"Measured on {lab.about}, with every block read by direct I/O, in file order and ahead "
        "of compute.",
        verdict_on_ratio(result.ratio),
    )


def faster_than_llama_cpp(lab: Lab) -> Finding:
    require(
        is_installed("llama.cpp"),
        'llama.cpp is not installed. In the project\'s folder, run: pip install ".[bench]"',
    )
    model = cloned_model(GEOMETRIES["smollm2-135m"], "q4_0")
    result = bench(
        model, against="llama.cpp", tokens=16 if lab.quick else 128, rounds=4 if lab.quick else 9
    )
    (ours, peer), ratio = result.engines, result.ratio
    assert ratio
    return Finding(
        f"{ratio}: {ours.tokens_per_second:.0f} tok/s against {peer.tokens_per_second:.0f}.",
        f"Measured in turns with {peer.engine}, on {result.threads} threads, on the same random "
        "Q4_0 weights in SmolLM2-135M's shape.",
        verdict_on_ratio(ratio),
    )


# (claim, what its source reports, our test)
PAPER_CLAIMS = [
    (
        "Only the top-k experts are read",
        "16× fewer expert bytes with top-8 of 128",
        only_chosen_experts,
    ),
    ("Tiles cut L1 read misses", "7.29×, on a Xeon E5-2650", tiles_cut_misses),
    ("SIMD Q4 kernels match the reference", "27 of the top 32, and the same argmax", simd_matches),
    ("Fused QKV and gate+up save loads of the activations", "holds; no figure", fusing_helps),
    ("The file is in compute order", "holds by construction", compute_order),
    ("Software prefetch helps", "refuted: 4% slower when bound by storage", prefetch_helps),
    (
        "Delays cut the critical path, and hide the disk",
        "9.00 to 4.50 MB; up to 1.68× from disk",
        delays_pay,
    ),
    ("The stage-major .vflow helps read-ahead", "inconclusive", stage_major_helps),
    (
        "The engine is faster than llama.cpp",
        "5.94 against 4.75 tok/s, on different models",
        faster_than_llama_cpp,
    ),
]
