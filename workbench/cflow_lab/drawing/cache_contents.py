"""One frame of an animation: the parts of a matrix and of its vector that are in L1."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from cflow_lab.drawing.answer import Picture
from cflow_lab.drawing.charts import PAGE_WIDTH
from cflow_lab.drawing.colours import BLUE, GREY, RED
from cflow_lab.drawing.markup import line, rect, text_at

if TYPE_CHECKING:
    from cflow.analysis.cache_walk import CacheContents

_WIDTH, _VECTOR_TOP, _VECTOR_HEIGHT, _MATRIX_TOP = 288, 20, 12, 38
_LEAST_WIDTH = 2  # in pixels, so that one line of a wide matrix can still be seen
_DONE = f"{GREY}55"


def contents_key() -> Picture:
    """The key to the colours. It is a picture itself, so that a saved picture keeps it."""
    key = {"activations in L1": RED, "weights in L1": BLUE, "weights already used": _DONE}
    entries = (
        rect(1 + 150 * n, 4, 10, 10, f'fill="{tint}"') + text_at(17 + 150 * n, 13, name)
        for n, (name, tint) in enumerate(key.items())
    )
    return Picture("".join(entries), PAGE_WIDTH, 18)


def contents_picture(
    name: str, held: CacheContents, row_height: int, tile_cells: tuple[int, int] | None = None
) -> Picture:
    """The vector above the matrix. `tile_cells` are the rows and columns of cells in a tile."""
    height = row_height * len(held.weights)
    outline = 'fill="none" pointer-events="all" stroke='
    weights, activations = (f"{count:,} misses" for count in held.misses)
    parts = [
        text_at(0, 13, f"{name}: {sum(held.misses):,} misses in all"),
        _cells(held.activations[None], _VECTOR_TOP, _VECTOR_HEIGHT, RED),
        _cells(held.done, _MATRIX_TOP, row_height, _DONE),
        _cells(held.weights, _MATRIX_TOP, row_height, BLUE),
        *(_tile_edges(held.weights.shape, tile_cells, row_height) if tile_cells else ()),
        rect(
            1,
            _VECTOR_TOP,
            _WIDTH,
            _VECTOR_HEIGHT,
            f'{outline}"{RED}"',
            f"activations: {activations}",
        ),
        rect(1, _MATRIX_TOP, _WIDTH, height, f'{outline}"{GREY}"', f"weights: {weights}"),
    ]
    return Picture("".join(parts), _WIDTH + 2, _MATRIX_TOP + height + 4)


def _cells(filled: np.ndarray, top: int, height: int, tint: str) -> str:
    """An SVG path, with one rectangle for each run of filled cells in a row."""
    width = _WIDTH / filled.shape[1]
    edges = np.argwhere(np.diff(filled, prepend=False, append=False)).reshape(-1, 4).tolist()
    runs = (
        f"M{1 + width * start:.1f},{top + height * row}v{height}"
        f"h{max(width * (end - start), _LEAST_WIDTH):.1f}v-{height}z"
        for row, start, _, end in edges
    )
    return f'<path d="{"".join(runs)}" fill="{tint}"/>'


def _tile_edges(shape: tuple[int, ...], tile: tuple[int, int], row_height: int) -> Iterator[str]:
    rows, columns = shape
    look = f'stroke="{GREY}" stroke-opacity=".7"'
    for row in range(tile[0], rows, tile[0]):
        y = _MATRIX_TOP + row_height * row
        yield line(1, y, 1 + _WIDTH, y, look)
    for column in range(tile[1], columns, tile[1]):
        x = 1 + _WIDTH * column / columns
        yield line(x, _MATRIX_TOP, x, _MATRIX_TOP + row_height * rows, look)
