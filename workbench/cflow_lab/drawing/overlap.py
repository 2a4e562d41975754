"""Finding lines that a chart would hide under others. All coordinates are pixels."""

import math
from collections.abc import Sequence
from itertools import pairwise

Point = tuple[float, float]
_NEAR = 1.5  # a line of width 2 that is this close to another hardly shows beside it
_MOST_SAMPLES = 16


def is_hidden(line: Sequence[Point], cover: Sequence[Point]) -> bool:
    """Whether most of `line` runs along `cover`. Merely crossing it does not count."""
    middles = [((x0 + x1) / 2, (y0 + y1) / 2) for (x0, y0), (x1, y1) in pairwise(line)]
    points = [*line, *middles]
    samples = points[:: 1 + len(points) // _MOST_SAMPLES]
    covered = sum(
        any(_distance(point, start, end) < _NEAR for start, end in pairwise(cover))
        for point in samples
    )
    return covered > len(samples) / 2


def _distance(point: Point, start: Point, end: Point) -> float:
    """From a point to the nearest point of a segment."""
    (x, y), (x0, y0), (x1, y1) = point, start, end
    dx, dy = x1 - x0, y1 - y0
    along = ((x - x0) * dx + (y - y0) * dy) / (dx * dx + dy * dy or 1)
    along = min(max(along, 0), 1)
    return math.hypot(x - x0 - along * dx, y - y0 - along * dy)
