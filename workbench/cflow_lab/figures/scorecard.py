"""The scorecard as a table."""

from collections import Counter
from html import escape
from typing import Any

from cflow.experiments.scorecard import FAILS, HOLDS, INCONCLUSIVE
from cflow_lab.figures.colours import GREEN, GREY, ORANGE, RED
from cflow_lab.figures.markup import heading, small

_TINTS = {HOLDS: GREEN, FAILS: RED, INCONCLUSIVE: ORANGE}
_HEADER = (
    '<tr><th></th><th style="width:30%">Claim</th>'
    "<th>Ours, and how it was obtained</th><th>Verdict</th></tr>"
)


def scorecard_panel(card: dict[str, Any], basis: str) -> str:
    claims = card["claims"]
    tally = Counter(claim["verdict"] for claim in claims)
    answer = f"Of {len(claims)} claims: " + ", ".join(f"{n} × {v}" for v, n in tally.items())
    if len(claims) == 1:
        answer = f"{claims[0]['claim']}: {claims[0]['verdict']}"
    mode = ", in quick mode" if card["quick"] else ""
    title = heading(answer, f"{basis} on {card['cpu']}{mode}. Ratios have their 95% intervals.")
    return f"{title}<table>{_HEADER}{''.join(map(_row, claims))}</table>"


def _row(claim: dict[str, Any]) -> str:
    edge = f"border-left:4px solid {_TINTS.get(claim['verdict'], GREY)};padding-left:6px"
    return (
        f"<tr><td>{claim['number']}</td>"
        f"<td>{escape(claim['claim'])}{small('Source: ' + claim['paper'])}</td>"
        f"<td>{escape(claim['ours'])}{small(claim['method'])}</td>"
        f'<td style="{edge}"><b>{escape(claim["verdict"])}</b></td></tr>'
    )
