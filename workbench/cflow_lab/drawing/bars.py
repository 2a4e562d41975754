"""Charts made of rectangles: stacked bars, columns and heat maps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cflow_lab.drawing.charts import PAGE_WIDTH, Axis, Chart, Trace, css_colour, hovering, plain
from cflow_lab.drawing.colours import colour
from cflow_lab.drawing.numbers import number_text

_AXIS_AND_LEGEND_HEIGHT = 75


class Bar(NamedTuple):
    label: str
    parts: Mapping[str, float]  # by kind, which gives each part its colour
    total: str  # written beside the bar, with its unit
    hover: str = ""
    tick: float | None = None  # a value to compare with


class Columns(NamedTuple):
    name: str  # "" for the only group
    values: Mapping[str, float]  # by category
    tint: str


class Cell(NamedTuple):
    brightness: float  # from 0 to 1
    text: str
    hover: str


def stacked_bars(
    bars: Sequence[Bar], title: str = "", *, tick_name: str = "", row_height: float = 20
) -> Chart:
    """Horizontal bars on one axis, which has that `title`. The first bar is at the top."""
    rows = list(range(len(bars)))
    kinds = dict.fromkeys(kind for bar in bars for kind, size in bar.parts.items() if size)
    traces: list[Trace] = []
    for kind in kinds:
        sizes = [bar.parts.get(kind, 0) for bar in bars]
        hovers = [
            f"{bar.label}\n{kind}: {number_text(size)} {title}\n{bar.hover}".strip()
            for bar, size in zip(bars, sizes, strict=True)
        ]
        part = {"type": "bar", "orientation": "h", "name": plain(kind), "x": sizes, "y": rows}
        traces.append(part | {"marker": {"color": css_colour(colour(kind))}} | hovering(hovers))
    if ticks := {row: bar.tick for row, bar in enumerate(bars) if bar.tick is not None}:
        line = {"type": "scatter", "mode": "markers", "x": list(ticks.values()), "y": list(ticks)}
        marker = {"symbol": "line-ns-open", "size": 14, "line": {"width": 3}}
        traces.append(
            line
            | {"name": plain(tick_name), "marker": marker | {"color": colour(tick_name)}}
            | hovering([f"{tick_name}: {number_text(at)} {title}" for at in ticks.values()])
        )
    labels = [(row, f"{bar.label}  ({bar.total})") for row, bar in enumerate(bars)]
    layout = {
        "barmode": "stack",
        "xaxis": Axis(title, zero=True).layout() | {"showgrid": True},
        "yaxis": Axis("", ticks=labels).layout() | {"autorange": "reversed", "showgrid": False},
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
    """Each category has a column from every group, with its value on top where that fits."""
    traces = []
    for group in groups:
        texts = [number_text(value) for value in group.values.values()]
        hovers = [
            f"{group.name}\n{x_title or 'of'}: {category}\n{y.title}: {text}".strip()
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
    """cells[row][column], with row 0 at the bottom. `x` and `y` are each a title and the names of
    the columns or rows. Every cell shows its value, so there is no colour bar."""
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
