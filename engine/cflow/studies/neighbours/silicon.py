"""Claims 10 to 12, of SiliconLLM: ternary MLPs, scans for attention, and few active experts."""

from cflow.analysis.model_bytes import streamed_bytes
from cflow.errors import CflowError, require
from cflow.measure.bench import bench
from cflow.measure.estimate import Estimate, Ratio
from cflow.measure.peers.rivals import is_installed
from cflow.measure.ratios import paired_ratio, typical
from cflow.measure.routing import choices, experts_touched
from cflow.measure.workload import Workload
from cflow.model.hyperparameters import per_layer
from cflow.model.isolated import only_blocks
from cflow.model.net import Net, Value
from cflow.model.presets import preset
from cflow.model.spec import ModelSpec
from cflow.runtime.engine import Engine
from cflow.studies.lab import Lab, typical_curve
from cflow.studies.rules import verdict, verdict_on_threshold
from cflow.studies.scorecard import ANALYTIC, Claim, Plot, figure
from cflow.weights.model import Model
from cflow.weights.random import random_model
from cflow.weights.timing_models import cloned_model

TERNARY = Claim(
    10,
    "SiliconLLM: ternary weights (-1, 0 or 1) are several times as fast as f32",
    "4.2 to 5× a simple f32 loop, by table lookup",
)
CONTEXT = Claim(
    11,
    "SiliconLLM: with scans in place of attention, a long context costs no speed",
    "700 to 850 tok/s on one Ryzen 3600X thread, with a constant state",
)
GROWTH = Claim(
    12,
    "SiliconLLM: with few active experts, 1 to 10 B parameters decode at over 100 tok/s",
    "a prediction, which it did not test",
)

_AIM = 100.0  # tokens a second, which the source predicts for up to 10 B parameters


def ternary_kernels(lab: Lab) -> Claim:
    # Each model is about 150 MB, so both come from RAM, and they are compared per weight.
    shape = only_blocks(Net.dense, width=1024, layers=1, vocab_size=32, dense_width=4096)
    floats = cloned_model(shape.replace(layers=3), "f32")
    trits = cloned_model(shape.replace(layers=48), "ternary")
    runs = {
        "f32": (floats, {}),
        "ternary, multiply-add": (trits, {}),
        "ternary, lookup": (trits, {"ternary_kernel": "lookup"}),
    }
    alike = {"read_streams": 1}  # the default differs between f32 and ternary
    speeds = lab.speeds([(model, Workload(2), alike | options) for model, options in runs.values()])
    rates = [
        [speed * model.spec.parameters / 1e9 for speed in rounds]
        for rounds, (model, _) in zip(speeds, runs.values(), strict=True)
    ]
    floating, multiplying, looking_up = rates
    gain = paired_ratio(looking_up, floating)
    default = paired_ratio(multiplying, looking_up)
    others = [figure("Speed of our default, which multiplies and adds, against lookup", default)]
    if not lab.quick and is_installed("llama.cpp"):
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
        assert result.ratio
        others.append(figure("Speed of a whole model, against llama.cpp's TQ2_0", result.ratio))
    return TERNARY.tested(
        judge_ternary(gain),
        judged=[figure("Speed of the source's table lookup, against our f32 SIMD kernel", gain)],
        others=others,
        method="Measured in weights a second, on stacks of random FFNs of about 150 MB, so that "
        "both sides read from RAM. The claim holds if the lookup reaches the source's 4.2×.",
        plots=[
            Plot("kernel", "billion weights a second", {"measured": typical_curve(runs, rates)})
        ],
    )


def judge_ternary(gain: Ratio) -> str:
    return verdict_on_threshold(gain, 4.2)


def speed_against_context(lab: Lab) -> Claim:
    def with_attention(net: Net) -> Value:
        x = net.embedding()
        for _ in net.layers():
            x = x + net.attention(x, window=None)
            x = x + net.experts(x)
        return net.head(x)

    spec = preset("ssm_ternary_moe")
    depths = (128, 1024) if lab.quick else (128, 512, 1024, 2048, 4096)
    models = {
        "scans": cloned_model(spec, "ternary"),
        "attention": cloned_model(spec.replace(wiring=with_attention), "ternary"),
    }
    tokens = {"scans": 64, "attention": 16}  # scans are fast, and a very short turn is noisy
    runs = [
        (model, Workload(tokens[name], depth), {"threads": 1})
        for name, model in models.items()
        for depth in depths
    ]
    speeds = lab.speeds(runs)
    scans, attention = speeds[: len(depths)], speeds[len(depths) :]
    flat = paired_ratio(scans[-1], scans[0])
    falling = paired_ratio(attention[-1], attention[0])
    curves = {"scans": typical_curve(depths, scans), "attention": typical_curve(depths, attention)}
    longer = f"at {depths[-1]} tokens of context, against {depths[0]}"
    return CONTEXT.tested(
        judge_context(flat, falling),
        judged=[
            figure(f"Speed of scans {longer}", flat),
            figure(f"Speed of attention {longer}", falling),
        ],
        others=[figure(f"Speed of scans at {depths[0]} tokens", typical(scans[0]), "tok/s")],
        method="A scan sums up the context in a state of fixed size, while attention reads all of "
        "it again. Measured on one thread, in the source's shape with random weights. The claim "
        "holds if the intervals show that scans keep nine tenths of their speed, and more than "
        "attention does.",
        plots=[Plot("positions in the context", "tokens per second", curves, "x")],
    )


def judge_context(scans: Ratio, attention: Ratio) -> str:
    """The verdict on claim 11, from the share of its speed that each keeps in a long context."""
    return verdict(
        holds=scans.low >= 0.9 and scans.low > attention.high,
        fails=scans.high < 0.9 or scans.high < attention.low,
    )


def growing_total(lab: Lab) -> Claim:
    base = preset("ssm_ternary_moe")
    rows = []
    for experts in (12, 160, 1690) if lab.quick else (12, 45, 160, 500, 1690, 5080, 16950):
        try:
            model = cloned_model(base.replace(experts=experts), "ternary")
        except CflowError:  # as far as memory allows
            break
        (rounds,) = lab.speeds([(model, Workload(16 if lab.quick else 64), {})])
        over_aim = paired_ratio(rounds, [_AIM] * len(rounds))
        rows.append((model.spec.parameters, over_aim, *_bytes_per_token(model), _spread(model)))
    require(rows, "There is too little memory for even the smallest model.")
    totals, over_aims, routers, slices, spreads = zip(*rows, strict=True)
    billions = [total / 1e9 for total in totals]
    speeds, last = [_AIM * ratio.value for ratio in over_aims], over_aims[-1]
    sizes = {"the routers": routers, "all other weights": slices}
    speed = Estimate(speeds[-1], _AIM * last.low, _AIM * last.high)
    x = "billion parameters"
    read = {name: list(zip(billions, mb, strict=True)) for name, mb in sizes.items()}
    return GROWTH.tested(
        judge_growth(billions[-1], last, min(spreads)),
        judged=[
            figure("Speed of the largest model", speed, "tok/s"),
            figure("Its size", billions[-1], "B parameters", ANALYTIC),
            figure("Experts touched, against a uniform choice, at least", 100 * min(spreads), "%"),
        ],
        others=[
            *(
                figure(f"In the largest model a token reads, of {name}", mb[-1], "MB", ANALYTIC)
                for name, mb in sizes.items()
            ),
            figure(f"Speed at {totals[0] / 1e6:.0f} M parameters", speeds[0], "tok/s"),
        ],
        method="Only speed is measured, with random weights. The model grows by more experts, of "
        "which a token always uses 8. The claim holds if the interval at 10 B lies above 100 "
        "tok/s, so a quick run, which stops at 1 B, can only refute it. Tokens that kept to a few "
        "experts would flatter the speed, so they must touch at least 50% as many as a uniform "
        "choice would.",
        plots=[
            Plot(
                x, "tokens per second", {"measured": list(zip(billions, speeds, strict=True))}, "xy"
            ),
            Plot(x, "MB a token (analytic)", read, "xy"),
        ],
    )


def judge_growth(billions: float, over_aim: Ratio, spread: float) -> str:
    """The verdict on claim 12, from the largest model that ran. A larger one could only be slower.

    `over_aim` is that model's speed over 100 tok/s.
    """
    return verdict(
        holds=over_aim.low > 1 and billions > 9.9 and spread >= 0.5, fails=over_aim.high <= 1
    )


def _bytes_per_token(model: Model) -> tuple[float, float]:
    """The MB that a token reads of the routers, and of all other weights."""
    layout = model.layout()
    routers = sum(
        entry.size_bytes for name, entry in layout.entries.items() if name.endswith(".router")
    )
    return routers / 1e6, (streamed_bytes(model.spec.graph, layout) - routers) / 1e6


def _spread(model: Model, tokens: int = 32) -> float:
    """The experts that some tokens touch, over the number that uniform routing would."""
    spec = model.spec
    with Engine(model, context=tokens) as engine:
        touched = experts_touched(choices(engine, Workload(tokens).ids(spec.vocab_size)))
    never_chosen = (1 - per_layer(spec, "top_k")[0] / spec.experts) ** tokens
    return touched / (spec.layers * spec.experts * (1 - never_chosen))
