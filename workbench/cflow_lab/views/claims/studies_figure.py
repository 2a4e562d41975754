"""A study of a related design: its verdict, its curves and our result in words."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

from cflow_lab.drawing.answer import PAGE_WIDTH, Answer, Picture, SideBySide
from cflow_lab.drawing.bars import Columns, column_chart
from cflow_lab.drawing.charts import Axis, Series, chart
from cflow_lab.drawing.colours import BLUE, GREEN, ORANGE, PURPLE, RED, SKY
from cflow_lab.drawing.markup import escape
from cflow_lab.drawing.numbers import number_text
from cflow_lab.views.claims.scorecard_figure import verdict_sentence

Plot = dict[str, Any]
_MOST_OWN_TICKS = 8


def study_answer(study: dict[str, Any], basis: str) -> Answer:
    """`basis` begins the caption: "Recorded", for example."""
    plots = study["plots"]
    names = dict.fromkeys(name for plot in plots for name in plot["curves"])
    tints = dict(zip(names, cycle((BLUE, ORANGE, GREEN, PURPLE, RED, SKY))))
    pairs = [plots[first : first + 2] for first in range(0, len(plots), 2)]
    height = 230 if len(pairs) == 1 else 150
    pictures = []
    for pair in pairs:
        width = PAGE_WIDTH / len(pair)
        pictures.append(SideBySide([_picture(plot, tints, width, height) for plot in pair]))
    caption = f"{basis} on {study['cpu']}."
    if study["method"].startswith("Predicted"):
        caption += " The figures are predicted."
    rows = [
        {"curve": name, "x_axis": plot["x"], "x": x, "y_axis": plot["y"], "y": y}
        for plot in plots
        for name, points in plot["curves"].items()
        for x, y in points
    ]
    return Answer(
        verdict_sentence(study["claim"], study["verdict"]),
        caption,
        pictures,
        f"{study['method']} What the source reports: {study['source']}.",
        rows,
        f"<p>{escape(study['ours'])}</p>",
    )


def _picture(plot: Plot, tints: Mapping[str, str], width: float, height: float) -> Picture:
    """Named categories become columns, and numbers become lines."""
    curves = plot["curves"]
    places = {x for points in curves.values() for x, _ in points}
    y = Axis(plot["y"], log="y" in plot["log"], zero=True)
    if any(isinstance(place, str) for place in places):
        groups = [Columns(name, dict(points), tints[name]) for name, points in curves.items()]
        return column_chart(groups, plot["x"], y, width=width, height=height)
    log = "x" in plot["log"]
    ticks = None
    if log and len(places) <= _MOST_OWN_TICKS and min(places, default=0) >= 1:
        ticks = [(place, number_text(place)) for place in places]
    series = [Series(name, points, tints[name], "line+dots") for name, points in curves.items()]
    x = Axis(plot["x"], log=log, zero=True, ticks=ticks)
    return chart(series, x, y, width=width, height=height, marks=plot["marks"])
