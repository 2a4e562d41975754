"""Charts made of rectangles: stacked bars, columns and heat maps."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from cflow.host.units import GIB, KIB, MIB, size_text
from cflow_lab.drawing.charts import (
    PAGE_WIDTH,
    Axis,
    Chart,
    Trace,
    css_colour,
    horizontal_bars,
    hovering,
    plain,
)
from cflow_lab.drawing.colours import GREY, colour
from cflow_lab.drawing.numbers import number_text

_AXIS_AND_LEGEND_HEIGHT = 85
# A legend that wraps has columns as wide as its longest name, unless each entry is a group.
FLOWING_LEGEND = {"traceorder": "grouped", "tracegroupgap": 0}


class Bar(NamedTuple):
    label: str
    parts: Mapping[str, float]  # by kind, which gives each part its colour
    hover: str = ""
    tick: float | None = None  # a value to compare with


class Unit(NamedTuple):
    """What an axis of bars counts."""

    title: str
    text: Callable[[float], str]  # of a value, with its unit
    size: float = 1  # the value that is drawn at 1


class Columns(NamedTuple):
    name: str  # "" for the only group
    values: Mapping[str, float]  # by category
    tint: str


class Cell(NamedTuple):
    brightness: float  # from 0 to 1
    text: str
    hover: str


def size_unit(what: str, largest_bytes: float) -> Unit:
    """The unit for an axis of bytes that reaches up to `largest_bytes`."""
    units = [(GIB, "GiB"), (MIB, "MiB")]
    size, name = next((unit for unit in units if largest_bytes >= unit[0]), (KIB, "KiB"))
    return Unit(f"{what} ({name})", size_text, size)


def stacked_bars(
    bars: Sequence[Bar],
    unit: Unit,
    *,
    tick_name: str = "",
    tick_tint: str = GREY,
    row_height: float = 24,
) -> Chart:
    """Horizontal bars, each with its total beside its label. The first is at the top."""
    rows = list(range(len(bars)))
    kinds = dict.fromkeys(kind for bar in bars for kind, size in bar.parts.items() if size)
    traces: list[Trace] = []
    for kind in kinds:
        sizes = [bar.parts.get(kind, 0) for bar in bars]
        hovers = [
            "\n".join([bar.label, f"{kind}: {unit.text(size)}", *textwrap.wrap(bar.hover, 50)])
            for bar, size in zip(bars, sizes, strict=True)
        ]
        lengths = [size / unit.size for size in sizes]
        traces.append(horizontal_bars(kind, colour(kind), hovers, x=lengths, y=rows))
    if ticks := {row: bar.tick for row, bar in enumerate(bars) if bar.tick is not None}:
        marker = {"symbol": "line-ns-open", "size": 16, "line": {"width": 3}, "color": tick_tint}
        traces.append(
            {"type": "scatter", "mode": "markers", "name": plain(tick_name), "marker": marker}
            | {"legendgroup": tick_name}
            | {"x": [at / unit.size for at in ticks.values()], "y": list(ticks)}
            | hovering([f"{tick_name}: {unit.text(at)}" for at in ticks.values()])
        )
    labels = [f"{plain(bar.label)}  <b>{unit.text(sum(bar.parts.values()))}</b> " for bar in bars]
    names = {"tickvals": rows, "ticktext": labels, "range": [len(bars) - 0.5, -0.5]}
    layout = {
        "barmode": "stack",
        "xaxis": Axis(unit.title, zero=True).layout() | {"showgrid": True},
        "yaxis": names | {"showgrid": False, "fixedrange": True},
        "legend": FLOWING_LEGEND,
        "minreducedheight": 30,  # otherwise plotly lets the legend cover a low chart
    }
    return Chart(traces, layout, height=len(bars) * row_height + _AXIS_AND_LEGEND_HEIGHT)


def column_chart(
    groups: Sequence[Columns],
    x_title: str,
    y: Axis,
    *,
    width: float = PAGE_WIDTH,
    height: float = 240,
) -> Chart:
    """Upright bars. Each category has a column from every group, with its value on top where that
    fits."""
    traces = []
    for group in groups:
        texts = [number_text(value) for value in group.values.values()]
        hovers = [
            f"{group.name}\n{x_title}: {category}\n{y.title}: {text}".lstrip("\n: ")
            for category, text in zip(group.values, texts, strict=True)
        ]
        columns = {"x": list(map(plain, group.values)), "y": list(group.values.values())}
        traces.append(
            {"type": "bar", "name": plain(group.name or y.title), **columns}
            | {"marker": {"color": css_colour(group.tint)}}
            | {"text": texts, "textposition": "outside", "cliponaxis": False}
            | hovering(hovers)
        )
    layout = {
        "xaxis": Axis(x_title).layout() | {"type": "category"},
        "yaxis": y.layout(),
        "uniformtext": {"minsize": 10, "mode": "hide"},
    }
    return Chart(traces, layout, width, height)


def heat_map(
    cells: Sequence[Sequence[Cell]],
    x: tuple[str, Sequence[str]],
    y: tuple[str, Sequence[str]],
    *,
    title: str,
    width: float = PAGE_WIDTH,
    height: float = 240,
) -> Chart:
    """A grid of coloured cells, given as cells[row][column], with row 0 at the bottom. `x` and `y`
    are each a title and the names of the columns or rows. Every cell shows its value, so there is
    no colour bar."""
    trace = {
        "type": "heatmap",
        "name": plain(title),
        "showlegend": True,
        "z": [[cell.brightness for cell in row] for row in cells],
        "zmin": 0,
        "zmax": 1,
        "colorscale": "Cividis",  # colour-blind readers see it as others do
        "showscale": False,
        "xgap": 1,
        "ygap": 1,
        "text": [[plain(cell.text) for cell in row] for row in cells],
        "texttemplate": "%{text}",
        "hovertext": [[plain(cell.hover) for cell in row] for row in cells],
        "hoverinfo": "text",
    }
    across, up = (Axis(name, ticks=list(enumerate(names))).layout() for name, names in (x, y))
    return Chart([trace], {"xaxis": across, "yaxis": up | {"showgrid": False}}, width, height)
