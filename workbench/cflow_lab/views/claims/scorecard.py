"""The view “Scorecard”: every claim and its verdict, as recorded or as tested here."""

import json
import re
from typing import Any

import ipywidgets as widgets

import cflow
from cflow.errors import check_int
from cflow.studies.recorded import recorded
from cflow.studies.scorecard import (
    FAILS,
    HOLDS,
    INCONCLUSIVE,
    NOTES,
    UNTESTABLE,
    Claim,
    agreement_with,
)
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.colours import GREEN, GREY, ORANGE, RED
from cflow_lab.drawing.markup import escape, small
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.session.worker import Job
from cflow_lab.widgets.download import Download
from cflow_lab.widgets.frame import button, show_if
from cflow_lab.widgets.view import View

_TINTS = {HOLDS: GREEN, FAILS: RED, INCONCLUSIVE: ORANGE}
# How an agreement begins -> what the tally says of one such row, and of several
_TALLIED: dict[str | tuple[str, ...], tuple[str, str]] = {
    "agrees": ("agrees with its source", "agree with their source"),
    "disagrees": ("disagrees", "disagree"),
    ("true", "false"): ("is a new finding", "are new findings"),
    INCONCLUSIVE: ("is inconclusive", "are inconclusive"),
    UNTESTABLE: (UNTESTABLE, UNTESTABLE),
}
_HEADER = (
    '<tr><th></th><th style="width:23%">Claim</th><th style="width:18%">Verdict</th>'
    '<th style="width:19%">Its source says</th><th>Our result (click for more)</th></tr>'
)


@question("Testing the claims", depends_on=(), timing="paused")
def _claims(_: Subject, job: Job) -> dict[str, Any]:
    return cflow.claims(quick=True, progress=job).to_json()


class ScorecardView(View):
    def _build(self) -> list[Any]:
        self._number: int | None = None
        test = button("Test them here (a minute or two)", lambda: self._session.run(_claims))
        download = Download("Download as JSON", "claims.json", self._as_json)
        self._buttons = widgets.HBox([test, download])
        status = self._panel(lambda: self._status(_claims.key(self._subject.configuration)))
        return [self._buttons, status, self._panel(self._answer)]

    def narrow_to(self, number: int) -> None:
        self._number = check_int("claim", number, 1, len(recorded("claims")["claims"]))
        show_if(self._buttons, False)

    def _card(self) -> tuple[dict[str, Any], str]:
        tested = self._session.results.get(_claims, self._subject.configuration)
        return (tested, "Measured just now") if tested else (recorded("claims"), "Recorded")

    def _answer(self) -> Answer:
        card, basis = self._card()
        if self._number:
            card = card | {"claims": [card["claims"][self._number - 1]]}
        return scorecard_answer(card, basis, tall=self._alone)

    def _as_json(self) -> str:
        return json.dumps(self._card()[0], indent=2)


def verdict_sentence(claim: str, verdict: str) -> str:
    """For a claim of one of the related designs."""
    return _sentence(claim, agreement_with("source", verdict))


def scorecard_answer(card: dict[str, Any], basis: str, *, tall: bool = False) -> Answer:
    """`basis` begins the caption: "Recorded", for example. The table scrolls in a box that fits the
    workbench, or in a `tall` one that shows all of the paper's claims at once."""
    claims = [Claim.from_json(row) for row in card["claims"]]
    body = "".join(_row(claim, unfolded=len(claims) == 1) for claim in claims)
    table = f'<table class="cf-claims">{_HEADER}{body}</table>'
    height = 540 if tall else 340
    return Answer(
        _title(claims),
        _caption(card, claims, basis),
        method="The range in brackets after a figure is its 95% confidence interval. Click a "
        "result to read how that claim was tested. A claim was “left open” if the paper did not "
        "test it, or could not tell. Our answer is then a new finding.",
        rows=[claim.to_json() for claim in claims],
        table_html=f'<div style="max-height:{height}px;overflow-y:auto">{table}</div>',
    )


def _sentence(claim: str, agreement: str) -> str:
    return f"“{claim}”: {agreement}"


def _title(claims: list[Claim]) -> str:
    if len(claims) == 1:
        return _sentence(claims[0].claim, claims[0].agreement)
    counts = []
    for start, (of_one, of_several) in _TALLIED.items():
        if alike := [claim for claim in claims if claim.agreement.startswith(start)]:
            recorded = sum(claim.recorded for claim in alike)
            note = f" ({recorded} recorded)" if recorded else ""
            counts.append(f"{len(alike)} {of_one if len(alike) == 1 else of_several}{note}")
    return f"Of {len(claims)} results, {_listed(counts)}"


def _caption(card: dict[str, Any], claims: list[Claim], basis: str) -> str:
    earlier = [str(claim.number) for claim in claims if claim.recorded]
    if len(earlier) == len(claims):
        return "This verdict rests on a run that was recorded earlier."
    mode = ", in quick mode" if card["quick"] else ""
    others = (
        f" Rows {_listed(earlier)} were recorded earlier, in runs of their own." if earlier else ""
    )
    return f"{basis} on {card['cpu']} on {card['date']}{mode}.{others}"


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def _row(claim: Claim, *, unfolded: bool) -> str:
    """The first sentence of our result is in sight, and the rest is folded."""
    first, *rest = re.split(r"(?<=\.) (?=[A-Z])", claim.ours, maxsplit=1)
    more = "".join(f"<p>{escape(text)}</p>" for text in rest) + small(claim.method)
    ours = (
        f"<details {'open' if unfolded else ''}><summary>{escape(first)}</summary>{more}</details>"
    )
    edge = f"border-left:4px solid {_TINTS.get(claim.verdict, GREY)};padding-left:6px"
    note = f"<div>{small(NOTES[claim.basis])}</div>" if claim.basis in NOTES else ""
    return (
        f"<tr><td>{escape(str(claim.number))}</td><td>{escape(claim.claim)}</td>"
        f'<td style="{edge}"><b>{escape(claim.agreement)}</b>{note}</td>'
        f"<td>{small(claim.paper)}</td><td>{ours}</td></tr>"
    )
