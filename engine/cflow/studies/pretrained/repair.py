"""Claim 20: can δd be added to a model that was trained without it?"""

from typing import NamedTuple

from cflow.errors import require
from cflow.formats.loading import load
from cflow.measure.divergence import divergences
from cflow.measure.estimate import Estimate
from cflow.model.hyperparameters import per_layer
from cflow.studies.lab import Lab
from cflow.studies.recorded import recorded
from cflow.studies.rules import TOLERABLE_KL, verdict
from cflow.studies.scorecard import MEASURED, RECORDED, Claim, Figure, figure
from cflow.text.corpus import halves
from cflow.training.retrofit.api import retrofit

NO_RETROFIT = Claim(
    20,
    "Delays cannot be added to a model after its training",
    "a model has to be trained with them; no figure",
)


class RepairCosts(NamedTuple):
    """The KL divergence that a delay costs one model, with and without a repair."""

    model: str
    delayed_layers: int
    layers: int
    untouched: Estimate
    repaired: Estimate
    all_repaired: Estimate | None  # with every layer delayed, as in the paper's own models

    def figures(self, basis: str) -> list[Figure]:
        """The figures of this model. The first is the cost after the repair."""
        some = f"{self.delayed_layers} of {self.layers} layers delayed"
        losses = {
            f"{some} and repaired": self.repaired,
            f"{some} and not repaired": self.untouched,
            "every layer delayed and repaired": self.all_repaired,
        }
        return [
            figure(f"KL of {self.model} with {case}", loss, "nats", basis)
            for case, loss in losses.items()
            if loss
        ]


def delays_cannot_be_retrofitted(lab: Lab) -> Claim:
    return judge_repairs(_on_a_shipped_model(lab), _on_a_real_model())


def judge_repairs(here: RepairCosts, real: RepairCosts) -> Claim:
    """Claim 20, judged on the recorded run of a real model."""
    repaired, *others = real.figures(RECORDED)
    return NO_RETROFIT.tested(
        verdict_on_repair(real.repaired),
        judged=[repaired],
        others=others + here.figures(MEASURED),
        method="The KL divergence says how far the predictions have moved from the original "
        "model's; 0 means not at all. δd = 1 is added to just over half of the layers, which are "
        "chosen and repaired by least squares on one part of a text. The KL is measured on the "
        f"other part. The claim holds if its interval after the repair lies above {TOLERABLE_KL}, "
        "and does not hold if it lies below. Only the recorded run is judged: the shipped model "
        "minds a delay so little that the claim could not hold on it. Delaying every layer, as the "
        "paper does, is not judged.",
    )


def verdict_on_repair(repaired: Estimate) -> str:
    return verdict(holds=repaired.low > TOLERABLE_KL, fails=repaired.high <= TOLERABLE_KL)


def _on_a_shipped_model(lab: Lab) -> RepairCosts:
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
    return RepairCosts("a shipped model", sum(delays), layers, *losses)


def _on_a_real_model() -> RepairCosts:
    record = recorded("retrofit")  # by benchmarks/retrofit.py
    layers = len(record["ranking"])
    points = {point["count"]: point for point in record["points"]}
    most = _most_of(layers)
    require(most in points, f"No repair of {most} layers is recorded. Run {record['command']}.")

    def loss(count: int, state: str) -> Estimate:
        return Estimate(*(points[count][state][key] for key in ("kl", "low", "high")))

    return RepairCosts(
        record["model"].rpartition("/")[2],
        most,
        layers,
        loss(most, "untouched"),
        loss(most, "repaired"),
        loss(layers, "repaired") if layers in points else None,
    )


def _most_of(layers: int) -> int:
    return layers // 2 + 1
