"""Text in a picture: how wide it is, and where it fits without covering anything."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cflow_lab.drawing.markup import rect, text_at

LINE_HEIGHT = 15  # in pixels, like every length here
_NARROW, _WIDE = frozenset(" fijlrtI.,:;'|/()[]-"), frozenset("mwMW%@…—")
_SWATCH_WIDTH, _KEY_GAP = 20, 12


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: "Box") -> bool:
        across = self.left < other.right and other.left < self.right
        return across and self.top < other.bottom and other.top < self.bottom

    def holds(self, other: "Box") -> bool:
        across = self.left <= other.left and other.right <= self.right
        return across and self.top <= other.top and other.bottom <= self.bottom


def square(x: float, y: float, radius: float) -> Box:
    return Box(x - radius, y - radius, x + radius, y + radius)


def text_width(text: str) -> float:
    """An estimate for 12 px DejaVu Sans, which is the widest of the usual sans-serif fonts."""
    return sum(map(_letter_width, text))


def _letter_width(letter: str) -> float:
    if letter in _NARROW:
        return 4.4
    if letter in _WIDE or unicodedata.east_asian_width(letter) == "W":
        return 12
    if letter in "×=+<>≈~":
        return 10.1
    return 8.8 if letter.isupper() else 7.7


def shortened(text: str, width: float) -> str:
    if text_width(text) <= width:
        return text
    text = text[: int(width / 4)]
    while text and text_width(f"{text}…") > width:
        text = text[:-1]
    return f"{text}…"


def wrapped(text: str, width: float) -> list[str]:
    lines: list[str] = []
    for word in text.split():
        if lines and text_width(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(shortened(word, width))
    return lines


def label_place(x: float, y: float, text: str, taken: Sequence[Box], inside: Box) -> Box | None:
    """The first free place for a label around the dot at (x, y), if there is one."""
    free = (
        box
        for box in _places_around(x, y, text_width(text))
        if inside.holds(box) and not any(map(box.overlaps, taken))
    )
    return next(free, None)


def _places_around(x: float, y: float, width: float) -> Iterator[Box]:
    for gap in (7, 11):  # the larger gap clears a ring or a star
        right, middle, left = x + gap, x - width / 2, x - gap - width
        level, above, below = y - LINE_HEIGHT / 2, y - gap - LINE_HEIGHT, y + gap
        corners = [(right, level), (left, level), (middle, above), (middle, below)]
        corners += [(side, row) for row in (above + 4, below - 4) for side in (right, left)]
        for box_left, top in corners:
            yield Box(box_left, top, box_left + width, top + LINE_HEIGHT)


def row_of_labels(labels: Iterable[tuple[float, str]], y: float, width: float) -> str:
    """Texts centred on their x and kept within `width`. Of two that collide, the first stays."""
    taken: list[Box] = []
    parts = []
    for x, whole in labels:
        text = shortened(whole, width)
        half = text_width(text) / 2
        middle = min(max(x, half), width - half)
        box = Box(middle - half - 2, 0, middle + half + 2, 1)
        if text and not any(map(box.overlaps, taken)):
            taken.append(box)
            parts.append(text_at(middle, y, text, 'text-anchor="middle"'))
    return "".join(parts)


def swatch(tint: str) -> str:
    """A filled square for `drawn_key`."""
    return rect(-3, -5, 10, 10, f'fill="{tint}"')


def drawn_key(
    entries: Iterable[tuple[str, str]], left: float, right: float, top: float = 0
) -> tuple[str, float]:
    """A key and its height. An entry is a name and a symbol that is drawn around (0, 0)."""
    parts = []
    x, lines = left, 0
    for whole, symbol in entries:
        name = shortened(whole, right - left - _SWATCH_WIDTH)
        width = _SWATCH_WIDTH + text_width(name)
        if not lines or x + width > right:
            x, lines = left, lines + 1
        y = top + LINE_HEIGHT * (lines - 0.5)
        parts.append(f'<g transform="translate({x + 8:.1f},{y:.1f})">{symbol}</g>')
        parts.append(text_at(x + _SWATCH_WIDTH, y + 4, name))
        x += width + _KEY_GAP
    return "".join(parts), LINE_HEIGHT * lines
