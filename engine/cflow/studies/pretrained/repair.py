"""Can δd be added to a model that was trained without it?"""

from typing import NamedTuple

from cflow.errors import require
from cflow.formats.loading import load
from cflow.measure.divergence import divergences
from cflow.measure.estimate import Estimate
from cflow.model.hyperparameters import per_layer
from cflow.studies.lab import Lab
from cflow.studies.pretrained.rules import TOLERABLE_KL, verdict_on_repair
from cflow.studies.recorded import recorded
from cflow.studies.scorecard import Finding
from cflow.text.corpus import halves
from cflow.training.retrofit.api import retrofit


class Repair(NamedTuple):
    model: str
    delayed_layers: int
    layers: int
    untouched: Estimate
    repaired: Estimate
    all_repaired: Estimate | None  # with every layer delayed, as in the paper's own models


def delays_cannot_be_retrofitted(lab: Lab) -> Finding:
    return finding_of(_on_a_shipped_model(lab), _on_a_real_model())


def finding_of(here: Repair, real: Repair) -> Finding:
    return Finding(
        f"In {_summary(real)}. That run is recorded. Here, in {_summary(here)}. With every layer "
        f"delayed and repaired, the KL is {real.all_repaired or 'not recorded'} in the first and "
        f"{here.all_repaired} in the second.",
        "The KL divergence says how far the predictions have moved from the original model's; 0 "
        "means not at all. δd = 1 is added to just over half of the layers, which are chosen and "
        "repaired by least squares on one part of a text. The KL is measured on the other part. "
        f"The claim holds if its interval after the repair lies above {TOLERABLE_KL}, and does not "
        "hold if it lies below. Only the recorded run is judged: the shipped model minds a delay "
        "so little that the claim could not hold on it. Delaying every layer, as the paper does, "
        "is not judged.",
        verdict_on_repair(real.repaired),
    )


def _summary(run: Repair) -> str:
    return (
        f"{run.model}, delaying {run.delayed_layers} of {run.layers} layers costs a KL of "
        f"{run.repaired} after a repair, and {run.untouched} without one"
    )


def _on_a_shipped_model(lab: Lab) -> Repair:
    model = load("standard")
    layers = model.spec.layers
    calibration, held_out = halves("stories")
    most, every = (
        retrofit(model, calibration, dense_delay=1, layers=count, progress=lab.progress)
        for count in (_most_of(layers), layers)
    )
    delays = per_layer(most.spec, "dense_delay")
    models = [model.replace(dense_delay=delays), most, every]
    measured = divergences(models, model, held_out, context=256, progress=lab.progress)
    losses = (one.estimate for one in measured)
    return Repair("a shipped model", sum(delays), layers, *losses)


def _on_a_real_model() -> Repair:
    record = recorded("retrofit")  # by benchmarks/retrofit.py
    layers = len(record["ranking"])
    points = {point["count"]: point for point in record["points"]}
    most = _most_of(layers)
    require(most in points, f"No repair of {most} layers is recorded. Run {record['command']}.")

    def loss(count: int, state: str) -> Estimate:
        return Estimate(*(points[count][state][key] for key in ("kl", "low", "high")))

    return Repair(
        record["model"].rpartition("/")[2],
        most,
        layers,
        loss(most, "untouched"),
        loss(most, "repaired"),
        loss(layers, "repaired") if layers in points else None,
    )


def _most_of(layers: int) -> int:
    return layers // 2 + 1
