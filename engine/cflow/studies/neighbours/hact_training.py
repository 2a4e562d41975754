"""Claims 17 and 19, of HACT: two ways to train for the CPU.

Their formulas are our reading of its README. Each test first measures, which takes minutes, and
then judges what it measured.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from cflow.blocks.dense.node import FeedForward
from cflow.formats.loading import load
from cflow.host.extras import require_torch
from cflow.host.units import MIB
from cflow.measure.estimate import Ratio
from cflow.measure.perplexity import Perplexity, perplexity
from cflow.measure.ratios import paired_ratio
from cflow.measure.workload import Workload
from cflow.studies.lab import Lab
from cflow.studies.rules import verdict
from cflow.studies.scorecard import SIMULATED, Claim, Figure, Plot, figure
from cflow.training.pruning import default_budget, feed_forward_bytes, prune
from cflow.weights.model import Model

PRUNING = Claim(
    17,
    "HACT: learnt gates fit a model's FFNs into a cache with less harm than ordinary pruning",
    "its README gives the method; we have no figure from it, and the control is our choice",
)
FIRING = Claim(
    19,
    "HACT: a penalty on firing entropy makes branches predictable, at little cost in quality",
    "a trade against perplexity; we have no figure from it, and the bar is our choice",
)

_PRUNING_STEPS = 60
_PENALTIES = (0.5, 1.0, 1.1, 1.5, 2.0, 3.0)
_TUNING_STEPS = 100
# The bar for a penalty, as ratios to the model that was tuned without one. Silencing every unit
# would make all branches predictable, so the first bound means nothing without the second.
_MOST_MISPREDICTIONS, _MOST_PERPLEXITY = 0.75, 1.05


@dataclass(frozen=True)
class Pruned:
    """The measurements of one model in the test of pruning."""

    ffn_bytes: int
    widths: list[int]  # of each FFN
    score: Perplexity  # on held-out text
    speeds: list[float]  # tokens a second, round by round


@dataclass(frozen=True)
class Tuned:
    """What was measured of the model that was tuned with one penalty."""

    penalty: float
    entropy_bits: float
    mispredicted: list[float]  # the share of branches, in each window of held-out text
    score: Perplexity


def pruning(lab: Lab) -> Claim:
    whole = load("arch3" if lab.quick else "EleutherAI/pythia-160m", quant="q8_0")
    before = feed_forward_bytes(whole.spec.graph, whole.quant)
    limit = before // 2 if lab.quick else default_budget(whole)

    def pruned(model: Model, method: str) -> Model:
        return prune(
            model,
            lab.corpus,
            budget_bytes=limit,
            method=method,
            steps=_PRUNING_STEPS,
            progress=lab.progress,
        )

    gates = pruned(whole, "gates")
    # The gated model fits already, so pruning it again only learns factors, as the control does.
    models = [whole, gates, pruned(whole, "activations"), pruned(gates, "activations")]
    speeds = lab.speeds([(model, Workload(16), {}) for model in models])
    measured = [
        Pruned(
            feed_forward_bytes(model.spec.graph, whole.quant),
            [node.hidden for node in model.spec.graph.nodes if isinstance(node, FeedForward)],
            perplexity(model, lab.validation, context=256, max_tokens=4096),
            rounds,
        )
        for model, rounds in zip(models, speeds, strict=True)
    ]
    return judge_pruning(whole.spec.name, limit, *measured)


def judge_pruning(
    name: str, limit: int, whole: Pruned, gates: Pruned, control: Pruned, rescaled: Pruned
) -> Claim:
    """Claim 17, judged. `rescaled` had twice the training, so it explains but does not count."""
    models = {"whole": whole, "gates": gates, "control": control, "gates, then factors": rescaled}
    scores = {label: model.score.perplexity for label, model in models.items()}
    ratio = gates.score.over(control.score)
    fits = gates.ffn_bytes <= limit
    after_factors = rescaled.score.over(control.score)
    return PRUNING.tested(
        verdict(holds=fits and ratio.high < 1, fails=not fits or ratio.low >= 1),
        judged=[
            figure("Perplexity with gates, against the control's", ratio),
            figure("The FFNs with gates", gates.ffn_bytes / MIB, "MiB"),
            figure("Their budget", limit / MIB, "MiB"),
        ],
        others=[
            figure("The FFNs, unpruned", whole.ffn_bytes / MIB, "MiB"),
            figure("Perplexity, unpruned", scores["whole"], ""),
            figure("Perplexity with gates", scores["gates"], ""),
            figure("Perplexity of the control", scores["control"], ""),
            figure("Speed with gates, against unpruned", paired_ratio(gates.speeds, whole.speeds)),
            figure("Perplexity with gates and then factors, against the control's", after_factors),
        ],
        method=f"The model is {name}, and a lower perplexity is better. The control keeps the "
        "channels whose activations add the most, and learns a factor for each. Both methods get "
        f"the same bytes and the same {_PRUNING_STEPS} batches of text, and train one number a "
        "channel. Learning factors after the gates doubles the training, and is not judged. "
        f"Measured in Q8_0 on {len(whole.score.documents)} held-out stories. The bar is that the "
        "bytes fit, and that the whole interval lies below 1.",
        plots=[
            Plot("model", "perplexity", {"measured": list(scores.items())}),
            Plot(
                "layer",
                "FFN width",
                {
                    label: list(enumerate(models[label].widths))
                    for label in ("whole", "gates", "control")
                },
            ),
        ],
    )


def firing(lab: Lab) -> Claim:
    penalties, steps = ((2.0,), 30) if lab.quick else (_PENALTIES, _TUNING_STEPS)
    control, *penalised = (_tuned(lab, penalty, steps) for penalty in (0.0, *penalties))
    untuned = _held_out_score(load("arch3"), lab).perplexity
    return judge_firing(untuned, control, penalised, steps)


def _held_out_score(model: Model, lab: Lab) -> Perplexity:
    return perplexity(model, lab.validation, context=128, max_tokens=16384)


def _tuned(lab: Lab, penalty: float, steps: int) -> Tuned:
    require_torch()
    from cflow.training.objectives import firing

    model = firing.tune_firing(load("arch3"), lab.corpus, penalty, steps, lab.progress)
    windows = 16
    trace = firing.firing_trace(model, lab.validation, windows)
    return Tuned(
        penalty,
        firing.mean_entropy(trace),
        firing.mispredictions(trace).reshape(windows, -1).mean(axis=1).tolist(),
        _held_out_score(model, lab),
    )


@dataclass(frozen=True)
class _Trade:
    """What a penalty gains and costs, as ratios to no penalty."""

    penalty: float
    mispredictions: Ratio
    perplexity: Ratio

    @property
    def passes(self) -> bool:
        return (
            self.mispredictions.high <= _MOST_MISPREDICTIONS
            and self.perplexity.high <= _MOST_PERPLEXITY
        )

    @property
    def may_pass(self) -> bool:
        return (
            self.mispredictions.low <= _MOST_MISPREDICTIONS
            and self.perplexity.low <= _MOST_PERPLEXITY
        )

    @property
    def figures(self) -> list[Figure]:
        case = f"with a penalty of {self.penalty:g}, against none"
        return [
            figure(f"Mispredictions {case}", self.mispredictions, "×", SIMULATED),
            figure(f"Perplexity {case}", self.perplexity),
        ]


def judge_firing(untuned: float, control: Tuned, penalised: Sequence[Tuned], steps: int) -> Claim:
    """Claim 19, judged. `untuned` is a perplexity, and `penalised` begins with the weakest."""
    trades = [
        _Trade(
            run.penalty,
            paired_ratio(_above_zero(run.mispredicted), _above_zero(control.mispredicted)),
            run.score.over(control.score),
        )
        for run in penalised
    ]
    # The figures are for the penalty that decides the verdict, and for the strongest.
    deciding = (
        [trade for trade in trades if trade.passes]
        or [trade for trade in trades if trade.may_pass]
        or [trade for trade in trades if trade.perplexity.low <= _MOST_PERPLEXITY][-1:]
        or trades
    )[0]
    strongest = [] if deciding is trades[-1] else trades[-1].figures
    runs = [control, *penalised]
    percent = [100 * sum(run.mispredicted) / len(run.mispredicted) for run in runs]
    scores = [run.score.perplexity for run in runs]
    entropies = [run.entropy_bits for run in runs]
    x = "firing entropy, bits a unit"
    return FIRING.tested(
        verdict(holds=deciding.passes, fails=not deciding.may_pass),
        judged=deciding.figures,
        others=[
            *strongest,
            figure("Branches mispredicted with no penalty", percent[0], "%", SIMULATED),
            figure("Perplexity with no penalty", scores[0], ""),
            figure("Perplexity before tuning", untuned, ""),
        ],
        method="A unit of an FFN fires when its input is above 0, and its entropy is low if it "
        f"nearly always does the same. We tune arch3 for {steps} steps with each penalty, and with "
        "none. On held-out stories, we measure perplexity and simulate a two-bit branch predictor "
        "for each unit. The bar is that some penalty cuts mispredictions by "
        f"{1 - _MOST_MISPREDICTIONS:.0%} and raises perplexity by at most "
        f"{_MOST_PERPLEXITY - 1:.0%}. The full run's penalty of 1.1 was added after 1 had gained "
        "too little and 1.5 had cost too much. Our kernels have no such branches, so no time is "
        "saved.",
        plots=[
            Plot(x, "perplexity", {"measured": list(zip(entropies, scores, strict=True))}),
            Plot(x, "% mispredicted", {"simulated": list(zip(entropies, percent, strict=True))}),
        ],
    )


def _above_zero(shares: list[float]) -> list[float]:
    """The shares, kept above 0. A ratio's interval is found from logarithms, and 0 has none."""
    return [max(share, 1e-6) for share in shares]
