"""Rows 20 and 21 of the scorecard: each rule can give each verdict, and the race is fair."""

import dataclasses

import pytest

import cflow
from cflow.measure.estimate import Estimate, Ratio
from cflow.studies.lab import Lab
from cflow.studies.pretrained import delay_or_cache, repair
from cflow.studies.recorded import recorded
from cflow.studies.scorecard import FAILS, HOLDS, INCONCLUSIVE

SMALL, UNSURE, LARGE = Estimate(0.1, 0.05, 0.2), Estimate(0.25, 0.2, 0.3), Estimate(1, 0.3, 2)
FASTER, SLOWER = Ratio(1.3, 1.2, 1.4), Ratio(0.8, 0.7, 0.9)


@pytest.mark.parametrize(
    ("loss", "verdict"), [(SMALL, FAILS), (UNSURE, INCONCLUSIVE), (LARGE, HOLDS)]
)
def test_the_verdict_on_retrofitting_follows_the_real_models_repaired_loss(loss, verdict):
    here, real = (repair.RepairCosts("a model", 16, 30, LARGE, one, LARGE) for one in (SMALL, loss))
    assert repair.judge_repairs(here, real).verdict == verdict


def test_the_race_has_a_verdict_only_if_both_of_its_runs_agree():
    def raced(gain):
        run = recorded("delay_or_cache")
        sizes = [size | {"gain": dataclasses.asdict(gain)} for size in run["sizes"]]
        return run | {"sizes": sizes, "delay_kl": [SMALL.value, SMALL.low, SMALL.high]}

    holds, fails = raced(FASTER), raced(SLOWER)
    pairs = (holds, holds), (fails, fails), (holds, fails), (fails, holds)
    verdicts = [delay_or_cache.judge_races(*pair).verdict for pair in pairs]
    assert verdicts == [HOLDS, FAILS, INCONCLUSIVE, INCONCLUSIVE]


def test_both_sides_of_the_race_get_the_same_tokens_and_the_same_memory(monkeypatch):
    seen = []

    def runner(engine, steps, *_):
        seen.append((engine.model.spec.expert_delay, engine.options, steps))
        return lambda: 2.0 if engine.options.lookahead else 1.0

    monkeypatch.setattr(delay_or_cache, "_runner", runner)
    model = cflow.load("standard")
    run = delay_or_cache.race(model, "stories", 10.0, rounds=2, turn_tokens=4)
    record_bytes = model.layout().bank_bytes // 48
    # δe = 1 holds two layers' top-2, and half of the experts are 24.
    assert [size["memory_bytes"] / record_bytes for size in run["sizes"]] == [4, 24]
    sides = [(late, o.lookahead, o.expert_cache_bytes / record_bytes) for late, o, _ in seen]
    assert sides == [(1, 0, 4), (0, 1, 4), (1, 0, 24), (0, 1, 24), (1, 0, 0)]
    assert all(steps == seen[0][2] for *_, steps in seen)
    assert "Once upon a time" in model.tokenizer.decode([token for token, _ in seen[0][2]])
    assert [size["gain"]["value"] for size in run["sizes"]] == pytest.approx([0.5, 0.5])
    assert run["rival_kl"] == 0 < run["delay_kl"][1]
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
