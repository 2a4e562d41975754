"""The view “Scorecard”: every claim and its verdict, as recorded or as tested here."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import ipywidgets as widgets

import cflow
from cflow.errors import check_int
from cflow.studies.recorded import recorded
from cflow.studies.scorecard import (
    FAILS,
    HOLDS,
    INCONCLUSIVE,
    NOTES,
    RECORDED,
    UNTESTABLE,
    Claim,
    Scorecard,
    agreement_with,
)
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.colours import GREEN, GREY, ORANGE, RED
from cflow_lab.drawing.markup import escape, notice, small
from cflow_lab.session.jobs import Job
from cflow_lab.session.results import Key, question
from cflow_lab.session.subject import Subject
from cflow_lab.widgets.download import Download
from cflow_lab.widgets.frame import button, show_if
from cflow_lab.widgets.view import View, link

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
    '<th style="width:19%">Its source says</th><th>Our result (click for more)</th><th></th></tr>'
)


# Each row is a job of its own, so its result shows at once, and Cancel loses none that is done.
@question("Testing a claim", depends_on=(), timing="paused")
def tested_claim(_: Subject, job: Job, number: int) -> Scorecard:
    return cflow.claims(quick=True, rows=[number], progress=job)


class ScorecardView(View):
    def _build(self) -> list[Any]:
        self._numbers = [row["number"] for row in recorded("claims")["claims"]]  # those on show
        self._asked: list[int] = []  # since the last time that no test was waiting
        self._all = button("Test them all here (a minute or two)", self._test_all)
        download = Download("Download as JSON", "claims.json", self._as_json)
        self._buttons = widgets.HBox([self._all, download])
        return [self._buttons, self._panel(self._progress), self._panel(self._answer)]

    def narrow_to(self, number: int) -> None:
        self._numbers = [check_int("claim", number, 1, len(recorded("claims")["claims"]))]
        show_if(self._buttons, False)

    def _test_all(self) -> None:
        self._test([number for number in self._numbers if _can_be_tested(number)])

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
        return link("Test", f"test:{number}") if _can_be_tested(number) else ""

    def _card(self) -> tuple[dict[str, Any], str]:
        """The rows that were tested here, among the recorded ones, and how to describe it."""
        shipped, results = recorded("claims"), self._session.results
        rows = {n: shipped["claims"][n - 1] for n in self._numbers}
        cards = [card for _, card in results.newest(tested_claim) if card.claims[0].number in rows]
        if not cards:
            return shipped | {"claims": list(rows.values())}, "Recorded"
        claims = {n: _as_recorded(Claim.from_json(row), shipped) for n, row in rows.items()}
        claims |= {card.claims[0].number: card.claims[0] for card in cards}
        return replace(cards[0], claims=tuple(claims.values())).to_json(), "Measured just now"

    def _answer(self) -> Answer:
        return scorecard_answer(*self._card(), action=self._action)

    def _as_json(self) -> str:
        with self._session.lock:
            return json.dumps(self._card()[0], indent=2)


def _can_be_tested(number: int) -> bool:
    """A study that trains takes minutes and a download, so its row is always the recorded one."""
    from cflow.studies.claims import STUDY_NUMBERS
    from cflow.studies.neighbours import TRAINING

    return number not in (STUDY_NUMBERS[name] for name in TRAINING)


def _as_recorded(claim: Claim, card: dict[str, Any]) -> Claim:
    """A row of the shipped `card`, as it stands among rows that were tested here."""
    if claim.basis == RECORDED:
        return claim
    method = f"Recorded on {card['cpu']} on {card['date']}. {claim.method}"
    return replace(claim, method=method, basis=RECORDED)


def verdict_sentence(claim: str, verdict: str) -> str:
    """For a claim of one of the related designs."""
    return _sentence(claim, agreement_with("source", verdict))


def scorecard_answer(
    card: dict[str, Any], basis: str, *, action: Callable[[int], str] = lambda _: ""
) -> Answer:
    """`basis` begins the caption: "Recorded", for example. `action` gives the HTML that ends the
    row of that number."""
    claims = [Claim.from_json(row) for row in card["claims"]]
    body = "".join(_row(claim, action(claim.number), unfolded=len(claims) == 1) for claim in claims)
    return Answer(
        _title(claims),
        _caption(card, claims, basis),
        method="The range in brackets after a figure is its 95% confidence interval. Click a "
        "result to read how that claim was tested. A claim was “left open” if the paper did not "
        "test it, or could not tell. Our answer is then a new finding.",
        rows=[claim.to_json() for claim in claims],
        table_html=f'<table class="cf-claims">{_HEADER}{body}</table>',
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
        verdicts = "These verdicts rest" if earlier[1:] else "This verdict rests"
        return f"{verdicts} on a run that was recorded earlier."
    mode = ", in quick mode" if card["quick"] else ""
    others = (
        f" Rows {_listed(earlier)} were recorded earlier, in runs of their own." if earlier else ""
    )
    if 2 * len(earlier) > len(claims):
        here = [str(claim.number) for claim in claims if not claim.recorded]
        rows = f"rows {_listed(here)}" if here[1:] else f"row {here[0]}"
        others = f" All but {rows} were recorded earlier."
    return f"{basis} on {card['cpu']} on {card['date']}{mode}.{others}"


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def _row(claim: Claim, action: str, *, unfolded: bool) -> str:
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
        f"<td>{small(claim.paper)}</td><td>{ours}</td><td>{action}</td></tr>"
    )
