"""Small pieces of HTML and SVG. Whatever they are given is shown as plain text."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from cflow_lab.figures.colours import colour

CENTRED = 'text-anchor="middle"'


def heading(answer: str, detail: str = "") -> str:
    return f"<h4>{escape(answer)}</h4>" + (small(detail) if detail else "")


def small(text: str) -> str:
    return f'<p class="cf-small">{escape(text)}</p>'


def notice(text: str, kind: str = "error") -> str:
    return f'<p class="cf-{kind}" role="status">{escape(text)}</p>' if text else ""


def key(kinds: Iterable[str]) -> str:
    swatches = (
        f'<span class="cf-key" style="--tint:{colour(kind)}">{escape(kind)}</span>'
        for kind in kinds
    )
    return f'<span class="cf-small">{" ".join(swatches)}</span>'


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


def bar(
    label: str,
    parts: dict[str, float],
    full: float,
    text: str,
    hover: str,
    mark: float | None = None,
) -> str:
    """One row of `bars`, stacked from `parts`."""
    pieces = [
        f'<span style="width:{100 * size / full:.2f}%;background:{colour(kind)}"></span>'
        for kind, size in parts.items()
    ]
    if mark is not None:
        pieces.append(f'<span class="cf-mark" style="left:{100 * mark / full:.2f}%"></span>')
    track = f'<span class="cf-track" title="{escape(hover)}">{"".join(pieces)}</span>'
    name = f'<span title="{escape(hover)}">{escape(label)}</span>'
    return f'{name}{track}<span class="cf-number">{escape(text)}</span>'


def bars(rows: Iterable[str]) -> str:
    return f'<div class="cf-bars">{"".join(rows)}</div>'


def rect(x: float, y: float, width: float, height: float, look: str, hover: str = "") -> str:
    box = f'x="{x:.2f}" y="{y:.1f}" width="{width:.2f}" height="{height:.1f}"'
    title = f"<title>{escape(hover)}</title>" if hover else ""
    return f"<rect {box} {look}>{title}</rect>"


def text_at(x: float, y: float, text: str, look: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {look}>{escape(text)}</text>'


def drawing(body: str, width: float, height: float, *, least_width: float = 0) -> str:
    """An SVG that shrinks to fit, down to `least_width`, and scrolls after that."""
    size = f"width:100%;max-width:{1.1 * width:.0f}px;min-width:{least_width:.0f}px"
    return (
        f'<div class="cf-scroll"><svg class="cf-drawing" viewBox="0 0 {width:.0f} {height:.0f}" '
        f'style="{size}">{body}</svg></div>'
    )


def count_text(count: float) -> str:
    if count >= 1e6:
        return f"{count / 1e6:,.2f} M"
    return f"{count / 1e3:,.1f} k" if count >= 1e4 else f"{count:,.0f}"
