"""A study's curves, side by side under its answer."""

from html import escape
from itertools import cycle
from typing import Any

from cflow_lab.figures.style import (
    BLUE,
    GREEN,
    ORANGE,
    PURPLE,
    RED,
    SKY,
    Figure,
    axis,
    figure,
    heading,
    series,
    small,
    upright_lines,
)


def study_chart(study: dict[str, Any], basis: str) -> tuple[str, Figure]:
    plots = study["plots"]
    data = []
    layout = dict[str, Any]()
    names = dict.fromkeys(name for plot in plots for name in plot["curves"])
    tints = dict(zip(names, cycle((BLUE, ORANGE, GREEN, PURPLE, RED, SKY))))
    listed = set()
    for index, plot in enumerate(plots):
        suffix = str(index + 1) if index else ""
        gap = 0.11
        width = (1 + gap) / len(plots)
        for name, points in plot["curves"].items():
            x, y = zip(*points, strict=True)
            trace = series(
                name,
                x,
                y,
                tints[name],
                xaxis=f"x{suffix}",
                yaxis=f"y{suffix}",
                legendgroup=name,
                showlegend=name not in listed,
            )
            if isinstance(x[0], str):  # categories are bars
                trace = {k: v for k, v in trace.items() if k not in ("mode", "line")} | {
                    "type": "bar",
                    "texttemplate": "%{y:.3r}",
                }
            data.append(trace)
            listed.add(name)
        across, up = (
            {"type": "log", "dtick": "D2", "minorloglabels": "complete"}
            if side in plot["log"]
            else {"rangemode": "tozero"}
            for side in "xy"
        )
        layout[f"xaxis{suffix}"] = axis(
            plot["x"],
            domain=[index * width, min((index + 1) * width - gap, 1)],
            **_ticks(plot) or across,
        )
        layout[f"yaxis{suffix}"] = axis(plot["y"], anchor=f"x{suffix}", **up)
    marks = upright_lines(plots[0]["marks"], log="x" in plots[0]["log"])
    title = heading(f"{study['claim']}: {study['verdict']}") + f"<p>{escape(study['ours'])}</p>"
    detail = small(f"{basis} on {study['cpu']}. {study['method']} The source: {study['source']}.")
    return title + detail, figure(data, {}, {}, 250, **layout, **marks)


def _ticks(plot: dict[str, Any]) -> dict[str, Any]:
    """On a log axis with few points, Plotly's ticks would be bare digits between the powers of
    ten."""
    if "x" not in plot["log"]:
        return {}
    values = sorted({x for points in plot["curves"].values() for x, _ in points})
    return (
        {"type": "log", "tickvals": values, "tickformat": ",.2r" if values[0] < 1 else "d"}
        if len(values) < 9
        else {"type": "log", "dtick": 1}
    )
