"""Charts made of rectangles: stacked bars, columns and heat maps."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cflow_lab.drawing.answer import PAGE_WIDTH, Picture
from cflow_lab.drawing.axes import Axis, number_text
from cflow_lab.drawing.charts import frame
from cflow_lab.drawing.colours import colour
from cflow_lab.drawing.labels import drawn_key, shortened, swatch, text_width, wrapped
from cflow_lab.drawing.markup import CENTRED, RIGHT_ALIGNED, hover_title, line, rect, text_at

_TICK = 'stroke="currentColor" stroke-width="2"'
# Red, green and blue along the cividis colour map, which colour-blind readers see as others do.
_SHADES = np.array([(0, 34, 78), (67, 78, 108), (125, 124, 120), (188, 174, 108), (254, 232, 56)])


class Bar(NamedTuple):
    label: str
    parts: Mapping[str, float]  # by kind, which gives each part its colour
    total: str  # written beside the bar, with its unit
    hover: str = ""
    tick: float | None = None  # a value to compare with


class Columns(NamedTuple):
    name: str  # "" keeps it out of the key
    values: Mapping[str, float]  # by category
    tint: str


class Cell(NamedTuple):
    brightness: float  # from 0 to 1
    text: str
    hover: str


def stacked_bars(bars: Sequence[Bar], *, tick_name: str = "", row_height: float = 20) -> Picture:
    """Horizontal bars on one scale. Each has its total beside it, so there is no axis."""
    labels = [shortened(bar.label, PAGE_WIDTH / 2) for bar in bars]
    left = max(map(text_width, labels), default=0) + 8
    right = PAGE_WIDTH - max((text_width(bar.total) for bar in bars), default=0) - 10
    longest = max((max(sum(bar.parts.values()), bar.tick or 0) for bar in bars), default=0)
    scale = (right - left) / (longest or 1)
    key = {kind: swatch(colour(kind)) for bar in bars for kind, size in bar.parts.items() if size}
    if any(bar.tick is not None for bar in bars):
        key[tick_name] = line(2, -6, 2, 6, _TICK)
    key_body, top = drawn_key(key.items(), 0, PAGE_WIDTH)
    top += 4
    parts = [key_body]
    for bar, label in zip(bars, labels, strict=True):
        baseline = top + row_height / 2 + 4
        row = [hover_title(bar.hover), text_at(0, baseline, label)]
        x = left
        for kind, size in bar.parts.items():
            row.append(rect(x, top + 2, scale * size, row_height - 4, f'fill="{colour(kind)}"'))
            x += scale * size
        if bar.tick is not None:
            x = left + scale * bar.tick
            row.append(line(x, top + 1, x, top + row_height - 1, _TICK))
        row.append(text_at(PAGE_WIDTH, baseline, bar.total, RIGHT_ALIGNED))
        parts.append(f"<g>{''.join(row)}</g>")
        top += row_height
    return Picture("".join(parts), PAGE_WIDTH, top)


def column_chart(
    groups: Sequence[Columns],
    x_title: str,
    y: Axis,
    *,
    width: float = PAGE_WIDTH,
    height: float = 240,
) -> Picture:
    """Each category has a column from every group, with its value on top if all values fit."""
    categories = list(dict.fromkeys(name for group in groups for name in group.values))
    values = [value for group in groups for value in group.values.values() if y.can_show(value)]
    low, high = min(values, default=1), max(values, default=1)
    span = (low / 2, high * (2 * high / low) ** 0.15) if y.log else (0, 1.15 * high)
    key = [(group.name, swatch(group.tint)) for group in groups if group.name]
    room = 0.8 * width / max(len(categories), 1)
    x = _category_axis(x_title, ["\n".join(wrapped(name, room)) for name in categories])
    plot = frame([], x, dataclasses.replace(y, span=span), key, (width, height))
    step = min(0.8 * (plot.x.pixel(1) - plot.x.pixel(0)) / max(len(groups), 1), 70)
    values_fit = all(text_width(number_text(value)) <= step for value in values)
    parts = [plot.body]
    for place, group in enumerate(groups):
        for category, value in group.values.items():
            if not y.can_show(value):
                continue
            left = plot.x.pixel(categories.index(category)) + step * (place - len(groups) / 2)
            top, text = plot.y.pixel(value), number_text(value)
            hover = f"{group.name}\n{x_title}: {category}\n{y.title}: {text}".strip()
            parts.append(
                rect(left, top, step - 1, plot.y.start - top, f'fill="{group.tint}"', hover)
            )
            if values_fit:
                parts.append(text_at(left + step / 2, top - 3, text, CENTRED))
    return Picture("".join(parts), width, height)


def heat_map(
    cells: Sequence[Sequence[Cell]],
    x: tuple[str, Sequence[str]],
    y: tuple[str, Sequence[str]],
    *,
    title: str,
    width: float = PAGE_WIDTH,
    height: float = 240,
) -> Picture:
    """cells[row][column], with row 0 at the bottom. `x` and `y` are each a title and the names of
    the columns or rows. Every cell shows its value, so there is no colour bar."""
    plot = frame([], _category_axis(*x), _category_axis(*y), [(title, "")], (width, height))
    across, up = plot.x.pixel(1) - plot.x.pixel(0), plot.y.pixel(0) - plot.y.pixel(1)
    parts = [plot.body]
    for row, row_cells in enumerate(cells):
        for column, cell in enumerate(row_cells):
            middle_x, middle_y = plot.x.pixel(column), plot.y.pixel(row)
            box = middle_x - across / 2, middle_y - up / 2, across - 1, up - 1
            ink = "black" if cell.brightness > 0.47 else "white"
            shape = rect(*box, f'fill="{_shade(cell.brightness)}"')
            text = text_at(middle_x, middle_y + 4, cell.text, f'{CENTRED} fill="{ink}"')
            parts.append(f"<g>{hover_title(cell.hover)}{shape}{text}</g>")
    return Picture("".join(parts), width, height)


def _category_axis(title: str, names: Sequence[str]) -> Axis:
    return Axis(title, span=(-0.5, len(names) - 0.5), ticks=list(enumerate(names)))


def _shade(brightness: float) -> str:
    stops = np.linspace(0, 1, len(_SHADES))
    return "#" + "".join(f"{round(np.interp(brightness, stops, part)):02x}" for part in _SHADES.T)
