"""Rows 16 to 19 of the scorecard, given made-up measurements: each verdict must be possible."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import cflow
from cflow.host.units import MIB
from cflow.measure.perplexity import Perplexity, ScoredDocument
from cflow.studies.lab import Lab
from cflow.studies.neighbours import hact
from cflow.studies.neighbours.hact_training import Pruned, Tuned, judge_firing, judge_pruning
from cflow.studies.scorecard import FAILS, HOLDS, INCONCLUSIVE, UNTESTABLE


@pytest.fixture
def timed(monkeypatch):
    """Runs a study in which the first contender has these speeds, and the second always has 1."""

    def run(study, speeds, cache_bytes=32 * MIB):
        computer = SimpleNamespace(caches=[SimpleNamespace(size_bytes=cache_bytes)])
        monkeypatch.setattr(hact, "machine", lambda: computer)
        monkeypatch.setattr(hact, "_token_bytes", lambda *_: MIB)
        monkeypatch.setattr(hact, "cloned_model", lambda spec, _: cflow.random_model(spec))
        monkeypatch.setattr(hact, "misses", lambda *_, **__: MISSES)
        monkeypatch.setattr(Lab, "speeds", lambda *_: [speeds, [1.0] * 4])
        return study(Lab(quick=True)).verdict

    return run


MISSES = SimpleNamespace(by_cause={"KV cache": [1000]})


@pytest.mark.parametrize(
    ("speeds", "verdict"),
    [([3, 3.1, 2.9, 3], HOLDS), ([1.3, 1.31, 1.29, 1.3], FAILS), ([1, 3, 2, 2], INCONCLUSIVE)],
)
def test_the_cliff(timed, speeds, verdict):
    assert timed(hact.cliff, speeds) == verdict


def test_the_cliff_that_is_judged_is_the_one_on_the_curve(monkeypatch):
    noise = np.random.default_rng(0)  # so that a size that was timed twice would differ
    computer = SimpleNamespace(caches=[SimpleNamespace(size_bytes=32 * MIB)])
    monkeypatch.setattr(hact, "machine", lambda: computer)
    monkeypatch.setattr(hact, "_bandwidths", lambda _, of, __: noise.uniform(1, 9, (len(of), 4)))
    claim = hact.cliff(Lab(quick=False))
    curve = {round(mib, 1): rate for mib, rate in claim.plots[0].curves["an f32 matvec"]}
    assert claim.figures[0].value == pytest.approx(curve[4] / curve[128])


def test_no_cliff_is_expected_inside_a_huge_cache(timed):
    assert timed(hact.cliff, [1.0] * 4, cache_bytes=1152 * MIB) == UNTESTABLE


@pytest.mark.parametrize(
    ("speeds", "verdict"),
    [
        ([1.4, 1.5, 1.4, 1.5], HOLDS),
        ([1, 1.01, 0.99, 1], FAILS),
        ([0.8, 1.5, 1, 1.2], INCONCLUSIVE),
    ],
)
def test_the_kv_layout(timed, speeds, verdict):
    assert timed(hact.kv_layouts, speeds) == verdict


def losses(perplexity, scatter=0.0):
    """Ten documents, whose losses for a token lie `scatter` above and below the mean in turn."""
    means = [math.log(perplexity) + scatter * (-1) ** n for n in range(10)]
    return Perplexity.of([ScoredDocument([0] * 100, [mean] * 100) for mean in means], 1, "trained")


@pytest.mark.parametrize(
    ("ffn_bytes", "by_gates", "verdict"),
    [
        (100, losses(18, 0.01), HOLDS),
        (101, losses(18, 0.01), FAILS),  # better, but over the budget
        (100, losses(22, 0.01), FAILS),
        (100, losses(19.5, 0.2), INCONCLUSIVE),
    ],
)
def test_pruning(ffn_bytes, by_gates, verdict):
    whole = Pruned(200, [64], losses(12), [1, 1])
    gates, control = (
        Pruned(ffn_bytes, [32], by_gates, [2, 2]),
        Pruned(100, [32], losses(20), [2, 2]),
    )
    rescaled = Pruned(100, [32], losses(15), [2, 2])
    assert judge_pruning("a model", 100, whole, gates, control, rescaled).verdict == verdict


GOOD, COLLAPSED, WEAK = (0.2, losses(18.2)), (0.0, losses(29)), (0.36, losses(18))


@pytest.mark.parametrize(
    ("runs", "verdict"),
    [
        ([WEAK, GOOD, COLLAPSED], HOLDS),
        ([COLLAPSED], FAILS),
        ([WEAK, COLLAPSED], FAILS),  # each meets one bound, but neither meets both
        ([WEAK, (0.2, losses(18.8, 0.1)), COLLAPSED], INCONCLUSIVE),
    ],
)
def test_firing(runs, verdict):
    control = Tuned(0, 0.9, [0.38] * 4, losses(18))
    penalised = [Tuned(n, 0.5, [share] * 4, own) for n, (share, own) in enumerate(runs, 1)]
    assert judge_firing(18, control, penalised, 100).verdict == verdict
