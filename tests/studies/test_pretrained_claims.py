"""Rows 20 and 21 of the scorecard: each rule can give each verdict, and the race is fair."""

import pytest

import cflow
from cflow.measure.estimate import Estimate
from cflow.runtime.disk.expert_cache import frame_bytes, frames_for, frames_in_use
from cflow.studies.lab import Lab
from cflow.studies.pretrained import delay_or_cache, race, repair
from cflow.studies.recorded import recorded
from cflow.studies.scorecard import FAILS, HOLDS, INCONCLUSIVE

SMALL, UNSURE, LARGE = Estimate(0.1, 0.05, 0.2), Estimate(0.25, 0.2, 0.3), Estimate(1, 0.3, 2)


@pytest.mark.parametrize(
    ("loss", "verdict"), [(SMALL, FAILS), (UNSURE, INCONCLUSIVE), (LARGE, HOLDS)]
)
def test_the_verdict_on_retrofitting_follows_the_real_models_repaired_loss(loss, verdict):
    here, real = (repair.RepairCosts("a model", 16, 30, LARGE, one, LARGE) for one in (SMALL, loss))
    assert repair.judge_repairs(here, real).verdict == verdict


def raced(*results):
    """A race with these (knob, speed, KL), in which every gain is known to within 2%."""
    speeds = {f"{knob} at {speed}": speed for knob, speed, _ in results}
    entrants = [
        {"knob": knob, "label": label, "gain": [speed], "kl": [loss.value, loss.low, loss.high]}
        for label, (knob, speed, loss) in zip(speeds, results, strict=True)
    ]
    delay, *rivals = race.finalists(entrants)
    gains = {one: [speeds[delay] / speeds[one] * f for f in (1, 0.98, 1.02)] for one in rivals}
    final = {"delay": delay, "gains": gains}
    return recorded("delay_or_cache") | {"entrants": entrants, "final": final}


@pytest.mark.parametrize(
    ("results", "verdict"),
    [
        ([("δe", 13, SMALL), ("bias", 12, SMALL), ("bias", 20, LARGE)], HOLDS),
        ([("δe", 13, SMALL), ("δe", 30, LARGE), ("bias", 14, SMALL), ("bias", 11, SMALL)], FAILS),
        ([("δe", 13, SMALL), ("δe", 9, SMALL), ("top-k", 20, UNSURE)], HOLDS),
        ([("δe", 30, LARGE)], FAILS),
        ([("δe", 30, UNSURE)], INCONCLUSIVE),
    ],
)
def test_each_knob_enters_with_its_fastest_tolerable_setting(results, verdict):
    assert delay_or_cache.verdict_of(raced(("cache", 10, SMALL), *results)) == verdict


def test_the_race_has_a_verdict_only_if_both_of_its_runs_agree():
    holds, fails = (raced(("cache", 10, SMALL), ("δe", speed, SMALL)) for speed in (13, 8))
    pairs = (holds, holds), (fails, fails), (holds, fails), (fails, holds)
    verdicts = [delay_or_cache.judge_races(*pair).verdict for pair in pairs]
    assert verdicts == [HOLDS, FAILS, INCONCLUSIVE, INCONCLUSIVE]
    assert delay_or_cache.judge_races(holds, recorded("delay_or_cache")).figures


def test_all_the_entrants_get_the_same_tokens_and_the_same_memory(monkeypatch):
    seen, real = [], race._runner

    def runner(engine, tokens, *others):
        seen.append((engine.executor, tokens))
        turn = real(engine, tokens, *others)
        return lambda: turn() and (2.0 if engine.options.lookahead else 1.0)

    monkeypatch.setattr(race, "_runner", runner)
    model = cflow.load("standard")
    entrants = race.entrants_for(model, [0.4], ["mxfp4"])
    run = race.race(entrants, "stories", 10.0, rounds=2, turn_tokens=8)
    half_bytes = model.layout().bank_bytes / 2
    for executor, tokens in seen:
        plan = executor.decoder.plan
        assert 0 <= half_bytes - frames_for(plan) * frame_bytes(plan.layout) < half_bytes / 24
        assert frames_in_use(plan) <= frames_for(plan)  # so no other buffer holds an expert
        assert tokens == seen[0][1]
    results = {one["label"]: one for one in run["entrants"]}
    assert results["lookahead"]["gain"] == pytest.approx([2] * 3)
    assert run["final"]["gains"]["lookahead"] == pytest.approx([0.5] * 3)
    lossless = [label for label, one in results.items() if not one["kl"][0]]
    assert lossless == ["the cache alone", "lookahead"]
    for label in ("top-1", "a bias of 0.4", "experts in mxfp4"):
        read_bytes = results[label]["disk_bytes_per_token"]
        assert read_bytes < results["the cache alone"]["disk_bytes_per_token"]
    assert delay_or_cache.verdict_of(run) == FAILS


@pytest.mark.slow
def test_the_shipped_model_is_scored_on_text_that_its_repair_never_saw(monkeypatch):
    texts = {}

    def noting(name, place):
        function = getattr(repair, name)

        def noted(*arguments, **options):
            texts[name] = set(arguments[place])
            return function(*arguments, **options)

        monkeypatch.setattr(repair, name, noted)

    noting("retrofit", 1)
    noting("divergences", 2)
    run = repair._on_a_shipped_model(Lab(quick=True, progress=None))
    assert texts["retrofit"].isdisjoint(texts["divergences"])
    assert run.delayed_layers == 4
    assert run.repaired.value < min(run.untouched.value, run.all_repaired.value)
