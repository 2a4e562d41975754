"""Lines and dots on two axes, as plain SVG that reads in the light and the dark theme."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from typing import NamedTuple

from cflow_lab.drawing.answer import PAGE_WIDTH, Picture
from cflow_lab.drawing.axes import Axis, Scale, number_text
from cflow_lab.drawing.colours import GREY
from cflow_lab.drawing.labels import (
    LINE_HEIGHT,
    Box,
    drawn_key,
    label_place,
    row_of_labels,
    square,
    text_width,
    wrapped,
)
from cflow_lab.drawing.markup import CENTRED, RIGHT_ALIGNED, escape, hover_title, line, text_at
from cflow_lab.drawing.overlap import is_hidden

__all__ = ["GAP", "Axis", "Frame", "Series", "chart", "frame", "side_by_side"]

Point = tuple[float, float]
GAP = 20  # in pixels, between pictures that stand side by side
_DASHES = {"line": "none", "line+dots": "none", "dashed": "6 4", "dotted": "2 3"}
_RADII = {"dots": 4, "line+dots": 3, "ring": 8, "star": 8}
_RIM = 2  # in pixels: how far a hidden line shows on each side of the one that covers it
_LABEL = f'{CENTRED} class="cf-label"'  # the style sheet clears the lines behind it
_GRID = f'stroke="{GREY}" stroke-opacity=".25"'


@dataclass(frozen=True)
class Series:
    name: str  # "" keeps it out of the key
    points: Sequence[Point]
    tint: str
    style: str = "line"  # or "dashed", "dotted", "dots", "line+dots", "ring" or "star"
    labels: Sequence[str] = ()  # beside each point, where there is room
    hovers: Sequence[str] = ()  # for each dot; by default, its coordinates
    clicks: Sequence[str] = ()  # what each dot reports when it is clicked


class Frame(NamedTuple):
    """A chart before its data is drawn: the key, the grid and both axes."""

    body: str
    x: Scale
    y: Scale

    @property
    def box(self) -> Box:
        return Box(self.x.start, self.y.end, self.x.end, self.y.start)


def chart(
    series: Sequence[Series],
    x: Axis,
    y: Axis,
    *,
    width: float = PAGE_WIDTH,
    height: float = 240,
    marks: Sequence[tuple[float, str]] = (),
) -> Picture:
    """`marks` are upright dotted lines. Where two of their labels collide, the later one stays."""
    points = [(a, b) for one in series for a, b in one.points if x.can_show(a) and y.can_show(b)]
    key = {one.name: _symbol(one) for one in series if one.name}
    plot = frame(points, x, y, key.items(), (width, height), marks)
    rims = _rims(series, plot)
    parts = [plot.body, _lines(series, rims, plot), *_dots(series, rims, plot)]
    parts += _labels(series, plot)
    return Picture("".join(parts), width, height)


def side_by_side(pictures: Sequence[Picture]) -> Picture:
    parts = []
    left = 0.0
    for picture in pictures:
        parts.append(f'<g transform="translate({left:.1f},0)">{picture.body}</g>')
        left += picture.width + GAP
    return Picture("".join(parts), left - GAP, max(picture.height for picture in pictures))


def frame(
    points: Sequence[Point],
    x: Axis,
    y: Axis,
    key: Iterable[tuple[str, str]],
    size: tuple[float, float],
    marks: Sequence[tuple[float, str]] = (),
) -> Frame:
    """The margins are as wide as their text needs, and the plot gets the rest."""
    width, height = size
    x_title, y_title = wrapped(x.title, width), wrapped(y.title, height)
    titles_width = LINE_HEIGHT * len(y_title)
    key_body, key_height = drawn_key(key, titles_width + 4, width)
    top = key_height + (LINE_HEIGHT + 2 if any(text for _, text in marks) else 8)
    tick_lines = 1 + max((text.count("\n") for _, text in x.ticks or ()), default=0)
    bottom = max(height - LINE_HEIGHT * (len(x_title) + tick_lines) - 5, top + 1)
    up = Scale(y, *y.range_for(b for _, b in points), bottom, top)
    left = titles_width + 8 + max((text_width(text) for _, text in up.ticks(30)), default=0)
    across_values = [a for a, _ in (*points, *marks)]
    across = Scale(x, *x.range_for(across_values), left, width - 10)

    parts = [key_body, *_y_axis(up, across), *_x_axis(across, up, width)]
    for n, text in enumerate(y_title):
        middle = _kept_inside((top + bottom) / 2, text, height)
        turned = f'transform="translate({11 + LINE_HEIGHT * n},{middle:.1f}) rotate(-90)"'
        parts.append(text_at(0, 0, text, f"{CENTRED} {turned}"))
    for n, text in enumerate(x_title):
        middle = _kept_inside((across.start + across.end) / 2, text, width)
        parts.append(
            text_at(middle, bottom + LINE_HEIGHT * (tick_lines + n + 1) + 1, text, CENTRED)
        )
    shown = [(across.pixel(at), text) for at, text in marks if across.covers(at)]
    dotted = f'stroke="{GREY}" stroke-dasharray="2 3" stroke-width="1.5"'
    parts += [line(at, top, at, bottom, dotted, text) for at, text in shown]
    parts.append(row_of_labels(reversed(shown), top - 4, width))
    return Frame("".join(parts), across, up)


def _kept_inside(middle: float, text: str, length: float) -> float:
    half = text_width(text) / 2
    return min(max(middle, half), length - half)


def _y_axis(up: Scale, across: Scale) -> Iterator[str]:
    labelled_at = math.inf
    for value, text in up.ticks(30):
        y = up.pixel(value)
        yield line(across.start, y, across.end, y, _GRID)
        if labelled_at - y >= LINE_HEIGHT:
            labelled_at = y
            yield text_at(across.start - 5, y + 4, text, RIGHT_ALIGNED)


def _x_axis(across: Scale, up: Scale, width: float) -> Iterator[str]:
    ticks = [(across.pixel(value), text) for value, text in across.ticks(44)]
    yield line(across.start, up.start, across.end, up.start, f'stroke="{GREY}"')
    for x, _ in ticks:
        yield line(x, up.start, x, up.start + 4, f'stroke="{GREY}"')
    rows = zip_longest(*(text.split("\n") for _, text in ticks), fillvalue="")
    for n, row in enumerate(rows, 1):
        labels = zip((x for x, _ in ticks), row, strict=True)
        yield row_of_labels(labels, up.start + LINE_HEIGHT * n + 1, width)


def _stroke(one: Series, rim: float = 0) -> str:
    dashes = f'stroke-dasharray="{_DASHES[one.style]}"'
    return f'fill="none" stroke="{one.tint}" stroke-width="{2 + 2 * rim}" {dashes}'


def _symbol(one: Series) -> str:
    stroke = line(-8, 0, 8, 0, _stroke(one)) if one.style in _DASHES else ""
    return stroke + (_dot(0, 0, one.style, one.tint, 0.75) if one.style in _RADII else "")


def _dot(x: float, y: float, style: str, tint: str, ring_scale: float = 1, rim: float = 0) -> str:
    radius = _RADII.get(style, 3) + rim
    if style == "star":
        reaches = [(radius * (0.45 if n % 2 else 1), n * math.pi / 5) for n in range(10)]
        tips = (f"{x + r * math.sin(a):.1f},{y - r * math.cos(a):.1f}" for r, a in reaches)
        return f'<polygon points="{" ".join(tips)}" fill="{tint}"/>'
    look = f'r="{radius}" fill="{tint}"'
    if style == "ring":
        look = f'r="{radius * ring_scale:g}" fill="none" stroke="{tint}" stroke-width="2"'
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" {look}/>'


def _path(one: Series, plot: Frame) -> list[Point]:
    """A line's corners in pixels. Some may lie outside the plot."""
    return [
        (plot.x.pixel(a), plot.y.pixel(b))
        for a, b in one.points
        if one.style in _DASHES and plot.x.axis.can_show(a) and plot.y.axis.can_show(b)
    ]


def _visible(one: Series, plot: Frame) -> Iterator[tuple[int, float, float]]:
    """The index and the pixel of each point that lies in the plot."""
    for index, (a, b) in enumerate(one.points):
        if plot.x.covers(a) and plot.y.covers(b):
            yield index, plot.x.pixel(a), plot.y.pixel(b)


def _rims(series: Sequence[Series], plot: Frame) -> list[int]:
    """Later lines are drawn on top. One that a solid line would hide is made wider than that."""
    paths = [_path(one, plot) for one in series]
    rims = [0] * len(series)
    for below in reversed(range(len(series))):
        for above in range(below + 1, len(series)):
            if _DASHES.get(series[above].style) == "none" and is_hidden(paths[below], paths[above]):
                rims[below] = max(rims[below], rims[above] + _RIM)
    return rims


def _lines(series: Sequence[Series], rims: Sequence[int], plot: Frame) -> str:
    """They are drawn in an inner <svg>, which cuts them off at the edge of the plot."""
    parts = []
    for one, rim in zip(series, rims, strict=True):
        if corners := " ".join(f"{x:.1f},{y:.1f}" for x, y in _path(one, plot)):
            look = f'{_stroke(one, rim)} stroke-linejoin="round"'
            parts.append(f'<polyline points="{corners}" {look}>{hover_title(one.name)}</polyline>')
    left, top, right, bottom = plot.box
    x, y, width, height = (f"{n:.1f}" for n in (left, top - 1, right - left, bottom - top + 2))
    place = f'x="{x}" y="{y}" width="{width}" height="{height}" viewBox="{x} {y} {width} {height}"'
    return f"<svg {place}>{''.join(parts)}</svg>"


def _dots(series: Sequence[Series], rims: Sequence[int], plot: Frame) -> Iterator[str]:
    for one, rim in zip(series, rims, strict=True):
        if one.style not in _RADII and len(one.points) > 1:  # a line of one point is a dot
            continue
        for index, x, y in _visible(one, plot):
            hover = _item(one.hovers, index) or _coordinates(one, index, plot)
            shape, button = _dot(x, y, one.style, one.tint, rim=rim), ""
            if click := _item(one.clicks, index):
                button = (
                    f' data-click="{escape(click)}" tabindex="0" role="button"'
                    f' aria-label="{escape(hover)}" cursor="pointer"'
                )
            yield f"<g{button}>{hover_title(hover)}{shape}</g>"


def _item(texts: Sequence[str], index: int) -> str:
    return texts[index] if index < len(texts) else ""


def _coordinates(one: Series, index: int, plot: Frame) -> str:
    a, b = map(number_text, one.points[index])
    return "\n".join((one.name, f"{plot.x.axis.title}: {a}", f"{plot.y.axis.title}: {b}")).strip()


def _labels(series: Sequence[Series], plot: Frame) -> Iterator[str]:
    """A label never covers a dot or another label, and it avoids the lines if it can."""
    if not any(one.labels for one in series):
        return
    taken = [
        square(x, y, _RADII[one.style] + 1)
        for one in series
        if one.style in _RADII
        for _, x, y in _visible(one, plot)
    ]
    strokes = [box for one in series for box in _boxes_along(_path(one, plot))]
    room = plot.box._replace(right=plot.box.right + 10)
    for one in series:
        for index, x, y in _visible(one, plot):
            if not (text := _item(one.labels, index)):
                continue
            box = label_place(x, y, text, taken + strokes, room)
            if box := box or label_place(x, y, text, taken, room):
                taken.append(box)
                yield text_at((box.left + box.right) / 2, box.bottom - 3.5, text, _LABEL)


def _boxes_along(path: Sequence[Point]) -> Iterator[Box]:
    for (x0, y0), (x1, y1) in pairwise(path):
        steps = min(1 + int(math.hypot(x1 - x0, y1 - y0) / 6), 120)
        for step in range(steps):
            yield square(x0 + (x1 - x0) * step / steps, y0 + (y1 - y0) * step / steps, 1)
