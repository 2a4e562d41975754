"""Plotly figures as plain dicts, with one look that reads in the light and the dark theme."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from cflow_lab.figures.colours import BLUE, GREY

Figure = dict[str, Any]
CONFIG = {
    "displaylogo": False,
    "showSendToCloud": False,
    "modeBarButtons": [["toImage", "resetScale2d"]],
    "toImageButtonOptions": {"format": "svg"},
}
_GRID = "rgba(138,138,138,0.25)"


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
        if not text:
            continue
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
