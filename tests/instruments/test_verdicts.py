"""The claims that rest on time, given made-up timings: each verdict must follow them."""

from types import SimpleNamespace

import pytest

import cflow
from cflow.host.direct_io import DIRECT
from cflow.measure.compare import Comparison
from cflow.measure.ratios import Ratio
from cflow.studies import paper_claims
from cflow.studies.neighbours import STUDIES, hact, resident, silicon
from cflow.studies.neighbours.study import Budget
from cflow.studies.scorecard import FAILS, HOLDS, INCONCLUSIVE

GAIN, NO_GAIN, UNCLEAR = Ratio(1.3, 1.2, 1.4), Ratio(1.0, 0.98, 1.02), Ratio(1.1, 0.9, 1.3)


@pytest.mark.parametrize(
    ("claim", "verdicts"),
    [
        ("fusing_helps", [HOLDS, FAILS, INCONCLUSIVE]),
        ("prefetch_helps", [HOLDS, FAILS, INCONCLUSIVE]),
        ("delays_pay", [HOLDS, INCONCLUSIVE, INCONCLUSIVE]),  # the bytes fall in any case
        ("stage_major_helps", [HOLDS, FAILS, INCONCLUSIVE]),
        ("faster_than_llama_cpp", [HOLDS, FAILS, INCONCLUSIVE]),
    ],
)
def test_a_claim_of_the_paper(monkeypatch, shipped, claim, verdicts):
    monkeypatch.setattr(cflow.Engine, "storage_mode", DIRECT)
    monkeypatch.setattr(paper_claims, "is_installed", lambda _: True)
    monkeypatch.setattr(paper_claims, "cloned_model", lambda *_: shipped)
    side = SimpleNamespace(engine="a peer", tokens_per_second=100.0)
    for ratio, verdict in zip((GAIN, NO_GAIN, UNCLEAR), verdicts, strict=True):
        compared = Comparison(100.0, 100.0 * ratio.value, ratio)
        benched = SimpleNamespace(engines=(side, side), ratio=ratio, threads=1)
        monkeypatch.setattr(paper_claims, "compare", lambda *_, result=compared, **__: result)
        monkeypatch.setattr(paper_claims, "bench", lambda *_, result=benched, **__: result)
        finding = getattr(paper_claims, claim)(paper_claims.Lab(quick=True, progress=None))
        assert finding.verdict == verdict
        assert str(ratio) in finding.ours


# study -> the speed of a run, if the claim's effect is a factor of `gain`
SPEEDS = {
    "ternary": lambda gain, model, work, options: (
        (gain if model.quant == "ternary" else 1) / model.spec.parameters
    ),
    "context": lambda gain, model, work, options: (
        1 if gain > 1 and model.spec.graph.has("scan") else 1 / work.depth
    ),
    "growth": lambda gain, model, work, options: 50 * gain,
    "schedules": lambda gain, model, work, options: gain ** (options["schedule"] == "decoupled"),
    "batch": lambda gain, model, work, options: gain ** (options["sequences"] > 1),
    "cliff": lambda gain, model, work, options: (
        gain ** (model.spec.parameters < 4_000_000) / model.spec.parameters
    ),
    "kv_layout": lambda gain, model, work, options: gain ** (options["kv_layout"] == "blocks"),
}


@pytest.mark.parametrize(("gain", "verdict"), [(5.0, HOLDS), (1.0, FAILS)])
@pytest.mark.parametrize("study", SPEEDS)
def test_a_study_of_a_related_design(monkeypatch, study, gain, verdict):
    def timed(budget, runs):
        return [[SPEEDS[study](gain, *run)] * 4 for run in runs]

    for module in (hact, resident, silicon):
        monkeypatch.setattr(module, "speeds_in_turns", timed)
        monkeypatch.setattr(
            module, "cloned_model", lambda spec, quant: cflow.random_model(spec, quant=quant)
        )
    for module in (hact, resident):
        monkeypatch.setattr(module, "machine", lambda: cflow.machine("r6i.8xlarge"))
    monkeypatch.setattr(silicon, "_spread", lambda _: 1.0)
    assert STUDIES[study](Budget(quick=True)).verdict == verdict
