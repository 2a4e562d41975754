"""The scorecard as a table."""

import re
from collections import Counter
from typing import Any

from cflow.studies.scorecard import FAILS, HOLDS, INCONCLUSIVE
from cflow_lab.figures.answer import Answer
from cflow_lab.figures.colours import GREEN, GREY, ORANGE, RED
from cflow_lab.figures.markup import escape, small

_TINTS = {HOLDS: GREEN, FAILS: RED, INCONCLUSIVE: ORANGE}
_OF_ONE = {INCONCLUSIVE: "is not settled"}
_OF_SEVERAL = {HOLDS: "hold", FAILS: "do not hold", INCONCLUSIVE: "are not settled"}
_FIELDS = ("number", "claim", "verdict", "paper", "ours", "method")
_HEADER = (
    '<tr><th></th><th style="width:23%">Claim</th><th style="width:15%">Verdict</th>'
    '<th style="width:20%">Its source</th><th>Our result (click for more)</th></tr>'
)


def verdict_sentence(claim: str, verdict: str) -> str:
    return f"The claim “{claim}” {_OF_ONE.get(verdict, verdict)}"


def scorecard_answer(card: dict[str, Any], basis: str) -> Answer:
    """`basis` begins the caption: "Recorded", for example."""
    claims = card["claims"]
    mode = ", in quick mode" if card["quick"] else ""
    body = "".join(_row(claim, unfolded=len(claims) == 1) for claim in claims)
    table = f'<table class="cf-claims">{_HEADER}{body}</table>'
    return Answer(
        _title(claims),
        f"{basis} on {card['cpu']}{mode}.",
        method="The range in brackets after a ratio is its 95% confidence interval. Click a result "
        "to read how that claim was tested.",
        rows=[{field: claim[field] for field in _FIELDS} for claim in claims],
        table_html=f'<div style="max-height:340px;overflow-y:auto">{table}</div>',
    )


def _title(claims: list[dict[str, Any]]) -> str:
    if len(claims) == 1:
        return verdict_sentence(claims[0]["claim"], claims[0]["verdict"])
    tally = Counter(claim["verdict"] for claim in claims)
    counts = [
        f"{count} {(_OF_ONE if count == 1 else _OF_SEVERAL).get(verdict, verdict)}"
        for verdict, count in tally.most_common()
    ]
    listed = " and ".join(filter(None, [", ".join(counts[:-1]), *counts[-1:]]))
    return f"Of {len(claims)} claims, {listed}"


def _row(claim: dict[str, Any], *, unfolded: bool) -> str:
    """The first sentence of our result is in sight, and the rest is folded."""
    first, *rest = re.split(r"(?<=\.) (?=[A-Z])", claim["ours"], maxsplit=1)
    more = "".join(f"<p>{escape(text)}</p>" for text in rest) + small(claim["method"])
    ours = (
        f"<details {'open' if unfolded else ''}><summary>{escape(first)}</summary>{more}</details>"
    )
    edge = f"border-left:4px solid {_TINTS.get(claim['verdict'], GREY)};padding-left:6px"
    return (
        f"<tr><td>{claim['number']}</td><td>{escape(claim['claim'])}</td>"
        f'<td style="{edge}"><b>{escape(claim["verdict"])}</b></td>'
        f"<td>{small(claim['paper'])}</td><td>{ours}</td></tr>"
    )
