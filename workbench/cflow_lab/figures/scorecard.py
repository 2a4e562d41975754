"""The scorecard as a table."""

from collections import Counter
from html import escape
from typing import Any

from cflow_lab.figures.style import GREEN, GREY, ORANGE, RED, heading, small

_TINTS = {"holds": GREEN, "does not hold": RED, "inconclusive": ORANGE}


def scorecard_panel(card: dict[str, Any], basis: str) -> str:
    tally = ", ".join(
        f"{count} × {verdict}"
        for verdict, count in Counter(c["verdict"] for c in card["claims"]).items()
    )
    rows = "".join(map(_row, card["claims"]))
    header = (
        '<tr><th></th><th style="width:30%">Claim</th><th>Ours, and how it was '
        "obtained</th><th>Verdict</th></tr>"
    )
    return (
        heading(
            f"Of {len(card['claims'])} claims: {tally}",
            f"{basis} on {card['cpu']}{', in quick mode' * card['quick']}.",
        )
        + f"<table>{header}{rows}</table>"
    )


def _row(claim: dict[str, Any]) -> str:
    edge = f"border-left:4px solid {_TINTS.get(claim['verdict'], GREY)};padding-left:6px"
    return (
        f"<tr><td>{claim['number']}</td>"
        f"<td>{escape(claim['claim'])}{small('Source: ' + claim['paper'])}</td>"
        f"<td>{escape(claim['ours'])}{small(claim['method'])}</td>"
        f'<td style="{edge}"><b>{escape(claim["verdict"])}</b></td></tr>'
    )
