"""Answers as a plotly Figure to restyle, and as a picture for a paper or a slide."""

import base64
import re
import textwrap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from plotly.graph_objects import Figure

from cflow import CflowError
from cflow_lab.drawing.answer import Answer, Picture
from cflow_lab.drawing.charts import LEGEND, PAGE_WIDTH, TEMPLATE, Chart, plain
from cflow_lab.drawing.markup import rect, text_at

_MARGIN, _LINE_HEIGHT, _LETTERS_A_LINE = 12, 17, 84
_FILE_WIDTH = 760
_GAP = 170  # between two charts: for an axis, a heading and a legend
_LEGEND_HEIGHT = 44
_PNG_SCALE = 2


def figure_of(charts: Sequence[Chart]) -> Figure:
    """The charts as one plotly Figure. Several charts stand one above another, each with its own
    axes and legend."""
    height = sum(one.height for one in charts) + _GAP * (len(charts) - 1)
    data: list[dict[str, Any]] = []
    layout: dict[str, Any] = {"template": TEMPLATE, "shapes": [], "annotations": []}
    top = 1.0
    for number, one in enumerate(charts, 1):
        n = str(number) if number > 1 else ""  # plotly's axes are x, x2, x3 and so on
        own, bottom = dict(one.layout), max(top - one.height / height, 0)
        layout[f"xaxis{n}"] = own.pop("xaxis", {}) | {"anchor": f"y{n}"}
        layout[f"yaxis{n}"] = own.pop("yaxis", {}) | {"anchor": f"x{n}", "domain": [bottom, top]}
        layout[f"legend{n}"] = LEGEND | own.pop("legend", {}) | {"y": top}
        for key in ("shapes", "annotations"):
            layout[key] += [_on_axes(item, n) for item in own.pop(key, ())]
        layout |= own
        places = {"xaxis": f"x{n}", "yaxis": f"y{n}", "legend": f"legend{n}"}
        data += [trace | places for trace in one.data]
        top = bottom - _GAP / height
    return Figure(data, layout | {"height": height + _GAP})


def _on_axes(item: dict[str, Any], n: str) -> dict[str, Any]:
    """A shape or an annotation, moved to the axes numbered `n`. A reference such as "y domain"
    becomes "y2 domain"."""
    references = {key: item.get(key, key[0]) for key in ("xref", "yref")}
    return item | {key: re.sub("^[xy]", rf"\g<0>{n}", name) for key, name in references.items()}


def picture_file(answers: Sequence[Answer], figure: Figure | None, kind: str) -> bytes:
    """The bytes of a picture of the answers. `kind` is "svg", "png" or "pdf". `figure` holds the
    answers' charts, if they have any."""
    if figure is None and kind == "svg":
        return svg_file(answers).encode()
    page = Figure(figure or {"layout": {"template": TEMPLATE}})  # a copy, which gets the headings
    if figure is None:
        page.update_layout(xaxis_visible=False, yaxis_visible=False, margin_b=0, margin_t=0)
        page.update_layout(height=10)
    page.update_layout(width=page.layout.width or _FILE_WIDTH)
    _add_headings(page, answers)
    # What has no chart keeps its heading. Diagrams beside a chart need none.
    rest = [Answer("", pictures=one.diagrams) if one.charts else one for one in answers]
    _add_below(page, _stacked(rest), under_an_axis=figure is not None)
    return _rendered(page, kind)


def _add_headings(page: Figure, answers: Sequence[Answer]) -> None:
    """Write the headings into the figure. Each answer's title and caption go above its first chart.
    A user's title replaces them."""
    number = 1
    for answer in answers if page.layout.title.text is None else ():
        lines = [f"<b>{plain(line)}</b>" for line in _lines(answer.title)]
        lines += map(plain, _lines(answer.caption))
        if answer.charts and lines:
            top = page.layout[f"yaxis{number if number > 1 else ''}"].domain[1]
            place = {"x": 0, "y": top, "xref": "paper", "yref": "paper", "yshift": _LEGEND_HEIGHT}
            look = {"xanchor": "left", "yanchor": "bottom", "align": "left", "showarrow": False}
            page.add_annotation(text="<br>".join(lines), **place, **look)
            if number == 1:
                room = _LEGEND_HEIGHT + _LINE_HEIGHT * len(lines) + _MARGIN
                page.update_layout(margin_t=room)
        number += len(answer.charts)


def _add_below(page: Figure, picture: Picture, *, under_an_axis: bool) -> None:
    if picture.height <= 2 * _MARGIN:
        return
    layout, axis_height = page.layout, 70 * under_an_axis
    width = layout.width - 2 * _MARGIN
    height = picture.height * min(width / picture.width, 1)
    plot_height = max(layout.height - (layout.margin.t or 0) - axis_height, 10)
    page.update_layout(height=layout.height + height, margin_b=axis_height + height)
    source = "data:image/svg+xml;base64," + base64.b64encode(_svg(picture).encode()).decode()
    place = {"x": 0, "y": -axis_height / plot_height, "xref": "paper", "yref": "paper"}
    page.add_layout_image(source=source, sizex=1, sizey=height / plot_height, **place)


def _rendered(page: Figure, kind: str) -> bytes:
    import asyncio

    import kaleido
    from kaleido.errors import ChromeNotFoundError

    size = {"width": page.layout.width, "height": page.layout.height}
    options = {"format": kind, "scale": _PNG_SCALE if kind == "png" else 1, **size}
    # Left to itself, Kaleido fetches MathJax from the network.
    work = kaleido.calc_fig(page.to_dict(), opts=options, kopts={"mathjax": False})
    try:
        with ThreadPoolExecutor(1) as thread:  # a notebook's own thread runs an event loop already
            return bytes(thread.submit(asyncio.run, work).result())
    except ChromeNotFoundError:
        raise CflowError(
            f"Saving this view as .{kind} needs Chrome or Chromium, and none was found. Install "
            "one, or run `kaleido_get_chrome`. Without a browser, save it as .html or .csv, or "
            "use the chart's camera button."
        ) from None


def svg_file(answers: Sequence[Answer]) -> str:
    """The answers' diagrams one under another, on white. It needs no browser."""
    return _svg(_stacked(answers))


def _stacked(answers: Sequence[Answer]) -> Picture:
    pictures: list[Picture] = []
    for answer in answers:
        pictures.append(_paragraph(answer.title, 'font-weight="bold"'))
        pictures.append(_paragraph(answer.caption, 'fill="#555"'))
        # An answer that is only a table is written out, a paragraph for each row.
        pictures += answer.diagrams or [
            _paragraph("; ".join(map(str, row.values())), "") for row in answer.rows
        ]
    parts = []
    top: float = _MARGIN
    for picture in (one for one in pictures if one.height):
        parts.append(f'<g transform="translate({_MARGIN},{top:.0f})">{picture.body}</g>')
        top += picture.height + 4
    width = max(picture.width for picture in pictures) + 2 * _MARGIN
    return Picture("".join(parts), width, top + _MARGIN)


def _svg(picture: Picture) -> str:
    width, height = picture.width, picture.height
    size = f'width="{width:.0f}" height="{height:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
    look = 'font-family="sans-serif" font-size="12" color="black"'
    paper = rect(0, 0, width, height, 'fill="white"')
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {look}>{paper}{picture.body}</svg>\n'


def _lines(text: str) -> list[str]:
    return textwrap.wrap(text, _LETTERS_A_LINE)


def _paragraph(text: str, look: str) -> Picture:
    lines = _lines(text)
    body = "".join(text_at(0, 13 + _LINE_HEIGHT * n, line, look) for n, line in enumerate(lines))
    return Picture(body, PAGE_WIDTH, _LINE_HEIGHT * len(lines))
