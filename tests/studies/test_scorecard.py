"""How verdicts are shown and saved, and the run that is recorded."""

import datetime
import re
from pathlib import Path

import pytest

from cflow.studies.claims import study_row
from cflow.studies.neighbours import STUDIES
from cflow.studies.paper import PAPER_CLAIMS
from cflow.studies.pretrained import PRETRAINED_CLAIMS
from cflow.studies.recorded import recorded
from cflow.studies.scorecard import (
    FAILS,
    HOLDS,
    INCONCLUSIVE,
    MEASURED,
    RECORDED,
    UNTESTABLE,
    Claim,
    Scorecard,
)
from cflow_lab.views.claims.scorecard import scorecard_answer

RELEASED_KEYS = {"number", "claim", "paper", "ours", "method", "verdict"}


def claim(number, verdict, basis=MEASURED):
    return Claim(number, "A claim", "its source", "Our result.", "A method.", verdict, basis)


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
    assert (saved["verdict"], saved["agreement"]) == (verdict, shown)
    assert saved.keys() > RELEASED_KEYS
    assert shown.upper() in repr(card)
    assert shown in scorecard_answer(card.to_json(), "Recorded").title


def test_a_new_card_has_todays_date():
    before = datetime.date.today()
    date = datetime.date.fromisoformat(Scorecard("a CPU", True, ()).to_json()["date"])
    assert before <= date <= datetime.date.today()


def test_recorded_rows_are_not_counted_as_measured_just_now():
    here = claim(1, HOLDS), claim(4, FAILS), claim(8, INCONCLUSIVE)
    earlier = claim(17, HOLDS, RECORDED), claim(19, FAILS, RECORDED)
    scorecard = Scorecard("a CPU", True, here + earlier)
    assert repr(scorecard).count("recorded earlier") == 2
    card = scorecard.to_json()
    answer = scorecard_answer(card, "Measured just now")
    assert answer.title == (
        "Of 5 results, 2 agree with their source (1 recorded), 2 disagree (1 recorded) and 1 is "
        "inconclusive"
    )
    assert "Rows 17 and 19 were recorded earlier" in answer.caption
    assert answer.table_html.count("recorded earlier") == 2
    assert [one["number"] for one in answer.rows if one["recorded"]] == [17, 19]
    one_row = card | {"claims": card["claims"][-1:]}
    assert "just now" not in scorecard_answer(one_row, "Measured just now").caption


def test_the_recorded_scorecard_is_whole_and_current():
    card = recorded("claims")
    claims = [Claim.from_json(saved) for saved in card["claims"]]
    assert [one.to_json() for one in claims] == card["claims"]
    assert [one.number for one in claims] == list(range(1, 22))
    assert claims[9:19] == [study_row(name, recorded("neighbours")[name]) for name in STUDIES]
    assert [(one.claim, one.paper, one.basis) for one in claims[:9] + claims[19:]] == [
        (one.claim, one.source, one.basis) for one in PAPER_CLAIMS + PRETRAINED_CLAIMS
    ]
    assert [one.number for one in claims if one.recorded] == [17, 19, 20, 21]
    assert card["cpu"] and card["date"] and not card["quick"]


def test_the_docs_explain_the_recorded_verdicts():
    page = (Path(__file__).parents[2] / "docs/claims.md").read_text(encoding="utf-8")
    rows = [line.split(" | ") for line in page.splitlines() if re.match(r"\| \d+ \|", line)]
    assert [cells[-2] for cells in rows] == [
        one["agreement"] for one in recorded("claims")["claims"]
    ]
