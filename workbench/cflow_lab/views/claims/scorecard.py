"""The view “Scorecard”: every claim and its verdict, as recorded or as tested here."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields, replace
from typing import Any, cast

import ipywidgets as widgets

import cflow
from cflow.errors import check_int
from cflow.studies.scorecard import (
    ALWAYS_RECORDED,
    FAILS,
    HOLDS,
    INCONCLUSIVE,
    LEFT_OPEN,
    PARTLY_RECORDED,
    RECORDED,
    UNTESTABLE,
    Claim,
    Figure,
    Scorecard,
    basis_in_words,
    figures_in_words,
    method_in_words,
    recorded_scorecard,
    verdict_in_words,
    where_and_when,
)
from cflow_lab.drawing.answer import Answer, Row
from cflow_lab.drawing.colours import GREEN, GREY, ORANGE, RED
from cflow_lab.drawing.markup import escape, link, listed, notice, small
from cflow_lab.session.jobs import Job
from cflow_lab.session.results import Key, question
from cflow_lab.session.subject import Subject
from cflow_lab.widgets.assembly import button, show_if
from cflow_lab.widgets.download import Download
from cflow_lab.widgets.view import View

_TINTS = {HOLDS: GREEN, FAILS: RED, INCONCLUSIVE: ORANGE}
_NEW_FINDING = "new finding"  # a claim that the paper left open, and that our test settled
# What the title says of one row with each outcome, and of several
_TALLIED = {
    HOLDS: ("agrees with its source", "agree with their source"),
    FAILS: ("disagrees", "disagree"),
    _NEW_FINDING: ("is a new finding", "are new findings"),
    INCONCLUSIVE: ("is inconclusive", "are inconclusive"),
    UNTESTABLE: (UNTESTABLE, UNTESTABLE),
}
_GAP = '<span style="display:block;height:4px"></span>'  # between two figures
_HEADER = (
    '<tr><th></th><th style="width:23%">Claim</th><th style="width:18%">Verdict</th>'
    '<th style="width:19%">Its source says</th><th>Our result (click for more)</th><th></th></tr>'
)


# Each row is a job of its own, so its result shows at once, and Cancel loses none that is done.
@question("Testing a claim", depends_on=(), timing="paused")
def tested_claim(_: Subject, job: Job, number: int) -> Scorecard:
    return cflow.claims(quick=True, rows=[number], progress=job)


class ScorecardView(View):
    """The table of claims. A row is the recorded one until it has been tested here."""

    def _build(self) -> list[Any]:
        self._numbers = [claim.number for claim in recorded_scorecard().claims]  # those on show
        self._asked: list[int] = []  # since the last time that no test was waiting
        self._all = button("Test them all here (a minute or two)", self._test_all)
        download = Download("Download as JSON", "claims.json", self._as_json)
        self._buttons = widgets.HBox([self._all, download])
        return [self._buttons, self._panel(self._progress), self._panel(self._answer)]

    def narrow_to(self, number: int) -> None:
        self._numbers = [check_int("claim", number, 1, len(recorded_scorecard().claims))]
        show_if(self._buttons, False)

    def _test_all(self) -> None:
        self._test([number for number in self._numbers if number not in ALWAYS_RECORDED])

    def _test(self, numbers: list[int]) -> None:
        with self._session.lock:
            if self._session.subject:
                earlier = self._asked if self._waiting() else []
                self._asked = list(dict.fromkeys([*earlier, *numbers]))
                for number in numbers:
                    self._session.agenda.submit(tested_claim, self._subject, (number,))
                self._session.changed()

    def _clicked(self, verb: str, argument: str) -> None:
        if verb == "test":
            self._test([int(argument)])
        elif verb == "stop":
            self._session.agenda.forget(tested_claim)

    def _key(self, number: int) -> Key:
        return tested_claim.key(self._subject.configuration, number)

    def _waiting(self) -> list[int]:
        """The rows whose tests are not over. The first is the one that runs."""
        keys = self._session.agenda.pending
        return [cast(int, key.arguments[0]) for key in keys if key.question is tested_claim]

    def _progress(self) -> str:
        agenda, waiting = self._session.agenda, self._waiting()
        failures = {n: agenda.failures.get(self._key(n)) for n in self._numbers}
        html = "".join(notice(f"Row {n}: {one.error}") for n, one in failures.items() if one)
        if waiting:
            done, total = len(self._asked) - len(waiting), len(self._asked)
            doing = f"{done} of {total} done. Row {waiting[0]}: "
            doing += agenda.progress(self._key(waiting[0]))
            bar = f'<progress value="{done}" max="{total}"></progress>'
            html += f'<p class="cf-waiting">{bar} {escape(doing)} {link("Cancel", "stop:")}</p>'
        return html

    def _action(self, number: int) -> str:
        if number in self._waiting():
            return small("…")
        return "" if number in ALWAYS_RECORDED else link("Test", f"test:{number}")

    def _card(self) -> tuple[Scorecard, str]:
        """The rows that were tested here, among the recorded ones, and how its caption begins."""
        shipped, results = recorded_scorecard(), self._session.results
        rows = {number: shipped.claims[number - 1] for number in self._numbers}
        cards = [card for _, card in results.newest(tested_claim) if card.claims[0].number in rows]
        if not cards:
            return replace(shipped, claims=tuple(rows.values())), "Recorded"
        claims = {number: claim.as_recorded() for number, claim in rows.items()}
        claims |= {card.claims[0].number: card.claims[0] for card in cards}
        return replace(cards[0], claims=tuple(claims.values())), "Measured just now"

    def _answer(self) -> Answer:
        return scorecard_answer(*self._card(), action=self._action)

    def _as_json(self) -> str:
        with self._session.lock:
            return json.dumps(self._card()[0].to_json(), indent=2)


def scorecard_answer(
    card: Scorecard, origin: str, *, action: Callable[[int], str] = lambda _: ""
) -> Answer:
    """The table of a scorecard. `origin` begins the caption: "Recorded", for example. `action`
    gives the HTML that ends the row of that number."""
    claims = card.claims
    body = "".join(_row(claim, action(claim.number), unfolded=len(claims) == 1) for claim in claims)
    return Answer(
        _title(claims),
        _caption(card, origin),
        method="The range in brackets after a figure is its 95% confidence interval. Click a "
        "result to read its other figures, and how it was tested. A claim was “left open” if the "
        "paper did not test it, or could not tell. Our answer is then a new finding.",
        rows=[row for claim in claims for row in _data_rows(claim)],
        table_html=f'<table class="cf-claims">{_HEADER}{body}</table>',
    )


def verdict_sentence(claim: Claim) -> str:
    return f"“{claim.claim}”: {verdict_in_words(claim)}"


def _data_rows(claim: Claim) -> list[Row]:
    """A row of `.data` for each figure. A claim without figures gets one row, with gaps."""
    gaps = dict.fromkeys(field.name for field in fields(Figure))
    about = {"number": claim.number, "claim": claim.claim, "verdict": claim.verdict}
    return [about | figure for figure in list(map(asdict, claim.figures)) or [gaps]]


def _is_recorded(claim: Claim) -> bool:
    return claim.basis in (RECORDED, PARTLY_RECORDED)


def _outcome(claim: Claim) -> str:
    is_new = claim.number in LEFT_OPEN and claim.verdict in (HOLDS, FAILS)
    return _NEW_FINDING if is_new else claim.verdict


def _title(claims: Sequence[Claim]) -> str:
    if len(claims) == 1:
        return verdict_sentence(claims[0])
    counts = []
    for outcome, (of_one, of_several) in _TALLIED.items():
        if alike := [claim for claim in claims if _outcome(claim) == outcome]:
            recorded = sum(map(_is_recorded, alike))
            note = f" ({recorded} recorded)" if recorded else ""
            counts.append(f"{len(alike)} {of_one if len(alike) == 1 else of_several}{note}")
    return f"Of {len(claims)} results, {listed(counts)}"


def _caption(card: Scorecard, origin: str) -> str:
    earlier = [str(claim.number) for claim in card.claims if _is_recorded(claim)]
    here = [str(claim.number) for claim in card.claims if not _is_recorded(claim)]
    if not here:
        verdicts = "These verdicts rest" if earlier[1:] else "This verdict rests"
        return f"{verdicts} on a run that was recorded earlier."
    caption = f"{origin} {where_and_when(card)}."
    if len(earlier) > len(here):
        caption += f" All but {'rows' if here[1:] else 'row'} {listed(here)} were recorded earlier."
    elif earlier:
        caption += f" Rows {listed(earlier)} were recorded earlier, in runs of their own."
    return caption


def _row(claim: Claim, action: str, *, unfolded: bool) -> str:
    """A claim's row of the table. The judged figures are in sight, and the rest is folded."""
    judged, others = (_GAP.join(map(escape, lines)) for lines in figures_in_words(claim))
    more = (others and f"<p>{others}</p>") + small(method_in_words(claim))
    ours = f"<details {'open' if unfolded else ''}><summary>{judged}</summary>{more}</details>"
    edge = f"border-left:4px solid {_TINTS.get(claim.verdict, GREY)};padding-left:6px"
    note = f"<div>{small(basis)}</div>" if (basis := basis_in_words(claim)) else ""
    return (
        f"<tr><td>{escape(str(claim.number))}</td><td>{escape(claim.claim)}</td>"
        f'<td style="{edge}"><b>{escape(verdict_in_words(claim))}</b>{note}</td>'
        f"<td>{small(claim.paper)}</td><td>{ours}</td><td>{action}</td></tr>"
    )
