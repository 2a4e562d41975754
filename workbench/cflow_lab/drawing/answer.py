"""What every view gives back: the answer to one question, as words, pictures and numbers.

An answer holds no widget, so the same one is shown in a tab, put in a report or saved as a file.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cflow_lab.drawing.charts import Chart
from cflow_lab.drawing.markup import escape

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Picture:
    """A diagram: SVG elements, and the width and height in pixels that they were laid out for."""

    body: str
    width: float
    height: float
    scrolls: bool = False  # it keeps its size, however narrow its place is

    def html(self) -> str:
        """An SVG element, which shrinks to fit its place, and grows where there is room."""
        box = f'viewBox="0 0 {self.width:.0f} {self.height:.0f}"'
        size = f"width:100%;max-width:{1.6 * self.width:.0f}px"
        if self.scrolls:
            size = f"width:{self.width:.0f}px"
        return f'<svg class="cf-drawing" {box} style="{size}">{self.body}</svg>'


@dataclass(frozen=True)
class SideBySide:
    """Charts or diagrams in one row. They share the page in proportion to their widths."""

    parts: Sequence[Chart | Picture]

    def html(self) -> str:
        cells = (f'<div style="flex:{one.width:.0f}">{one.html()}</div>' for one in self.parts)
        return f'<div class="cf-beside">{"".join(cells)}</div>'


@dataclass(frozen=True)
class Answer:
    """The answer to one question, as words, pictures and numbers."""

    title: str  # the answer, in one sentence
    caption: str = ""  # one line, which says whether it is analytic, simulated, measured...
    pictures: Sequence[Chart | Picture | SideBySide] = ()
    method: str = ""  # folded away until it is clicked
    rows: Sequence[Row] = ()  # the numbers behind the pictures, with units in the names
    table_html: str = ""  # shown under the pictures
    lead_html: str = ""  # shown above them

    @property
    def charts(self) -> list[Chart]:
        return [part for part in self._parts() if isinstance(part, Chart)]

    @property
    def diagrams(self) -> list[Picture]:
        return [part for part in self._parts() if isinstance(part, Picture)]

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

    def _parts(self) -> Iterator[Chart | Picture]:
        for picture in self.pictures:
            yield from picture.parts if isinstance(picture, SideBySide) else [picture]
