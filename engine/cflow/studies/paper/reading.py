"""Claims 1, 5, 7 and 8: which weights are read, in what order, and when."""

import random
from itertools import pairwise
from typing import Any

import numpy as np

from cflow.analysis.traffic import traffic
from cflow.blocks.embedding.node import Embedding
from cflow.blocks.head.node import Head
from cflow.errors import require
from cflow.formats.loading import load
from cflow.formats.saving import save
from cflow.host.direct_io import DIRECT
from cflow.host.files import scratch_folder
from cflow.host.machine import machine
from cflow.host.units import MIB
from cflow.measure.estimate import Ratio
from cflow.model.presets import preset
from cflow.runtime.engine import Engine
from cflow.studies.lab import Lab
from cflow.studies.rules import verdict_on_ratio
from cflow.studies.scorecard import ANALYTIC, FAILS, HOLDS, UNTESTABLE, Claim, figure
from cflow.weights.layout import Layout
from cflow.weights.model import Model
from cflow.weights.packing import pack_all
from cflow.weights.random import random_model

CHOSEN_EXPERTS = Claim(
    1, "Only the top-k experts are read", "16× fewer expert bytes with top-8 of 128"
)
ORDER = Claim(5, "The file holds the weights in the order of their use", "yes, by construction")
DELAYS = Claim(
    7,
    "Delays cut the critical path, and hide the disk",
    "9.00 to 4.50 MB; up to 1.68× as fast from disk",
)
STAGE_MAJOR = Claim(
    8,
    "Ordering the file by stage (.vflow) speeds up reading ahead",
    "its own test was inconclusive",
)

_FROM_DISK: dict[str, Any] = {"storage": "disk", "context": 64}


def only_chosen_experts(lab: Lab) -> Claim:
    def bytes_per_token(model: Model) -> float:
        with Engine(model, storage="disk", context=4) as engine:
            sequence = engine.sequence()
            for token in range(4):  # as in decoding: the tokens of one step would share their reads
                sequence.append([token])
            return engine.disk_bytes / 4

    spec = preset(
        "standard", layers=2, dense_width=0, vocab_size=256, experts=128, expert_width=128, top_k=8
    )
    chosen = random_model(spec)
    every = chosen.replace(top_k=128)
    all_bytes, chosen_bytes = bytes_per_token(every), bytes_per_token(chosen)
    saving = all_bytes / chosen_bytes
    return CHOSEN_EXPERTS.tested(
        judge_expert_bytes(saving),
        judged=[figure("Saving in the bytes of experts that a token reads", saving)],
        others=[
            figure("A token reads, with 8 experts", chosen_bytes / 1e6, "MB"),
            figure("A token reads, with all experts", all_bytes / 1e6, "MB"),
            figure("Speed from RAM, against all experts", lab.gain(every, chosen)),
        ],
        method="We count the bytes that are fetched from the disk when a token uses 8 of 128 "
        "experts, and when it uses all. The count is exact, so it has no interval and should be "
        "the same on every computer. The claim holds at 15.5× or more. The speed is not judged.",
    )


def judge_expert_bytes(saving: float) -> str:
    return HOLDS if saving >= 15.5 else FAILS


def compute_order(lab: Lab) -> Claim:
    ordered, control = lab.model, shuffled(lab.model)
    forward = forward_share(ordered)
    return ORDER.tested(
        judge_order(forward),
        judged=[figure("Moves to the next tensor that go forward", 100 * forward, "%", ANALYTIC)],
        others=[
            figure("With the blocks shuffled", 100 * forward_share(control), "%", ANALYTIC),
            figure("Speed from RAM, against shuffled blocks", lab.gain(control, ordered)),
        ],
        method="The claim holds if every move from one tensor to the next goes forward in the "
        "file. That is worked out from the file's layout, so the verdict cannot vary with your "
        f"computer. The speed is measured on {lab.about}, and is not judged.",
    )


def judge_order(forward: float) -> str:
    return HOLDS if forward == 1 else FAILS


def shuffled(model: Model) -> Model:
    """The same model, with its blocks stored in a random order."""
    graph, source = model.spec.graph, model.weights.source
    nodes = random.Random(0).sample(graph.nodes, len(graph.nodes))
    layout = Layout.of(graph, source.quant_of, model.layout().tile, nodes)
    return Model(model.spec, pack_all(source, layout))


def forward_share(model: Model) -> float:
    """The share of moves from a tensor to the next one in use that go forward in the file.

    Experts are left out, because they have no fixed order.
    """
    layout = model.layout()
    offsets = [
        entry.offset
        for node in model.spec.graph.nodes
        if not isinstance(node, Embedding | Head)
        for entry in layout.entries_of(node).values()
        if not entry.fused.experts
    ]
    return float(np.mean([a < b for a, b in pairwise(offsets)]))


def delays_pay(lab: Lab) -> Claim:
    plain, late = (traffic(preset(name)) for name in ("standard", "arch2_4_combined"))
    assert plain.law_bytes and late.law_bytes
    is_shorter = plain.law_bytes / late.law_bytes > 1.99 and late.path_bytes < plain.path_bytes
    delayed = lab.model.replace(dense_delay=1, expert_delay=2)
    with _fastest_from_disk(lab, lab.model) as control, _fastest_from_disk(lab, delayed) as staged:
        from_disk = lab.gain(control, staged)
    paths = {
        "Critical path by the paper's formula, without delays": plain.law_bytes,
        "Critical path by the paper's formula, with delays": late.law_bytes,
        "Heaviest path through our graph, without delays": plain.path_bytes,
        "Heaviest path through our graph, with delays": late.path_bytes,
    }
    return DELAYS.tested(
        judge_delays(is_shorter, from_disk if staged.storage_mode == DIRECT else None),
        judged=[
            figure("Speed with delays, when the experts are on disk", from_disk),
            *(figure(name, size / MIB, "MiB", ANALYTIC) for name, size in paths.items()),
        ],
        others=[figure("Speed with delays, from RAM", lab.gain(lab.model, delayed))],
        method=f"The bytes are analytic, at the paper's size. Speed is measured on {lab.about}, by "
        f"{staged.storage_mode}. Each side may leave a core free for the reads if that is faster: "
        f"of {machine().cores} cores, the control computes on {control.options.threads} and the "
        f"delayed model on {staged.options.threads}. The claim holds if the path is shorter and "
        "the run from disk is faster. It needs direct I/O.",
    )


def judge_delays(is_shorter: bool, from_disk: Ratio | None) -> str:
    """The verdict on claim 7. `from_disk` is None where reads cannot be made to reach the disk."""
    if not is_shorter:
        return FAILS
    return verdict_on_ratio(from_disk) if from_disk else UNTESTABLE


def _fastest_from_disk(lab: Lab, model: Model) -> Engine:
    """An engine with its experts on disk, on every core or on all but one, whichever is faster.

    The operating system's part in a read needs a core too.
    """
    threads = machine().cores
    if threads > 1:
        every, fewer = (_FROM_DISK | {"model": model, "threads": n} for n in (threads, threads - 1))
        if lab.gain(every, fewer).value > 1:
            threads -= 1
    return Engine(model, threads=threads, **_FROM_DISK)


def stage_major_helps(lab: Lab) -> Claim:
    with scratch_folder() as folder:
        paths = [folder / "model.cflow", folder / "model.vflow"]
        for path in paths:
            save(lab.model.replace(dense_delay=1, expert_delay=2), path)
        with (
            Engine(load(paths[0]), stream="all", **_FROM_DISK) as layered,
            Engine(load(paths[1]), stream="all", **_FROM_DISK) as staged,
        ):
            require(
                staged.storage_mode == DIRECT,
                f"Reads cannot be made cold here: {staged.storage_mode}.",
            )
            gain = lab.gain(layered, staged)
    return STAGE_MAJOR.tested(
        verdict_on_ratio(gain),
        judged=[figure("Speed of a .vflow file, against a .cflow file", gain)],
        method=f"Measured on {lab.about}. A .cflow file is ordered by layer. Every block comes "
        "from the disk by direct I/O, in the file's order and before it is needed.",
    )
