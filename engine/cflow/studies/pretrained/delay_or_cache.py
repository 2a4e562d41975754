"""Claim 21: is δe a better way to hide the disk than its rivals, given the same RAM?

`race.py` times a few settings of each knob. The rule here was fixed before that race was first run.
"""

from collections.abc import Sequence

from cflow.formats.loading import load
from cflow.measure.estimate import Estimate, Ratio
from cflow.studies.lab import Lab
from cflow.studies.pretrained.race import Race, entrants_for, race
from cflow.studies.recorded import recorded
from cflow.studies.rules import TOLERABLE_KL, agreed, verdict, verdict_on_ratio
from cflow.studies.scorecard import (
    FAILS,
    HOLDS,
    INCONCLUSIVE,
    MEASURED,
    RECORDED,
    Claim,
    Figure,
    figure,
)

DELAY_WINS = Claim(
    21,
    "Adding an expert delay beats the other ways to hide the disk",
    "not tested: its control neither caches experts nor reads them early",
)

# A tiny model has so little to read that only a slow disk keeps it waiting as a real one waits.
_TINY_GB_PER_SECOND = 0.1
_OUTCOMES = {
    HOLDS: "the delay wins",
    FAILS: "the delay loses",
    INCONCLUSIVE: "the result is unclear",
}


def delay_beats_a_cache(lab: Lab) -> Claim:
    rounds, turn_tokens = (8, 8) if lab.quick else (16, 32)
    # This model's rows are too short for the K-quants, which leaves one format below Q4_0.
    entrants = entrants_for(load("standard"), biases=[0.2, 0.4], quants=["mxfp4"])
    here = race(
        entrants,
        "stories",
        _TINY_GB_PER_SECOND,
        rounds=rounds,
        turn_tokens=turn_tokens,
        progress=lab.progress,
    )
    return judge_races(here, recorded("delay_or_cache"))


def judge_races(here: Race, real: Race) -> Claim:
    """Claim 21, judged on the race of a shipped model and on the recorded race of a real one."""
    on_real, on_shipped = verdict_of(real), verdict_of(here)
    real_judged, real_others = _figures(real, "Granite", RECORDED)
    judged, others = _figures(here, "Shipped model", MEASURED)
    return DELAY_WINS.tested(
        agreed([on_real, on_shipped]),
        judged=real_judged + judged,
        others=real_others + others,
        method="The delay, δe = 1, uses all the experts' results, or only the weakest ones', a "
        "layer late. Its rivals are an expert cache alone, lookahead, a smaller top-k, a bias "
        "towards cached experts, and a smaller format for the experts. All decode the same text in "
        "turns, and all get the same cache, with room for half of the original experts. Each knob "
        "is entered with its fastest setting whose KL divergence from the original model is at "
        f"most {TOLERABLE_KL}, and a rival that has none is left out. The delay wins if it is "
        "faster than every rival. It loses if a gain of 5% over any one of them is ruled out, or "
        "if its own KL is always above that limit. The verdict needs both models to agree: on "
        f"Granite {_OUTCOMES[on_real]}, and on a small shipped model {_OUTCOMES[on_shipped]}. "
        "Neither was trained with the delay. "
        f"The shipped model is measured on {here['cpu']}, by {here['storage_mode']}; "
        f"{real['model']} was recorded on {real['cpu']}, by {real['storage_mode']}.",
    )


def verdict_of(run: Race) -> str:
    gains = [Ratio(*gain) for gain in run["final"]["gains"].values()]
    return verdict_on_race(gains, _loss(run, run["final"]["delay"]))


def verdict_on_race(gains: Sequence[Ratio], loss: Estimate) -> str:
    """The verdict on one model. `gains` are the delay's speeds over each rival's. The delay has to
    be faster than all of them, and to leave a model worth running."""
    speeds = {verdict_on_ratio(gain) for gain in gains}
    return verdict(
        holds=speeds == {HOLDS} and loss.high <= TOLERABLE_KL,
        fails=FAILS in speeds or loss.low > TOLERABLE_KL,
    )


def _figures(run: Race, model: str, basis: str) -> tuple[list[Figure], list[Figure]]:
    """The figures of one race that are judged, and the others."""
    delay, gains = run["final"]["delay"], run["final"]["gains"]
    own, *theirs = (
        figure(f"{model}, KL of {label}", _loss(run, label), "nats", basis)
        for label in (delay, *gains)
    )
    speeds = [
        figure(f"{model}, its speed against {label}", Ratio(*gain), "×", basis)
        for label, gain in gains.items()
    ]
    return [own, *speeds], theirs


def _loss(run: Race, label: str) -> Estimate:
    return next(Estimate(*one["kl"]) for one in run["entrants"] if one["label"] == label)
