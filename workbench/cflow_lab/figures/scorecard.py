"""The scorecard as a table."""

import re
from collections import Counter
from html import escape
from typing import Any

from cflow.experiments.scorecard import FAILS, HOLDS, INCONCLUSIVE
from cflow_lab.figures.colours import GREEN, GREY, ORANGE, RED
from cflow_lab.figures.markup import heading, small

_TINTS = {HOLDS: GREEN, FAILS: RED, INCONCLUSIVE: ORANGE}
_HEADER = (
    '<tr><th></th><th style="width:25%">Claim</th><th style="width:12%">Verdict</th>'
    '<th style="width:20%">Its source</th><th>Ours; click for the method</th></tr>'
)


def scorecard_panel(card: dict[str, Any], basis: str) -> str:
    claims = card["claims"]
    tally = Counter(claim["verdict"] for claim in claims)
    answer = f"Of {len(claims)} claims: " + ", ".join(f"{n} × {v}" for v, n in tally.items())
    if len(claims) == 1:
        answer = f"{claims[0]['claim']}: {claims[0]['verdict']}"
    mode = ", in quick mode" if card["quick"] else ""
    title = heading(answer, f"{basis} on {card['cpu']}{mode}. Ratios have their 95% intervals.")
    rows = "".join(_row(claim, unfolded=len(claims) == 1) for claim in claims)
    return f'{title}<table class="cf-claims">{_HEADER}{rows}</table>'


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
