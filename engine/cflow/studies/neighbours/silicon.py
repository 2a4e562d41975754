"""SiliconLLM: ternary MLPs, a scan in place of attention, and a small active slice."""

from cflow.analysis.traffic import node_bytes
from cflow.errors import CflowError, require
from cflow.measure.bench import bench
from cflow.measure.peers.rivals import is_installed
from cflow.measure.ratios import paired_ratio
from cflow.measure.routing import choices, experts_touched
from cflow.measure.workload import Workload
from cflow.model.hyperparameters import per_layer
from cflow.model.isolated import only_blocks
from cflow.model.net import Net, Value
from cflow.model.presets import preset
from cflow.model.spec import ModelSpec
from cflow.runtime.engine import Engine
from cflow.studies.neighbours.study import Budget, Plot, Study, curve, medians, speeds_in_turns
from cflow.studies.scorecard import verdict, verdict_on_threshold
from cflow.studies.timing_models import cloned_model
from cflow.weights.model import Model
from cflow.weights.random import random_model


def ternary_kernels(budget: Budget) -> Study:
    """Each model is about 150 MB, so both come from RAM, and they are compared per weight."""
    shape = only_blocks(Net.dense, width=1024, layers=1, vocab_size=32, dense_width=4096)
    floats = cloned_model(shape.replace(layers=3), "f32")
    trits = cloned_model(shape.replace(layers=48), "ternary")
    runs = {
        "f32": (floats, {}),
        "ternary, multiply-add": (trits, {}),
        "ternary, lookup": (trits, {"ternary_kernel": "lookup"}),
    }
    alike = {"read_streams": 1}  # the default differs between f32 and ternary
    speeds = speeds_in_turns(
        budget, [(model, Workload(2), alike | options) for model, options in runs.values()]
    )
    rates = [
        [speed * model.spec.parameters / 1e9 for speed in rounds]
        for rounds, (model, _) in zip(speeds, runs.values(), strict=True)
    ]
    gain = paired_ratio(rates[1], rates[0])
    peer = ""
    if not budget.quick and is_installed("llama.cpp"):
        llama = ModelSpec(
            width=1024,
            layers=16,
            vocab_size=2048,
            heads=8,
            kv_heads=2,
            dense_width=8192,
            activation="swiglu",
        )
        result = bench(random_model(llama, quant="ternary"), against="llama.cpp", tokens=32)
        peer = f" A whole ternary model runs at {result.ratio} the speed of llama.cpp's TQ2_0."
    return Study(
        "SiliconLLM: ternary weights are several times as fast as f32",
        "4.2 to 5× a simple f32 loop, by table lookup",
        f"Ternary is {gain} as fast as our vectorised f32. Lookup runs at "
        f"{paired_ratio(rates[2], rates[1])} the speed of multiply-add.{peer}",
        "Measured from RAM, per weight, on stacks of random MLPs of about 150 MB, each on one "
        "read stream. It holds at 4.2× or more.",
        verdict_on_threshold(gain, 4.2),
        [Plot("kernel", "billion weights a second", {"measured": curve(runs, medians(rates))})],
    )


def speed_against_context(budget: Budget) -> Study:
    def with_attention(net: Net) -> Value:
        x = net.embedding()
        for _ in net.layers():
            x = x + net.attention(x, window=None)
            x = x + net.experts(x)
        return net.head(x)

    spec = preset("ssm_ternary_moe")
    depths = (128, 1024) if budget.quick else (128, 512, 1024, 2048, 4096)
    models = {
        "scans": cloned_model(spec, "ternary"),
        "attention": cloned_model(spec.replace(wiring=with_attention), "ternary"),
    }
    runs = [
        (model, Workload(16, depth), {"threads": 1})
        for model in models.values()
        for depth in depths
    ]
    speeds = speeds_in_turns(budget, runs)
    scans, attention = speeds[: len(depths)], speeds[len(depths) :]
    flat = paired_ratio(scans[-1], scans[0])
    falling = paired_ratio(attention[-1], attention[0])
    curves = {
        name: curve(depths, medians(side))
        for name, side in zip(models, (scans, attention), strict=True)
    }
    return Study(
        "SiliconLLM: with scans, speed does not fall with the context",
        "700 to 850 tok/s on one Ryzen 3600X thread, with a constant state",
        f"From {depths[0]} to {depths[-1]} positions, scans keep {flat} of their "
        f"{medians(scans)[0]:,.0f} tok/s. Full attention in their place keeps {falling}.",
        "Measured on one thread, in the source's geometry with random weights. It holds if scans "
        "keep nine tenths, and more than attention.",
        verdict(holds=flat.value > max(0.9, falling.high), fails=flat.high < 0.9),
        [Plot("positions in the context", "tokens per second", curves, "x")],
    )


def growing_total(budget: Budget) -> Study:
    base = preset("ssm_ternary_moe")
    rows = []
    for experts in (12, 160, 1690) if budget.quick else (12, 45, 160, 500, 1690, 5080, 16950):
        try:
            model = cloned_model(base.replace(experts=experts), "ternary")
        except CflowError:  # as far as memory allows
            break
        (speed,) = medians(
            speeds_in_turns(budget, [(model, Workload(16 if budget.quick else 64), {})])
        )
        rows.append((model.spec.parameters, speed, *_bytes_per_token(model), _spread(model)))
    require(rows, "There is too little memory for even the smallest model.")
    totals, speeds, routers, slices, spreads = zip(*rows, strict=True)
    billions = [total / 1e9 for total in totals]
    fair = billions[-1] > 0.99 and min(spreads) >= 0.5
    sizes = {"the routers": routers, "the active slice": slices}
    return Study(
        "SiliconLLM: with a fixed active slice, 1 to 10 B parameters decode at over 100 tok/s",
        "a prediction that it left open",
        f"{speeds[-1]:,.0f} tok/s at {billions[-1]:.1f} B parameters, against {speeds[0]:,.0f} at "
        f"{totals[0] / 1e6:.0f} M. There the routers read {routers[-1]:.0f} MB a token and the "
        f"active slice {slices[-1]:.1f}.",
        "Speed only, measured with random weights and top-8. Routing touched at least "
        f"{min(spreads):.0%} as many experts as uniform choice would.",
        verdict(holds=fair and speeds[-1] > 100, fails=fair and speeds[-1] <= 100),
        [
            Plot(
                "billion parameters",
                "tokens per second",
                {"measured": curve(billions, speeds)},
                "xy",
            ),
            Plot(
                "billion parameters",
                "MB a token (analytic)",
                {name: curve(billions, mb) for name, mb in sizes.items()},
                "xy",
            ),
        ],
    )


def _bytes_per_token(model: Model) -> tuple[float, float]:
    """MB of the routers, and of all else."""
    graph = model.spec.graph
    layout = model.layout()
    routers = sum(
        entry.size_bytes for name, entry in layout.entries.items() if name.endswith(".router")
    )
    return routers / 1e6, (sum(node_bytes(node, layout) for node in graph.nodes) - routers) / 1e6


def _spread(model: Model, tokens: int = 32) -> float:
    """The experts that some tokens touch, over the number that uniform routing would."""
    spec = model.spec
    with Engine(model, context=tokens) as engine:
        touched = experts_touched(choices(engine, Workload(tokens).ids(spec.vocab_size)))
    never_chosen = (1 - per_layer(spec, "top_k")[0] / spec.experts) ** tokens
    return touched / (spec.layers * spec.experts * (1 - never_chosen))
