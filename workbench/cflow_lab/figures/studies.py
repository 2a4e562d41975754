"""A study's curves, side by side under its answer."""

from html import escape
from itertools import cycle
from typing import Any

from cflow_lab.figures.charts import Figure, axis, figure, series, upright_lines
from cflow_lab.figures.colours import BLUE, GREEN, ORANGE, PURPLE, RED, SKY
from cflow_lab.figures.markup import heading, small

Plot = dict[str, Any]
_GAP = 0.11  # between two plots, as a share of the width


def study_chart(study: dict[str, Any], basis: str) -> tuple[str, Figure]:
    plots = study["plots"]
    names = dict.fromkeys(name for plot in plots for name in plot["curves"])
    tints = dict(zip(names, cycle((BLUE, ORANGE, GREEN, PURPLE, RED, SKY))))
    width = (1 + _GAP) / len(plots)
    data: list[dict[str, Any]] = []
    layout = upright_lines(plots[0]["marks"], log="x" in plots[0]["log"])
    for index, plot in enumerate(plots):
        n = str(index + 1) if index else ""  # Plotly's axes are x, x2, x3
        for name, points in plot["curves"].items():
            is_new = all(trace["legendgroup"] != name for trace in data)
            place = {"xaxis": f"x{n}", "yaxis": f"y{n}", "legendgroup": name, "showlegend": is_new}
            data.append(_trace(name, points, tints[name]) | place)
        domain = [index * width, min((index + 1) * width - _GAP, 1)]
        layout[f"xaxis{n}"] = axis(plot["x"], domain=domain, **_x_scale(plot))
        layout[f"yaxis{n}"] = axis(plot["y"], anchor=f"x{n}", **_y_scale(plot))
    title = heading(f"{study['claim']}: {study['verdict']}") + f"<p>{escape(study['ours'])}</p>"
    detail = small(f"{basis} on {study['cpu']}. {study['method']} The source: {study['source']}.")
    return title + detail, figure(data, {}, {}, 250, **layout)


def _trace(name: str, points: list[Any], tint: str) -> dict[str, Any]:
    """Named categories become bars, and numbers a line."""
    x, y = map(list, zip(*points, strict=True))
    if not isinstance(x[0], str):
        return series(name, x, y, tint)
    look = {"marker": {"color": tint}, "texttemplate": "%{y:.3r}"}
    return {"type": "bar", "name": escape(name), "x": x, "y": y} | look


def _x_scale(plot: Plot) -> dict[str, Any]:
    """On a log axis, Plotly's own ticks would be bare digits between the powers of ten."""
    if "x" not in plot["log"]:
        return {"rangemode": "tozero"}
    values = sorted({x for points in plot["curves"].values() for x, _ in points})
    if len(values) > 8:
        return {"type": "log", "dtick": 1}
    return {"type": "log", "tickvals": values, "tickformat": ",.2r" if values[0] < 1 else "d"}


def _y_scale(plot: Plot) -> dict[str, Any]:
    if "y" not in plot["log"]:
        return {"rangemode": "tozero"}
    return {"type": "log", "dtick": "D2", "minorloglabels": "complete"}
