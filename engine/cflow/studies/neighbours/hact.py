"""Claims 16 and 18, of HACT: the two about caches. Those that train are in hact_training.py."""

from cflow.analysis.misses import misses
from cflow.analysis.traffic import traffic
from cflow.host.machine import machine
from cflow.host.units import MIB, size_text
from cflow.measure.ratios import paired_ratio, typical
from cflow.measure.workload import Workload
from cflow.model.isolated import one_matrix
from cflow.model.spec import ModelSpec
from cflow.studies.geometries import GEOMETRIES
from cflow.studies.lab import Lab
from cflow.studies.rules import verdict_on_ratio, verdict_on_threshold
from cflow.studies.scorecard import SIMULATED, UNTESTABLE, Claim, Curves, Plot, figure
from cflow.weights.timing_models import cloned_model

CLIFF = Claim(
    16,
    "HACT: speed falls off a cliff when the weights outgrow the last cache",
    "2.7×, from 280 to 103 GB/s, at the 16 MB L2 of an M3 Pro",
)
KV_BLOCKS = Claim(
    18,
    "HACT: reading the KV cache in contiguous blocks is faster",
    "the same result, from contiguous blocks with an online softmax",
)

_LEAST_CLIFF = 1.5
_LARGEST_MATRIX_BYTES = 384 * MIB


def cliff(lab: Lab) -> Claim:
    caches = machine().caches
    cache_bytes = caches[-1].size_bytes
    large = min(4 * cache_bytes, _LARGEST_MATRIX_BYTES)
    small = large // 32
    # All the sizes take turns, so the ratio that is judged is that of two points of the curve.
    sizes = [small, large] if lab.quick else [int(large / 2 ** (n / 2)) for n in range(16, -1, -1)]
    rounds = dict(zip(sizes, _bandwidths(lab, list(map(_matrix, sizes)), "f32"), strict=True))
    inside, outside = rounds[small], rounds[large]
    fall, fast, slow = paired_ratio(inside, outside), typical(inside), typical(outside)
    small_text, large_text = size_text(small), size_text(large)
    others = [
        figure(f"The matrix of {small_text} is read at", fast, "GB/s"),
        figure("The last cache holds", cache_bytes / MIB, "MiB"),
    ]
    curves: Curves = {"an f32 matvec": [(size / MIB, typical(rounds[size])) for size in sizes]}
    if not lab.quick:
        curves |= _pythia_sweeps(lab)
        above = [mib for mib, rate in curves["an f32 matvec"] if rate > (fast + slow) / 2]
        if above and fall.low >= _LEAST_CLIFF:
            others.append(figure("Half of the fall has come just after", max(above), "MiB"))
    marks = [(cache.size_bytes / MIB, f"L{level}") for level, cache in enumerate(caches, 1)][1:]
    return CLIFF.tested(
        verdict_on_threshold(fall, _LEAST_CLIFF) if large >= 2 * cache_bytes else UNTESTABLE,
        judged=[figure(f"Speed of an f32 matrix of {small_text}, against {large_text}", fall)],
        others=others,
        method="Measured on one thread, with random weights, in turns. The bar is that the whole "
        f"interval lies at {_LEAST_CLIFF}× or more, and the large matrix must be at least twice "
        "the cache. The fall comes early if other programs share the cache.",
        plots=[Plot("MiB that a token reads", "GB/s", curves, "x", marks)],
    )


def _matrix(size_bytes: int) -> ModelSpec:
    return one_matrix(size_bytes // 4096, 1024)


def _token_bytes(spec: ModelSpec, quant: str) -> int:
    return traffic(spec, bits=32 if quant == "f32" else 4).streamed_bytes


def _bandwidths(lab: Lab, specs: list[ModelSpec], quant: str) -> list[list[float]]:
    """The GB/s at which one thread reads each model, round by round."""
    sizes = [_token_bytes(spec, quant) for spec in specs]
    runs = [
        (cloned_model(spec, quant), Workload(max(2, min(64, 20 * MIB // size))), {"threads": 1})
        for spec, size in zip(specs, sizes, strict=True)
    ]
    return [
        [speed * size / 1e9 for speed in rounds]
        for rounds, size in zip(lab.speeds(runs), sizes, strict=True)
    ]


def _pythia_sweeps(lab: Lab) -> Curves:
    """GB/s against the MiB that a token reads, for the source's model and for one layer of it."""

    def sweep(specs: list[ModelSpec], quant: str) -> list[tuple[float, float]]:
        return [
            (_token_bytes(spec, quant) / MIB, typical(_bandwidths(lab, [spec], quant)[0]))
            for spec in specs
        ]

    widths = (256, 768, 1536, 3072, 6144, 12288)
    pythias = [GEOMETRIES["pythia-160m"].replace(dense_width=width) for width in widths]
    layers = [spec.replace(layers=1, vocab_size=64) for spec in pythias]
    return {
        "Pythia-160M in Q4_0, by FFN width": sweep(pythias, "q4_0"),
        "one f32 layer of it, by FFN width": sweep(layers, "f32"),
    }


def kv_layouts(lab: Lab) -> Claim:
    spec = ModelSpec(
        width=768, layers=2 if lab.quick else 12, vocab_size=64, heads=12, dense_width=0
    )
    model = cloned_model(spec, "q4_0")
    depths = (1024,) if lab.quick else (256, 512, 1024, 2048)  # Pythia's context is 2,048
    gains = {}
    times: Curves = {"blocks": [], "strided": []}
    missed: Curves = {"blocks": [], "strided": []}
    for depth in depths:
        speeds = lab.speeds(
            [(model, Workload(4, depth), {"kv_layout": layout}) for layout in times]
        )
        gains[depth] = paired_ratio(*speeds)
        for layout, rounds in zip(times, speeds, strict=True):
            times[layout].append((depth, 1e3 / typical(rounds)))
            simulated = misses(model, position=depth, kv_layout=layout)
            missed[layout].append((depth, simulated.by_cause["KV cache"][0] / 1e3))
    *shorter, longest = (
        figure(f"Speed of blocks at {depth} positions, against a strided cache", gains[depth])
        for depth in sorted({depths[0], depths[-1]})
    )
    more_misses = missed["blocks"][-1][1] / missed["strided"][-1][1]
    return KV_BLOCKS.tested(
        verdict_on_ratio(gains[depths[-1]]),
        judged=[longest],
        others=[
            figure("L1 misses of blocks, against a strided cache", more_misses, "×", SIMULATED),
            *shorter,
        ],
        method="Blocks keep each attention head's keys and values together. The control, a strided "
        "cache, interleaves the attention heads. One kernel reads both, an attention head at a "
        f"time, which suits blocks. Time is measured on {spec.layers} attention layers of "
        "Pythia-160M's shape with no FFNs, so a whole model gains less. The verdict is for the "
        "longest context. Misses are simulated, without the CPU's own prefetching.",
        plots=[
            Plot("positions in the context", "ms a token", times, "xy"),
            Plot("positions in the context", "k L1 misses (simulated)", missed, "xy"),
        ],
    )
