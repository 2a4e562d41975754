"""What every figure gives back: the answer to one question, as words, pictures and numbers.

An answer holds no widget, so the same one is shown in a tab, put in a report or saved as a file.
"""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cflow_lab.drawing.markup import escape, rect, text_at

Row = Mapping[str, Any]
PAGE_WIDTH = 600  # in pixels: what a tab has on a small laptop
_FILE_MARGIN, _LINE_HEIGHT, _LETTERS_A_LINE = 12, 17, 84


@dataclass(frozen=True)
class Picture:
    """SVG elements, and the width and height in pixels that they were laid out for."""

    body: str
    width: float
    height: float
    scrolls: bool = False  # it keeps its size, however narrow its place is

    def html(self) -> str:
        """It shrinks to fit its place, and grows a little where there is room."""
        box = f'viewBox="0 0 {self.width:.0f} {self.height:.0f}"'
        size = f"width:100%;max-width:{1.25 * self.width:.0f}px"
        if self.scrolls:
            size = f"width:{self.width:.0f}px"
        return f'<svg class="cf-drawing" {box} style="{size}">{self.body}</svg>'


@dataclass(frozen=True)
class Answer:
    title: str  # the answer, in one sentence
    caption: str = ""  # one line, which says whether it is analytic, simulated, measured...
    pictures: Sequence[Picture] = ()
    method: str = ""  # folded away until it is clicked
    rows: Sequence[Row] = ()  # the numbers behind the pictures, with units in the names
    table_html: str = ""  # shown under the pictures
    lead_html: str = ""  # shown above them

    def html(self) -> str:
        parts = [f"<h4>{escape(self.title)}</h4>"] if self.title else []
        if self.caption:
            parts.append(f'<p class="cf-caption">{escape(self.caption)}</p>')
        parts += [self.lead_html, *(picture.html() for picture in self.pictures)]
        parts.append(self.table_html)
        if self.method:
            parts.append(
                '<details class="cf-caption"><summary>How this is worked out</summary>'
                f"{escape(self.method)}</details>"
            )
        return "".join(parts)


def svg_file(answers: Iterable[Answer]) -> str:
    """The answers one under another, on white, for a paper or a slide."""
    pictures: list[Picture] = []
    for answer in answers:
        pictures.append(_paragraph(answer.title, 'font-weight="bold"'))
        pictures.append(_paragraph(answer.caption, 'fill="#555"'))
        # An answer that is only a table is written out, a paragraph for each row.
        pictures += answer.pictures or [
            _paragraph("; ".join(map(str, row.values())), "") for row in answer.rows
        ]
    parts = []
    top: float = _FILE_MARGIN
    for picture in pictures:
        parts.append(f'<g transform="translate({_FILE_MARGIN},{top:.0f})">{picture.body}</g>')
        top += picture.height + 4
    width = max(picture.width for picture in pictures) + 2 * _FILE_MARGIN
    height = top + _FILE_MARGIN
    size = f'width="{width:.0f}" height="{height:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
    look = 'font-family="sans-serif" font-size="12" color="black"'
    paper = rect(0, 0, width, height, 'fill="white"')
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {look}>{paper}{"".join(parts)}</svg>\n'


def _paragraph(text: str, look: str) -> Picture:
    lines = textwrap.wrap(text, _LETTERS_A_LINE)
    body = "".join(text_at(0, 13 + _LINE_HEIGHT * n, line, look) for n, line in enumerate(lines))
    return Picture(body, PAGE_WIDTH, _LINE_HEIGHT * len(lines))
