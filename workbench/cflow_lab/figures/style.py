"""One look for everything: the colours, Plotly's layout, and small pieces of HTML."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

Figure = dict[str, Any]

# Okabe and Ito's palette, which stays distinct under colour blindness.
BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
PURPLE = "#cc79a7"
RED = "#d55e00"
SKY = "#56b4e9"
GREY = "#8a8a8a"
COLOURS = {
    "attention": BLUE,
    "scan": SKY,
    "dense": ORANGE,
    "experts": GREEN,
    "read": PURPLE,
    "disk stall": RED,
    "wait": "#8a8a8a44",
    "weights": GREY,
    "activations": RED,
    "KV cache": BLUE,
}
CONFIG = {
    "displaylogo": False,
    "showSendToCloud": False,
    "modeBarButtons": [["toImage", "resetScale2d"]],
    "toImageButtonOptions": {"format": "svg"},
}
_GRID = "rgba(138,138,138,0.25)"


def colour(kind: str) -> str:
    return COLOURS.get(kind, GREY)


def axis(title: str, **more: Any) -> dict[str, Any]:
    lines = {"gridcolor": _GRID, "linecolor": GREY, "zeroline": False, "automargin": True}
    return {"title": {"text": title, "standoff": 6, "font": {"size": 12}}} | lines | more


def figure(
    data: list[dict[str, Any]],
    x: dict[str, Any],
    y: dict[str, Any],
    height: int = 280,
    **layout: Any,
) -> Figure:
    clear = "rgba(0,0,0,0)"
    base = {
        "height": height,
        "margin": {"l": 50, "r": 12, "t": 26, "b": 36},
        "paper_bgcolor": clear,
        "plot_bgcolor": clear,
        "font": {"size": 12},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "modebar": {"bgcolor": clear, "color": GREY, "activecolor": BLUE},
        "xaxis": x,
        "yaxis": y,
    }
    return {"data": data, "layout": base | layout}


def series(
    name: str,
    x: Iterable[Any],
    y: Iterable[Any],
    tint: str,
    mode: str = "lines+markers",
    dash: str = "solid",
    **more: Any,
) -> dict[str, Any]:
    look = {"line": {"color": tint, "dash": dash}, "marker": {"color": tint}}
    return (
        {"type": "scatter", "name": escape(name), "x": list(x), "y": list(y), "mode": mode}
        | look
        | more
    )


def heat_map(
    x: Sequence[Any], y: Sequence[Any], z: Sequence[Sequence[float]], form: str, **more: Any
) -> dict[str, Any]:
    """Dark is low and bright is high. Every cell shows its value, so no colour bar is needed."""
    cells = {"x": list(map(str, x)), "y": list(map(str, y)), "z": [list(row) for row in z]}
    return (
        {
            "type": "heatmap",
            "colorscale": "Cividis",
            "showscale": False,
            "texttemplate": form,
            "xgap": 1,
            "ygap": 1,
        }
        | cells
        | more
    )


def upright_lines(marks: Iterable[tuple[float, str]], *, log: bool = False) -> dict[str, Any]:
    """Layout for dotted vertical lines with labels. On a log axis, labels are placed by
    exponent."""
    shapes = []
    labels = []
    for x, text in marks:
        line = {"color": GREY, "width": 1, "dash": "dot"}
        shapes.append(
            {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": line}
        )
        place = {
            "x": math.log10(x) if log else x,
            "yref": "paper",
            "y": 0,
            "yanchor": "bottom",
            "xanchor": "right",
        }
        labels.append(
            place
            | {"text": escape(text), "showarrow": False, "textangle": -90, "font": {"size": 11}}
        )
    return {"shapes": shapes, "annotations": labels}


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
    numeric = [bool(rows) and isinstance(rows[0][n], int | float) for n in range(len(header))]
    names = (
        f"<th{' class=cf-number' * number}>{escape(name)}</th>"
        for name, number in zip(header, numeric, strict=True)
    )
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
    """One row of a .cf-bars grid, stacked from `parts`."""
    pieces = [
        f'<span style="width:{100 * size / full:.2f}%;background:{colour(kind)}"></span>'
        for kind, size in parts.items()
    ]
    if mark is not None:
        pieces.append(f'<span class="cf-mark" style="left:{100 * mark / full:.2f}%"></span>')
    track = f'<span class="cf-track" title="{escape(hover)}">{"".join(pieces)}</span>'
    return (
        f'<span title="{escape(hover)}">{escape(label)}</span>{track}<span '
        f'class="cf-number">{escape(text)}</span>'
    )


def drawing(body: str, width: float, height: float, *, least_width: float = 0) -> str:
    """An SVG that shrinks to fit, down to `least_width`, and scrolls after that."""
    size = f"width:100%;max-width:{1.25 * width:.0f}px;min-width:{least_width:.0f}px"
    return (
        f'<div class="cf-scroll"><svg class="cf-drawing" viewBox="0 0 {width:.0f} {height:.0f}" '
        f'style="{size}">{body}</svg></div>'
    )


def count_text(count: float) -> str:
    return (
        f"{count / 1e6:,.2f} M"
        if count >= 1e6
        else f"{count / 1e3:,.1f} k"
        if count >= 1e4
        else f"{count:,.0f}"
    )
