"""Each row of the scorecard can come out either way, and its control is a fair one."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import cflow
from cflow.host.direct_io import DIRECT
from cflow.measure.estimate import Estimate, Ratio
from cflow.measure.workload import EngineRunner, Workload
from cflow.plan.inner_loops import inner_loops, twin_loop
from cflow.studies import lab
from cflow.studies.claims import CLAIMS, run_test
from cflow.studies.neighbours import hact, resident, silicon
from cflow.studies.paper import kernels, peer, reading
from cflow.studies.paper.kernels import Mismatch
from cflow.studies.pretrained.delay_or_cache import verdict_on_race
from cflow.studies.pretrained.repair import verdict_on_repair
from cflow.studies.rules import verdict_on_ratio
from cflow.studies.scorecard import FAILS, HOLDS, INCONCLUSIVE, UNTESTABLE

GAIN, NO_GAIN, UNCLEAR = Ratio(1.3, 1.2, 1.4), Ratio(1.0, 0.98, 1.02), Ratio(1.1, 0.9, 1.3)
HALVED, LARGE_GAIN = Ratio(0.5, 0.4, 0.6), Ratio(5, 4.5, 5.5)
SMALL_KL, UNSURE_KL, LARGE_KL = (
    Estimate(0.1, 0.05, 0.2),
    Estimate(0.25, 0.2, 0.3),
    Estimate(1, 0.3, 2),
)
ALIKE = Mismatch(Estimate(0.01, 0, 0.05), Estimate(1, 0.5, 2))
IS_FASTER = verdict_on_ratio, [(GAIN, HOLDS), (NO_GAIN, FAILS), (UNCLEAR, INCONCLUSIVE)]

# row -> (its rule, cases). A case is the rule's arguments, and then the verdict.
CASES = {
    1: (reading.judge_expert_bytes, [(16, HOLDS), (8, FAILS)]),
    2: (kernels.judge_tiles, [(7.7, HOLDS), (3.2, FAILS)]),
    3: (
        kernels.judge_simd,
        [
            ([ALIKE, ALIKE], HOLDS),
            ([ALIKE, ALIKE._replace(other_first=Estimate(0.3, 0.2, 0.4))], FAILS),
            ([ALIKE._replace(lost_of_32=Estimate(7, 6, 8)), ALIKE], FAILS),
            ([ALIKE, ALIKE._replace(other_first=Estimate(0.05, 0.02, 0.15))], INCONCLUSIVE),
        ],
    ),
    4: (kernels.judge_fusing, [([3, 2], HOLDS), ([1, 0.9], FAILS), ([1.2, 1], INCONCLUSIVE)]),
    5: (reading.judge_order, [(1.0, HOLDS), (0.99, FAILS)]),
    6: IS_FASTER,
    7: (
        reading.judge_delays,
        [
            (True, GAIN, HOLDS),
            (True, NO_GAIN, FAILS),
            (False, GAIN, FAILS),
            (True, UNCLEAR, INCONCLUSIVE),
            (True, None, UNTESTABLE),
        ],
    ),
    8: IS_FASTER,
    9: IS_FASTER,
    10: (
        silicon.judge_ternary,
        [(LARGE_GAIN, HOLDS), (GAIN, FAILS), (Ratio(4.5, 4, 5), INCONCLUSIVE)],
    ),
    11: (
        silicon.judge_context,
        [
            (NO_GAIN, HALVED, HOLDS),
            (HALVED, HALVED, FAILS),
            (NO_GAIN, GAIN, FAILS),
            (NO_GAIN, NO_GAIN, INCONCLUSIVE),
            (Ratio(0.97, 0.85, 1.1), HALVED, INCONCLUSIVE),
        ],
    ),
    12: (
        silicon.judge_growth,
        [
            (10, GAIN, 0.9, HOLDS),
            (10, HALVED, 0.9, FAILS),
            (1, HALVED, 0.9, FAILS),
            (10, UNCLEAR, 0.9, INCONCLUSIVE),
            (1, GAIN, 0.9, INCONCLUSIVE),
            (10, GAIN, 0.1, INCONCLUSIVE),
        ],
    ),
    13: (
        resident.judge_decoupling,
        [
            (GAIN, 4, HOLDS),
            (HALVED, 4, FAILS),
            (UNCLEAR, 4, INCONCLUSIVE),
            (HALVED, 3, UNTESTABLE),
            (GAIN, 2, UNTESTABLE),
        ],
    ),
    14: (
        resident.judge_batch,
        [(LARGE_GAIN, HOLDS), (GAIN, FAILS), (Ratio(2, 1.6, 2.5), INCONCLUSIVE)],
    ),
    20: (verdict_on_repair, [(LARGE_KL, HOLDS), (SMALL_KL, FAILS), (UNSURE_KL, INCONCLUSIVE)]),
    21: (
        verdict_on_race,
        [
            ([GAIN, GAIN], SMALL_KL, HOLDS),
            ([GAIN, GAIN], LARGE_KL, FAILS),
            ([HALVED, HALVED], SMALL_KL, FAILS),
            ([GAIN, GAIN], UNSURE_KL, INCONCLUSIVE),
            ([GAIN, HALVED], SMALL_KL, FAILS),
            ([UNCLEAR, GAIN], SMALL_KL, INCONCLUSIVE),
        ],
    ),
}
# The rows whose cases are the parameters of a test in another file
HACT = runpy.run_path(str(Path(__file__).with_name("test_hact_verdicts.py")))
TESTED_APART = {
    16: HACT["test_the_cliff"],
    17: HACT["test_pruning"],
    18: HACT["test_the_kv_layout"],
    19: HACT["test_firing"],
}
EXACT = {1, 2, 5}  # one count without noise, so never inconclusive
JUDGED_ROWS = [claim.number for claim, _ in CLAIMS if claim != resident.PIPELINE]


@pytest.mark.parametrize("row", CASES)
def test_a_rows_verdict_follows_its_numbers(row):
    rule, cases = CASES[row]
    assert [rule(*numbers) for *numbers, _ in cases] == [verdict for *_, verdict in cases]


@pytest.mark.parametrize("row", JUDGED_ROWS)
def test_every_row_that_is_judged_has_a_case_for_each_verdict(row):
    cases = TESTED_APART[row].pytestmark[0].args[1] if row in TESTED_APART else CASES[row][1]
    expected = {HOLDS, FAILS} if row in EXACT else {HOLDS, FAILS, INCONCLUSIVE}
    assert {verdict for *_, verdict in cases} >= expected


@pytest.mark.parametrize("row", [6, 7, 8, 9])
def test_a_timed_claim_of_the_paper_is_judged_on_its_timing(monkeypatch, shipped, row):
    monkeypatch.setattr(cflow.Engine, "storage_mode", DIRECT)
    monkeypatch.setattr(peer, "is_installed", lambda _: True)
    for module in (lab, peer):
        monkeypatch.setattr(module, "cloned_model", lambda *_: shipped)
    side = SimpleNamespace(engine="a peer", tokens_per_second=100.0, settings="its best")
    for ratio, verdict in IS_FASTER[1]:
        timed = SimpleNamespace(engines=(side, side), ratio=ratio, threads=1)
        monkeypatch.setattr(lab, "compare", lambda *_, result=timed, **__: result)
        monkeypatch.setattr(peer, "bench", lambda *_, result=timed, **__: result)
        claim = run_test(row, lab.Lab(quick=True))
        assert (claim.number, claim.verdict) == (row, verdict)
        first = claim.figures[0]
        assert first.judged and Ratio(first.value, first.low, first.high) == ratio


# row -> the speed of a run, if the claim's effect is a factor of `gain`
SPEEDS = {
    10: lambda gain, model, work, options: (
        gain ** (options.get("ternary_kernel") == "lookup") / model.spec.parameters
    ),
    11: lambda gain, model, work, options: (
        1 if gain > 1 and not model.spec.graph.rewind_positions else 1 / work.depth
    ),
    12: lambda gain, model, work, options: 50 * gain,
    # Beating barriers is not enough: the control is the better of the two other schedules.
    13: lambda gain, model, work, options: {"barrier": 0.5, "decoupled": gain}.get(
        options["schedule"], 1
    ),
    14: lambda gain, model, work, options: gain ** (options["sequences"] > 1),
    16: lambda gain, model, work, options: (
        gain ** (model.spec.parameters < 4_000_000) / model.spec.parameters
    ),
    18: lambda gain, model, work, options: gain ** (options["kv_layout"] == "blocks"),
}


@pytest.mark.parametrize(("gain", "verdict"), [(5.0, HOLDS), (1.0, FAILS)])
@pytest.mark.parametrize("row", SPEEDS)
def test_a_claim_of_a_related_design_is_judged_on_its_timing(monkeypatch, row, gain, verdict):
    def timed(_, runs):
        return [[SPEEDS[row](gain, *run)] * 4 for run in runs]

    monkeypatch.setattr(lab.Lab, "speeds", timed)
    for module in (hact, resident, silicon):
        monkeypatch.setattr(
            module, "cloned_model", lambda spec, quant: cflow.random_model(spec, quant=quant)
        )
    for module in (hact, resident):
        monkeypatch.setattr(module, "machine", lambda: cflow.machine("r6i.8xlarge"))
    monkeypatch.setattr(silicon, "_spread", lambda _: 1.0)
    monkeypatch.setattr(silicon, "is_installed", lambda _: False)
    claim = run_test(row, lab.Lab(quick=row != 12))
    assert (claim.number, claim.verdict) == (row, verdict)


def test_both_sides_of_claim_13_multiply_with_the_same_kernel(shipped):
    kernels_used = []
    for schedule in ("dataflow", "decoupled"):
        options = {"schedule": schedule, "sequences": resident.SEQUENCES, "threads": 2}
        with cflow.Engine(shipped, context=4, **options) as engine:
            EngineRunner(engine, Workload(1))()
            plans = [program.plan for program in engine.executor._programs.values()]
        plan = max(plans, key=lambda plan: plan.tokens)
        loops = inner_loops(plan, "q4_0", routed=False)
        widest = max(count for count, loop in enumerate(loops) if loop)
        assert plan.tokens % widest == 0
        kernels_used.append((widest, twin_loop(plan, "q4_0", for_all_tokens=True)))
    assert kernels_used[0] == kernels_used[1]


@pytest.mark.parametrize("matrices", [2, 3])
def test_what_fusing_saves_can_be_counted_by_hand(matrices):
    """A slice of the input is 16 cache lines, and a tile's running sums are 8. The sums outlast
    one tile of 18 KB in a 32 KB cache, but not two."""
    apart, fused = 16 * matrices, 16 + 8 * matrices
    assert kernels.fusing_saves(matrices) == pytest.approx(apart / fused, rel=0.02)


def test_shuffled_weights_are_not_in_compute_order(shipped):
    shares = map(reading.forward_share, (shipped, reading.shuffled(shipped)))
    assert list(map(reading.judge_order, shares)) == [HOLDS, FAILS]


def test_logits_that_differ_do_not_match():
    ours, other = np.random.default_rng(0).normal(size=(2, 256, 2048))
    verdicts = [kernels.judge_simd([Mismatch.between(ours, one)]) for one in (ours + 1, other)]
    assert verdicts == [HOLDS, FAILS]


def test_alike_logits_are_reported_by_what_they_share():
    same, shared = ALIKE.figures("a control")
    assert (same.value, same.low, same.high) == pytest.approx((99, 95, 100))
    assert (shared.value, shared.low, shared.high) == (31, 30, 31.5)


def test_a_test_that_cannot_run_gives_its_cause_and_no_figure(monkeypatch):
    monkeypatch.setattr(peer, "is_installed", lambda _: False)
    card = cflow.claims(rows=[9])
    (claim,) = card.claims
    assert (claim.verdict, claim.figures) == (UNTESTABLE, ())
    assert "No result." in repr(card) and "llama.cpp is not installed" in repr(card)
