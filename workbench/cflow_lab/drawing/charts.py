"""Charts, as plotly figures.

A chart is built as plain dictionaries, which is plotly's own format for a figure. Its classes check
every key, and that takes too long beside a live timing. `picture_files.py` makes a real Figure.
"""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from plotly.io.json import to_json_plotly

from cflow_lab.drawing.colours import BLUE, GREEN, GREY, ORANGE, PLUM, PURPLE, RED, SKY
from cflow_lab.drawing.markup import escape
from cflow_lab.drawing.numbers import number_text

Point = tuple[float, float]
Trace = dict[str, Any]  # one series, as plotly describes it
PAGE_WIDTH = 600  # in pixels: what a tab has on a small laptop
_DASHES = {"line": "solid", "line+dots": "solid", "dashed": "dash", "dotted": "dot"}
_MARKERS: dict[str, dict[str, Any]] = {
    "dots": {"size": 8},
    "line+dots": {"size": 6},
    "ring": {"size": 15, "symbol": "circle-open", "line": {"width": 2}},
    "star": {"size": 16, "symbol": "star"},
}
_AXIS = {
    "automargin": True,
    "gridcolor": "rgba(138,138,138,0.25)",
    "linecolor": GREY,
    "zeroline": False,
    "title": {"standoff": 6, "font": {"size": 12}},
}
LEGEND = {
    "orientation": "h",
    "traceorder": "normal",
    "y": 1,
    "yanchor": "bottom",
    "bgcolor": "rgba(0,0,0,0)",
}
# Its colours suit a light page and a dark one. `chart.js` takes the text's from the page.
TEMPLATE = {
    "layout": {
        "colorway": [BLUE, ORANGE, GREEN, PURPLE, RED, SKY, PLUM, GREY],
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#222"},
        "paper_bgcolor": "white",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "margin": {"l": 8, "r": 30, "t": 8, "b": 8},
        "xaxis": _AXIS | {"showgrid": False, "showline": True, "ticks": "outside"},
        "yaxis": _AXIS,
        "showlegend": True,
        "legend": LEGEND,
        "modebar": {"orientation": "v", "bgcolor": "rgba(0,0,0,0)", "color": GREY},
        "hovermode": "closest",
        "hoverlabel": {"align": "left"},
    }
}


@dataclass(frozen=True)
class Chart:
    """Traces on one pair of axes. Shapes and annotations refer to those axes, not to the paper."""

    data: Sequence[Trace]
    layout: dict[str, Any] = field(default_factory=dict)
    width: float = PAGE_WIDTH  # on a small laptop. Both grow with the window
    height: float = 240

    def html(self) -> str:
        """An element that `chart.js` draws."""
        figure = {"data": list(self.data), "layout": {"template": TEMPLATE} | self.layout}
        quoted = html.escape(to_json_plotly(figure), quote=False).replace("'", "&#39;")
        return f"<cf-chart style='--height:{self.height:.0f}' figure='{quoted}'></cf-chart>"


@dataclass(frozen=True)
class Axis:
    title: str  # with its unit
    log: bool = False
    zero: bool = False  # whether a linear axis must include 0
    span: tuple[float, float] | None = None  # by default it fits the values
    ticks: Sequence[tuple[float, str]] | None = None  # by default they are round numbers

    def layout(self) -> dict[str, Any]:
        axis: dict[str, Any] = {"title": {"text": plain(self.title)}}
        axis["type"] = "log" if self.log else "linear"
        if self.log:  # otherwise plotly writes 200 as a small 2
            axis |= {"tickformat": ",~r", "nticks": 4}
        if self.zero:
            axis["rangemode"] = "tozero"
        if self.span and self.span[0] < self.span[1] and (self.span[0] > 0 or not self.log):
            axis["range"] = [math.log10(end) if self.log else end for end in self.span]
        if self.ticks is not None:
            axis["tickvals"] = [value for value, _ in self.ticks]
            axis["ticktext"] = [plain(text) for _, text in self.ticks]
        return axis


@dataclass(frozen=True)
class Series:
    name: str  # series of one name share an entry in the legend, and "" has none
    points: Sequence[Point]
    tint: str
    style: str = "line"  # or "dashed", "dotted", "dots", "line+dots", "ring" or "star"
    labels: Sequence[str] = ()  # above each point
    hovers: Sequence[str] = ()  # for each point; by default, its coordinates
    clicks: Sequence[str] = ()  # what each point reports when it is clicked
    intervals: Sequence[Point] = ()  # the lowest and the highest y of each point


def plain(text: str) -> str:
    """Text as it stands, for plotly, which would read tags and entities in it."""
    escaped = escape(text).replace("&quot;", '"').replace("&#x27;", "'")
    return escaped.replace("\n", "<br>").replace("%{", "%&#123;")


def css_colour(tint: str) -> str:
    """A colour as plotly takes it. plotly's classes do not take an opacity in the form
    #rrggbbaa."""
    if not (tint.startswith("#") and len(tint) == 9):
        return tint
    red, green, blue, opacity = bytes.fromhex(tint[1:])
    return f"rgba({red},{green},{blue},{opacity / 255:.2f})"


def hovering(texts: Sequence[Any]) -> Trace:
    """The keys of a trace whose points show these texts, and nothing else, under the pointer."""
    return {"hovertext": [plain(text) for text in texts], "hoverinfo": "text"}


def error_bars(values: Sequence[float], intervals: Sequence[Point], tint: str) -> dict[str, Any]:
    """A trace's `error_x` or `error_y`, from the lowest and the highest end for each value."""
    pairs = list(zip(values, intervals, strict=True))
    return {
        "array": [high - value for value, (_, high) in pairs],
        "arrayminus": [value - low for value, (low, _) in pairs],
        "color": tint,
        "thickness": 1.5,
    }


def horizontal_bars(name: str, tint: str, hovers: Sequence[str], **keys: Any) -> Trace:
    """A trace of bars in one colour. `keys` are plotly's: at least the lengths `x` and rows `y`."""
    trace = {"type": "bar", "orientation": "h", "name": plain(name), "legendgroup": name}
    return trace | {"marker": {"color": css_colour(tint)}} | hovering(hovers) | keys


def chart(
    series: Sequence[Series],
    x: Axis,
    y: Axis,
    *,
    width: float = PAGE_WIDTH,
    height: float = 240,
    marks: Sequence[tuple[float, str]] = (),
) -> Chart:
    """Lines and dots. `marks` are upright dotted lines, each with a label."""
    names = [one.name for one in series]
    if not any(names):
        names = [y.title] * len(series)
    traces = [
        _trace(one, x, y)
        | {"name": plain(name), "legendgroup": name or f"unnamed {n}"}
        | {"showlegend": bool(name) and name not in names[:n]}
        for n, (one, name) in enumerate(zip(series, names, strict=True))
    ]
    layout = {"xaxis": x.layout(), "yaxis": y.layout()} | _upright_marks(marks, log=x.log)
    return Chart(traces, layout, width, height)


def _upright_marks(marks: Sequence[tuple[float, str]], *, log: bool) -> dict[str, Any]:
    """The keys of a layout that has a dotted line at each of these places on the x axis."""
    dotted = {"type": "line", "line": {"color": GREY, "dash": "dot", "width": 1.5}}
    label = {"showarrow": False, "xanchor": "left", "yanchor": "top", "font": {"size": 11}}
    on_axes = {"xref": "x", "yref": "y domain"}
    return {
        "shapes": [dotted | on_axes | {"x0": at, "x1": at, "y0": 0, "y1": 1} for at, _ in marks],
        # On a logarithmic axis, an annotation is placed by its logarithm, but a shape is not.
        "annotations": [
            label | on_axes | {"x": math.log10(at) if log else at, "y": 1, "text": plain(text)}
            for at, text in marks
            if text
        ],
    }


def _trace(one: Series, x: Axis, y: Axis) -> Trace:
    tint = css_colour(one.tint)
    has_dots = one.style in _MARKERS or len(one.points) == 1  # a line of one point is a dot
    modes = {"lines": one.style in _DASHES, "markers": has_dots, "text": any(one.labels)}
    trace: Trace = {
        "type": "scatter",
        "x": [a for a, _ in one.points],
        "y": [b for _, b in one.points],
        "mode": "+".join(mode for mode, is_used in modes.items() if is_used),
        "line": {"color": tint, "dash": _DASHES.get(one.style, "solid"), "width": 2},
        "marker": _MARKERS.get(one.style, {}) | {"color": tint},
    }
    trace |= hovering(one.hovers or [_coordinates(one.name, point, x, y) for point in one.points])
    if any(one.labels):
        trace |= {"text": list(map(plain, one.labels)), "textposition": "top center"}
        trace["cliponaxis"] = False
    if one.clicks:
        trace["customdata"] = list(one.clicks)
    if one.intervals:
        trace["error_y"] = error_bars(trace["y"], one.intervals, tint)
    return trace


def _coordinates(name: str, point: Point, x: Axis, y: Axis) -> str:
    lines = [
        f"{axis.title}: {dict(axis.ticks or ()).get(value) or number_text(value)}".lstrip(": ")
        for axis, value in zip((x, y), point, strict=True)
    ]
    return "\n".join([name, *lines]).strip()
