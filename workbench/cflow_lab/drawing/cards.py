"""A card: one large figure, with its change and its basis."""

from collections.abc import Iterable
from typing import NamedTuple

from cflow_lab.drawing.markup import escape


class Change(NamedTuple):
    text: str
    is_better: bool | None = None


def card(
    name: str,
    title: str,
    number: str,
    change: Change,
    basis: str,
    hover: str = "",
    *,
    meaning: str = "",
) -> str:
    """The HTML of a card. `meaning` explains the title to a newcomer, and `basis` says where the
    number is from."""
    mood = {True: "cf-better", False: "cf-worse", None: ""}[change.is_better]
    return (
        f'<div class="cf-card cf-{name}" title="{escape(hover)}"><div><b class="cf-big">'
        f"{escape(number)}</b> {escape(title)}</div>"
        f'<div class="cf-change {mood}">{escape(change.text)}</div>'
        f'<div class="cf-meaning">{escape(meaning)}</div>'
        f'<div class="cf-caption">{escape(basis)}</div></div>'
    )


def empty_card(name: str, title: str, why_html: str) -> str:
    number = f'<b class="cf-big">–</b> {escape(title)}'
    return f'<div class="cf-card cf-{name}"><div>{number}</div>{why_html}</div>'


def row_of(cards: Iterable[str]) -> str:
    return f'<div class="cf-cards">{"".join(cards)}</div>'
