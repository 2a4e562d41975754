"""Small pieces of HTML and SVG. Whatever they are given is shown as plain text."""

import html
import re
from collections.abc import Iterable, Sequence
from typing import Any

CENTRED = 'text-anchor="middle"'
RIGHT_ALIGNED = 'text-anchor="end"'
_FORBIDDEN_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def escape(text: str) -> str:
    """Text that is safe in HTML and in XML, which has no way to write most control characters."""
    return html.escape(_FORBIDDEN_IN_XML.sub("\N{REPLACEMENT CHARACTER}", text))


def heading(answer: str, detail: str = "") -> str:
    return f"<h4>{escape(answer)}</h4>" + (small(detail) if detail else "")


def small(text: str) -> str:
    return f'<p class="cf-small">{escape(text)}</p>'


def notice(text: str, kind: str = "error") -> str:
    return f'<p class="cf-{kind}" role="status">{escape(text)}</p>' if text else ""


def waiting(text: str, link_html: str = "") -> str:
    """A paragraph that stands where a result will be."""
    words = f"{escape(text)} {link_html}".strip()
    return f'<p class="cf-waiting">{words}</p>'


def link(label: str, click: str) -> str:
    """Words that can be clicked. `click` is the "verb:argument" that their view is then given."""
    attributes = f'data-click="{escape(click)}" tabindex="0" role="button"'
    return f'<span class="cf-link" {attributes}>{escape(label)}</span>'


def shortened(text: str, letters: int) -> str:
    """The text, or its start and an ellipsis, in at most so many letters."""
    return text if len(text) <= letters else f"{text[: letters - 1]}…"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, int | float):
            return f'<td class="cf-number">{value:,{"d" if isinstance(value, int) else ".2f"}}</td>'
        return f"<td>{escape(str(value))}</td>"

    rows = list(rows)
    names = []
    for column, name in enumerate(header):
        numeric = any(isinstance(row[column], int | float) for row in rows)
        names.append(f'<th class="{"cf-number" if numeric else ""}">{escape(name)}</th>')
    body = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)
    return f"<table><tr>{''.join(names)}</tr>{body}</table>"


def settings_table(figures: Sequence[str], rows_html: str) -> str:
    """A table of the settings that were tried. `figures` are the headings after their names."""
    header = "".join(f'<th class="cf-number">{escape(name)}</th>' for name in figures)
    return f'<table class="cf-tried"><tr><th></th><th>Settings</th>{header}</tr>{rows_html}</table>'


def settings_row(number: int, name: str, figures: Sequence[str], *, is_current: bool) -> str:
    """One row of that table. A click on it goes back to its settings."""
    cells = f"<td>{number}</td><td>{escape(name)}</td>"
    cells += "".join(f'<td class="cf-number">{escape(figure)}</td>' for figure in figures)
    look = ' class="cf-here"' if is_current else ""
    return f'<tr{look} data-click="go:{number}:row" tabindex="0">{cells}</tr>'


def hover_title(hover: str) -> str:
    """What a browser shows while the pointer rests on the element that holds this."""
    return f"<title>{escape(hover)}</title>" if hover else ""


def line(x0: float, y0: float, x1: float, y1: float, look: str) -> str:
    ends = f'x1="{x0:.1f}" y1="{y0:.1f}" x2="{x1:.1f}" y2="{y1:.1f}"'
    return f"<line {ends} {look}></line>"


def rect(x: float, y: float, width: float, height: float, look: str, hover: str = "") -> str:
    box = f'x="{x:.2f}" y="{y:.1f}" width="{width:.2f}" height="{height:.1f}"'
    return f"<rect {box} {look}>{hover_title(hover)}</rect>"


def text_at(x: float, y: float, text: str, look: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {look}>{escape(text)}</text>'


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def listed(parts: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def count_text(count: float) -> str:
    if count >= 1e6:
        return f"{count / 1e6:,.2f} M"
    return f"{count / 1e3:,.1f} k" if count >= 1e4 else f"{count:,.0f}"
