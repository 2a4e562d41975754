"""Claims 2, 3, 4 and 6: what happens inside a matrix-vector product."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from cflow.analysis.misses import matvec_misses
from cflow.formats.loading import load
from cflow.measure.compare import compare_runs
from cflow.measure.counters import counters
from cflow.measure.estimate import Estimate, Ratio, mean_with_interval
from cflow.measure.peers.rivals import peer_process
from cflow.measure.ratios import paired_ratio, take_turns
from cflow.measure.windows import windows_to_score
from cflow.measure.workload import EngineRunner, Workload
from cflow.model.isolated import one_matrix
from cflow.runtime.engine import Engine
from cflow.simd.jit import instruction_set
from cflow.studies.lab import Lab
from cflow.studies.rules import verdict, verdict_on_ratio
from cflow.studies.scorecard import FAILS, HOLDS, SIMULATED, Claim, Figure, figure
from cflow.weights.random import random_model
from cflow.weights.tiles import PAPER_TILE, ROW_MAJOR
from cflow.weights.timing_models import in_memory

TILES = Claim(2, "Tiles cut L1 read misses", "7.29× fewer, on a Xeon E5-2650")
SIMD = Claim(
    3,
    "The SIMD kernels for Q4_0 match the reference",
    "the same likeliest token, and 27 of the 32 likeliest",
)
FUSING = Claim(
    4,
    "Fusing matrices that share an input saves loads of activations",
    "yes, for Q, K and V and for gate and up; no figure",
)
PREFETCH = Claim(
    6,
    "A prefetch instruction speeds up one stream of reads",
    "not tested: the prefetch that it found 4% slower is reported to be a separate thread",
)

_XEON = "xeon-e5-2650"  # where the paper counted its misses
_WIDTH, _FFN_WIDTH = 8192, 32768  # of the model on which it counted them
# Row-major is always read as one stream. So are the tiles here, so that only the layout differs.
_ONE_STREAM: dict[str, Any] = {"threads": 1, "read_streams": 1, "context": 64}


def tiles_cut_misses(lab: Lab) -> Claim:
    def saving(activations: str, computer: str | None, rows: int) -> float:
        plain, tiled = (
            matvec_misses(rows, _FFN_WIDTH, tile=tile, activations=activations, machine=computer).l1
            for tile in (ROW_MAJOR, PAPER_TILE)
        )
        return plain / tiled

    rows = 1024 if lab.quick else _WIDTH
    model = in_memory(random_model(one_matrix(rows, _FFN_WIDTH)), PAPER_TILE)
    on_xeon = saving("f32", _XEON, _WIDTH)
    others = []
    for activations in ("f32", "int8"):
        options: dict[str, Any] = _ONE_STREAM | {"activations": activations}
        with Engine(model, **options) as tiled, Engine(model, tile=ROW_MAJOR, **options) as plain:
            before, after = (
                counters(engine, tokens=2).counts.get("L1 read misses") for engine in (plain, tiled)
            )
            case = f"With {activations} activations"
            here = saving(activations, None, rows)
            others.append(figure(f"{case}, the saving on the test machine", here, "×", SIMULATED))
            if before and after:
                others.append(figure(f"{case}, the saving that its CPU counts", before / after))
            uncut = {"model": model, "tile": (128, _FFN_WIDTH), **options}
            others += [
                figure(f"{case}, speed against row-major", lab.gain(plain, tiled)),
                figure(f"{case}, speed against uncut interleaved rows", lab.gain(uncut, tiled)),
            ]
    return TILES.tested(
        judge_tiles(on_xeon),
        judged=[figure("Saving in L1 misses on the paper's Xeon", on_xeon, "×", SIMULATED)],
        others=others,
        method="A saving is the misses of row-major weights over those of tiles. The claim holds "
        "if the simulated Xeon, with f32 activations, is within 15% of the paper's figure. So the "
        "verdict cannot vary with your computer. The speeds do: they are measured on one thread "
        f"and a {rows}×{_FFN_WIDTH} matrix, and are not judged.",
    )


def judge_tiles(saving: float) -> str:
    return HOLDS if abs(saving / 7.29 - 1) < 0.15 else FAILS


class Mismatch(NamedTuple):
    """How two sets of logits differ, as means over positions with their 95% intervals."""

    other_first: Estimate  # the share at which the likeliest token differs
    lost_of_32: Estimate  # how many of the 32 likeliest tokens are not shared

    @classmethod
    def between(cls, ours: np.ndarray, reference: np.ndarray) -> "Mismatch":
        tops = (np.argsort(-logits)[:, :32] for logits in (ours, reference))
        lost = [len(set(a) - set(b)) for a, b in zip(*tops, strict=True)]
        differs = (ours.argmax(1) != reference.argmax(1)).tolist()
        return cls(mean_with_interval(differs), mean_with_interval(lost))

    def figures(self, control: str) -> list[Figure]:
        """The same numbers as the paper gives them, which is by what is alike."""

        def rest(lost: Estimate, whole: int, scale: int = 1) -> Estimate:
            ends = lost.value, lost.high, lost.low
            return Estimate(*(scale * max(0, whole - end) for end in ends))

        return [
            figure(f"Same likeliest token as {control}", rest(self.other_first, 1, 100), "%"),
            figure(f"Of the 32 likeliest, shared with {control}", rest(self.lost_of_32, 32), ""),
        ]


def simd_matches(lab: Lab) -> Claim:
    model = load("arch2_4_combined")
    work = Workload(64)
    ids = [token for window in windows_to_score(model, "stories", 256, 256) for token in window]
    ids = [int(token) for token in ids[:256]]
    job = {"path": "arch2_4_combined", "ids": ids, "work": dataclasses.asdict(work)}
    with (
        Engine(model.replace(quant="f32")) as exact,
        Engine(model, threads=1) as engine,
        peer_process("cflow.measure.peers.portable", job, NUMBA_CPU_NAME="generic") as portable,
    ):
        ours = engine.logits(ids)
        from_floats = Mismatch.between(ours, exact.logits(ids))
        from_portable = Mismatch.between(ours, np.array(portable.about["logits"]))
        runners: list[Callable[[], float]] = [EngineRunner(engine, work), portable]
        speed = paired_ratio(*take_turns(runners, 6))
    return SIMD.tested(
        judge_simd([from_floats, from_portable]),
        judged=from_floats.figures("float arithmetic") + from_portable.figures("portable kernels"),
        others=[figure(f"Speed of the {instruction_set()} kernels, against portable ones", speed)],
        method=f"Measured on a shipped model, over {len(ids)} positions of stories. The controls "
        "are float arithmetic, and our portable kernels, which are built for any CPU. The claim "
        "holds if, against both, the intervals show the same likeliest token at 90% of positions "
        "and 27 of the 32 likeliest shared.",
    )


def judge_simd(mismatches: Sequence[Mismatch]) -> str:
    limits = [pair for one in mismatches for pair in zip(one, (0.1, 32 - 27), strict=True)]
    return verdict(
        holds=all(mean.high <= limit for mean, limit in limits),
        fails=any(mean.low > limit for mean, limit in limits),
    )


def fusing_helps(lab: Lab) -> Claim:
    qkv, gate_up = fusing_saves(3), fusing_saves(2)
    return FUSING.tested(
        judge_fusing([qkv, gate_up]),
        judged=[
            figure("Saving in L1 misses on activations, for Q, K and V", qkv, "×", SIMULATED),
            figure("Saving in L1 misses on activations, for gate and up", gate_up, "×", SIMULATED),
        ],
        others=[figure("Speed of the fused Q, K and V, against separate", _speed_of_fusing(lab))],
        method=f"The control is separate matrices of {_WIDTH} columns, in the paper's 128×256 "
        "tiles. When they are fused, a slice of the f32 input meets a tile of each before the next "
        "slice is loaded, which is our reading of the paper. The input is then loaded less often, "
        "but two or three tiles together overflow L1 and push out the outputs' running sums, which "
        "are activations too. The claim holds if both savings are above 1.1×, and does not hold if "
        "neither is. They are simulated on the paper's Xeon, so the verdict cannot vary with your "
        "computer. The speed is measured, and is not judged.",
    )


def judge_fusing(savings: Sequence[float]) -> str:
    return verdict(holds=min(savings) > 1.1, fails=max(savings) <= 1.1)


def fusing_saves(matrices: int) -> float:
    """The L1 misses on activations of separate matrices, over those of the same ones fused.

    Fused, a slice of the input is loaded once and meets a tile of each matrix. That is the walk
    over one matrix whose tiles are as tall as theirs together. Apart, each matrix loads it anew.
    """

    def missed(rows: int, tile_rows: int) -> int:
        tile = (tile_rows, 256)
        result = matvec_misses(rows, _WIDTH, tile=tile, activations="f32", machine=_XEON)
        return result.by_cause["activations"][0]

    rows = 3072  # of each matrix: a whole number of tiles of every height
    return matrices * missed(rows, 128) / missed(matrices * rows, matrices * 128)


def _speed_of_fusing(lab: Lab) -> Ratio:
    rows = 3072 if lab.quick else 6144
    with ExitStack() as stack:

        def one_token(matrices: int) -> EngineRunner:
            model = random_model(one_matrix(matrices * rows, _WIDTH))
            engine = Engine(model, tile=(matrices * 128, 256), activations="f32", **_ONE_STREAM)
            return EngineRunner(stack.enter_context(engine), Workload(1))

        separate, fused = [one_token(1) for _ in "QKV"], one_token(3)

        def one_after_another() -> float:
            return 1 / sum(1 / speed() for speed in separate)

        return compare_runs(one_after_another, fused, lab.seconds, lab.progress).ratio


def prefetch_helps(lab: Lab) -> Claim:
    def gain(streams: int, storage: str) -> Ratio:
        prefetching = {"model": lab.model, "read_streams": streams, "storage": storage}
        return lab.gain(prefetching | {"prefetch_bytes": 0}, prefetching)

    from_ram = gain(1, "ram")
    return PREFETCH.tested(
        verdict_on_ratio(from_ram),
        judged=[figure("Speed with the instruction, from RAM", from_ram)],
        others=[
            figure("With the experts on disk", gain(1, "disk_blocking")),
            figure("From RAM, with two streams", gain(2, "ram")),
        ],
        method=f"Measured on {lab.about}, against the same kernels with the instruction left out. "
        "With two streams, each worker reads two distant parts of a matrix at once. Only the first "
        "figure is judged. We have no prefetching thread, so this row neither confirms nor "
        "contradicts the paper.",
    )
