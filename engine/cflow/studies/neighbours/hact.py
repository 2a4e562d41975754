"""HACT: train for the cache. Its formulas are our reading of its README."""

from cflow.analysis.misses import misses
from cflow.analysis.traffic import traffic
from cflow.formats.loading import load
from cflow.host.machine import machine
from cflow.host.units import MIB, size_text
from cflow.measure.quality import perplexity
from cflow.measure.ratios import paired_ratio
from cflow.measure.workload import Workload
from cflow.model.isolated import one_matrix
from cflow.model.spec import ModelSpec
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
from cflow.studies.scorecard import FAILS, HOLDS, verdict_on_ratio
from cflow.studies.timing_models import cloned_model
from cflow.training.api import require_torch
from cflow.training.pruning import default_budget, feed_forward_bytes, prune


def cliff(budget: Budget) -> Study:
    caches = machine().caches
    pythia = GEOMETRIES["pythia-160m"]
    marks = [(cache.size_bytes / MIB, f"L{level}") for level, cache in enumerate(caches, 1)][1:]

    def rates(specs: list[ModelSpec], quant: str) -> list[tuple[float, float]]:
        points = []
        for spec in specs:
            size = traffic(spec, bits=32 if quant == "f32" else 4).streamed_bytes
            model, work = cloned_model(spec, quant), Workload(max(2, min(64, 20 * MIB // size)))
            (speed,) = medians(speeds_in_turns(budget, [(model, work, {"threads": 1})]))
            points.append((size / MIB, speed * size / 1e9))
        return points

    last = min(caches[-1].size_bytes, 96 * MIB)
    sizes = (
        [last // 8, 4 * last]
        if budget.quick
        else [int(MIB / 2 * 2 ** (step / 2)) for step in range(19)]
    )
    matvec = rates([one_matrix(size // 4096, 1024) for size in sizes], "f32")
    curves: Curves = {"an f32 matvec": matvec}
    if not budget.quick:
        widths = (256, 768, 1536, 3072, 6144, 12288)
        curves["Pythia-160M in Q4_0, by FFN width"] = rates(
            [pythia.replace(dense_width=width) for width in widths], "q4_0"
        )
        curves["one f32 layer of it, by FFN width"] = rates(
            [pythia.replace(dense_width=width, layers=1, vocab_size=64) for width in widths], "f32"
        )
    inside = min(matvec, key=lambda point: abs(point[0] - last / 8 / MIB))[1]
    outside = matvec[-1][1]
    return Study(
        "HACT: speed falls off a cliff at the last cache's edge",
        "2.7×, from 280 to 103 GB/s, at the 16 MB L2 of an M3 Pro",
        f"An f32 matvec falls {inside / outside:.1f}×, from {inside:.0f} GB/s inside the last "
        f"cache to {outside:.0f} outside.",
        "Measured on one thread, with random weights. It holds at 1.5× or more.",
        HOLDS if inside > 1.5 * outside else FAILS,
        [Plot("MiB that a token reads", "GB/s", curves, "x", marks)],
    )


def pruning(budget: Budget) -> Study:
    whole = load("arch3" if budget.quick else "EleutherAI/pythia-160m", quant="q8_0")
    before = feed_forward_bytes(whole.spec.graph, whole.quant)
    limit = before // 2 if budget.quick else default_budget(whole)
    models = {"whole": whole}
    for method in ("gates", "magnitude"):
        models[method] = prune(
            whole, budget.corpus, budget_bytes=limit, method=method, progress=budget.progress
        )
    scores = {
        name: perplexity(model, budget.validation, max_tokens=4096).perplexity
        for name, model in models.items()
    }
    speeds = speeds_in_turns(budget, [(model, Workload(16), {}) for model in models.values()])
    after = feed_forward_bytes(models["gates"].spec.graph, whole.quant)
    widths = {
        name: [(n.layer, float(n.hidden)) for n in model.spec.graph.nodes if hasattr(n, "hidden")]
        for name, model in models.items()
    }
    return Study(
        "HACT: gates can train a model's FFNs into a cache budget",
        "its README gives the method; we have no figure from it",
        f"{whole.spec.name}'s FFNs go from {size_text(before)} to {size_text(after)}, within "
        f"{size_text(limit)}. Perplexity goes from {scores['whole']:.1f} to "
        f"{scores['gates']:.1f}; "
        f"magnitude pruning gives {scores['magnitude']:.1f}. Speed goes from "
        f"{medians(speeds)[0]:,.0f} tok/s to {paired_ratio(speeds[1], speeds[0])} that, and by "
        f"magnitude to {paired_ratio(speeds[2], speeds[0])}.",
        "Measured in Q8_0, after 60 steps that train the gates alone, on held-out TinyStories. "
        "It holds if the real bytes fit and gates beat magnitude.",
        HOLDS if after <= limit and scores["gates"] < scores["magnitude"] else FAILS,
        [
            Plot("model", "perplexity", {"measured": list(scores.items())}, "y"),
            Plot("layer", "FFN width", widths),
        ],
    )


def kv_layouts(budget: Budget) -> Study:
    spec = ModelSpec(
        width=768, layers=2 if budget.quick else 12, vocab_size=64, heads=12, dense_width=0
    )
    model = cloned_model(spec, "q4_0")
    depths = (1024,) if budget.quick else (256, 512, 1024, 2048, 4096)
    times: Curves = {"blocks": [], "strided": []}
    missed: Curves = {"blocks": [], "strided": []}
    for depth in depths:
        speeds = speeds_in_turns(
            budget, [(model, Workload(4, depth), {"kv_layout": layout}) for layout in times]
        )
        for layout, speed in zip(times, medians(speeds), strict=True):
            times[layout].append((depth, 1e3 / speed))
            simulated = misses(model, position=depth, kv_layout=layout)
            missed[layout].append((depth, simulated.by_cause["KV cache"][0] / 1e3))
    gain = paired_ratio(*speeds)
    return Study(
        "HACT: scanning the KV cache in contiguous blocks is faster",
        "the same result, from contiguous blocks with an online softmax",
        f"At {depths[-1]} positions, blocks run at {gain} the speed of a strided cache, with "
        f"{missed['blocks'][-1][1] / missed['strided'][-1][1]:.2f}× its L1 misses.",
        f"Time measured and misses simulated, on {spec.layers} attention layers of Pythia-160M's "
        "shape. The simulator has no hardware prefetcher.",
        verdict_on_ratio(gain),
        [
            Plot("positions in the context", "ms a token", times, "xy"),
            Plot("positions in the context", "k L1 misses (simulated)", missed, "xy"),
        ],
    )


def firing(budget: Budget) -> Study:
    require_torch()
    from cflow.training.objectives.firing import (
        firing_trace,
        mean_entropy,
        misprediction_rate,
        tune_firing,
    )

    rows = []
    for weight in (0.0, 3.0) if budget.quick else (0.0, 0.3, 1.0, 3.0, 10.0):
        model = tune_firing(
            load("arch3"), budget.corpus, weight, 30 if budget.quick else 100, budget.progress
        )
        trace = firing_trace(model, budget.validation)
        score = perplexity(model, budget.validation, max_tokens=8192).perplexity
        rows.append((mean_entropy(trace), score, 100 * misprediction_rate(trace)))
    entropies, scores, wrong = zip(*rows, strict=True)
    return Study(
        "HACT: a penalty on firing entropy makes branches predictable",
        "a trade against perplexity; we have no figure from it",
        f"From no penalty to the strongest, entropy goes from {entropies[0]:.2f} to "
        f"{entropies[-1]:.2f} bits, mispredictions from {wrong[0]:.1f}% to {wrong[-1]:.1f}%, and "
        f"perplexity from {scores[0]:.1f} to {scores[-1]:.1f}.",
        "Measured on arch3, tuned further on TinyStories. A two-bit predictor for each unit is "
        "simulated on the real firing traces. It holds if mispredictions fall by a quarter.",
        HOLDS if wrong[-1] < 0.75 * wrong[0] else FAILS,
        [
            Plot(
                "firing entropy, bits a unit", "perplexity", {"measured": curve(entropies, scores)}
            ),
            Plot(
                "firing entropy, bits a unit",
                "% mispredicted",
                {"simulated": curve(entropies, wrong)},
            ),
        ],
    )
