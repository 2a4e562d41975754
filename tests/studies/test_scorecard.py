"""How verdicts are shown and saved, and the run that is recorded."""

import datetime
import re
from dataclasses import replace
from pathlib import Path

import pytest

from cflow.measure.estimate import Estimate
from cflow.studies.claims import CLAIMS
from cflow.studies.recorded import recorded
from cflow.studies.scorecard import (
    ANALYTIC,
    FAILS,
    HOLDS,
    INCONCLUSIVE,
    MEASURED,
    PARTLY_RECORDED,
    RECORDED,
    SIMULATED,
    UNTESTABLE,
    Claim,
    Scorecard,
    figure,
    recorded_scorecard,
    verdict_in_words,
)
from cflow_lab.views.claims.scorecard import scorecard_answer

RELEASED_KEYS = {"number", "claim", "paper", "method", "verdict", "basis"}


def claim(number, verdict, basis=MEASURED):
    judged = [figure("A gain", 2, "×", basis)]
    return Claim(number, "A claim", "its source").tested(verdict, judged=judged, method="A method.")


@pytest.mark.parametrize(
    ("number", "verdict", "shown"),
    [
        (1, HOLDS, "agrees with the paper"),
        (20, FAILS, "disagrees with the paper"),
        (10, HOLDS, "agrees with the source"),
        (19, FAILS, "disagrees with the source"),
        (6, HOLDS, "true; the paper left it open"),
        (21, FAILS, "false; the paper left it open"),
        (8, INCONCLUSIVE, "inconclusive"),
        (13, UNTESTABLE, "cannot be tested here"),
    ],
)
def test_a_verdict_is_shown_as_agreement_with_its_source(number, verdict, shown):
    card = Scorecard("a CPU", False, (claim(number, verdict),))
    (saved,) = card.to_json()["claims"]
    assert saved["verdict"] == verdict
    assert saved.keys() > RELEASED_KEYS
    assert shown.upper() in repr(card)
    assert shown in scorecard_answer(card, "Recorded").title


def test_a_new_card_has_todays_date():
    before = datetime.date.today()
    date = datetime.date.fromisoformat(Scorecard("a CPU", True, ()).to_json()["date"])
    assert before <= date <= datetime.date.today()


def test_recorded_rows_are_not_counted_as_measured_just_now():
    here = claim(1, HOLDS), claim(4, FAILS), claim(8, INCONCLUSIVE)
    earlier = claim(17, HOLDS, RECORDED), claim(19, FAILS, RECORDED)
    card = Scorecard("a CPU", True, here + earlier)
    assert repr(card).count("recorded earlier") == 2
    answer = scorecard_answer(card, "Measured just now")
    assert answer.title == (
        "Of 5 results, 2 agree with their source (1 recorded), 2 disagree (1 recorded) and 1 is "
        "inconclusive"
    )
    assert "Rows 17 and 19 were recorded earlier" in answer.caption
    assert answer.table_html.count("recorded earlier") == 2
    assert [one["number"] for one in answer.rows if one["basis"] == RECORDED] == [17, 19]
    one_row = replace(card, claims=card.claims[-1:])
    assert "just now" not in scorecard_answer(one_row, "Measured just now").caption


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((Estimate(1.254, 1.2, 1.3),), "1.25× (1.20 to 1.30)"),
        ((7.6912, "×", SIMULATED), "7.69×, simulated"),
        ((Estimate(2537.7, 999.9, 3000), "tok/s"), "2,538 tok/s (1,000 to 3,000)"),
        ((Estimate(0.01662, 0.0149, 0.02), "nats"), "0.0166 nats (0.0149 to 0.02)"),
        ((82.0, "%", ANALYTIC), "82%, analytic"),
        ((14.172, ""), "14.2"),
    ],
)
def test_a_figure_is_put_in_words_with_its_unit_interval_and_basis(arguments, words):
    assert str(figure("A name", *arguments)) == f"A name: {words}"


@pytest.mark.parametrize(
    ("judged", "basis"),
    [
        ([SIMULATED, SIMULATED], SIMULATED),
        ([ANALYTIC, MEASURED], MEASURED),
        ([RECORDED], RECORDED),
        ([RECORDED, MEASURED], PARTLY_RECORDED),
    ],
)
def test_a_verdicts_basis_is_that_of_the_figures_that_were_judged(judged, basis):
    figures = [figure("Judged", 1, "×", one) for one in judged]
    tested = claim(1, HOLDS).tested(HOLDS, judged=figures, others=[figure("Other", 1)], method="")
    assert tested.basis == basis


def test_a_claim_without_figures_keeps_its_row_in_the_data():
    card = Scorecard("a CPU", True, (claim(1, HOLDS), Claim(9, "A claim", "its source")))
    rows = scorecard_answer(card, "Measured just now").rows
    assert [(row["number"], row["value"]) for row in rows] == [(1, 2), (9, None)]


def test_the_recorded_scorecard_is_whole_and_current():
    card = recorded_scorecard()
    assert card.to_json() == recorded("claims")
    assert [one.number for one in card.claims] == list(range(1, 22))
    assert [Claim(one.number, one.claim, one.paper) for one in card.claims] == [
        claim for claim, _ in CLAIMS
    ]
    bases = {one.number: one.basis for one in card.claims if one.basis != MEASURED}
    assert bases == {
        2: SIMULATED,
        4: SIMULATED,
        5: ANALYTIC,
        15: "predicted",
        21: PARTLY_RECORDED,
    } | dict.fromkeys([17, 19, 20], RECORDED)
    assert all(one.figures and one.cpu and one.date for one in card.claims)
    assert [one.number for one in card.claims if one.plots] == list(range(10, 20))
    assert card.cpu and card.date and not card.quick


def test_the_docs_explain_the_recorded_verdicts():
    page = (Path(__file__).parents[2] / "docs/claims.md").read_text(encoding="utf-8")
    rows = [line.split(" | ") for line in page.splitlines() if re.match(r"\| \d+ \|", line)]
    assert [cells[-2] for cells in rows] == list(map(verdict_in_words, recorded_scorecard().claims))
