"""One small matrix going through a small L1, in slow motion, as the simulator plays it."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import ipywidgets as widgets
import numpy as np
import traitlets

from cflow.analysis.cache_walk import CacheContents, walk_l1
from cflow.quants.formats import BLOCK
from cflow.weights.tiles import PANEL, ROW_MAJOR, Tile, tile_name
from cflow_lab.drawing.answer import Answer, Picture, SideBySide
from cflow_lab.drawing.charts import PAGE_WIDTH
from cflow_lab.drawing.colours import BLUE, GREY, RED
from cflow_lab.drawing.markup import line, rect, text_at
from cflow_lab.session.jobs import Job
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.widgets.view import View

ROWS, BLOCKS, SNAPSHOTS = 96, 24, 64
_L1_BYTES, _L1_WAYS = 3072, 6
_CELL_WIDTH, _CELL_HEIGHT, _MATRIX_TOP = 12, 2, 38
_DONE = f"{GREY}55"
Pair = tuple[CacheContents, CacheContents]  # in row-major order, and in tiles


@question("Simulating a small cache", depends_on=())
def _snapshots(_: Subject, __: Job, tile: tuple[int, int]) -> list[Pair]:
    return snapshots(tile)


class WalkView(View):
    """The view of the walk, with a slider for how far the product has come."""

    def _build(self) -> list[Any]:
        self._step = widgets.IntSlider(20, max=SNAPSHOTS - 1, description="step")
        play = widgets.Play(20, max=SNAPSHOTS - 1, interval=200)
        traitlets.link((play, "value"), (self._step, "value"))
        self._redraw_on_change(self._step)
        return [self._panel(self._answer), widgets.HBox([play, self._step])]

    def _answer(self) -> Answer:
        settings = self._subject.settings
        tile = settings.tile_rows, settings.tile_columns  # also while row-major is ticked
        return walk_answer(self._session.ask(_snapshots, tile), self._step.value, tile)


def toy_tile(tile: Tile) -> Tile:
    """The tile, scaled down to the toy matrix. Each side, counted in panels or in blocks, becomes
    its square root, rounded up.

    Dividing by a constant would squeeze most of the sliders' range into the smallest tile.
    """
    if isinstance(tile, str):
        return tile
    panels, blocks = math.ceil((tile[0] / PANEL) ** 0.5), math.ceil((tile[1] / BLOCK) ** 0.5)
    return min(PANEL * panels, ROWS), BLOCK * min(blocks, BLOCKS)


def snapshots(tile: Tile) -> list[Pair]:
    """For each step, the toy matrix in row-major order and in the scaled-down `tile`."""
    return list(zip(_walk(ROW_MAJOR), _walk(toy_tile(tile)), strict=True))


@functools.lru_cache(maxsize=8)
def _walk(tile: Tile) -> list[CacheContents]:
    return walk_l1(ROWS, BLOCKS, tile, l1_bytes=_L1_BYTES, ways=_L1_WAYS, snapshots=SNAPSHOTS)


def walk_answer(snapshots: Sequence[Pair], step: int, tile: Tile) -> Answer:
    """The two layouts side by side at one step. `tile` is the real one, as `snapshots` took it."""
    row_major, tiled = snapshots[step]
    toy = toy_tile(tile)
    title = f"So far, row-major has missed L1 {row_major.misses[1]:,} times on activations"
    caption = "Simulated on a toy matrix and a toy L1. The current layout is row-major too."
    if not isinstance(toy, str):
        title += f" and the tiles have missed {tiled.misses[1]:,} times"
        caption = (
            f"Simulated on a toy matrix and L1. The {tile_name(tile)} tile is scaled down to "
            f"{tile_name(toy)}."
        )
    rows = [
        {
            "step": number,
            "layout": layout,
            "weight_misses": held.misses[0],
            "activation_misses": held.misses[1],
        }
        for number, pair in enumerate(snapshots)
        for layout, held in zip((tile_name(ROW_MAJOR), tile_name(toy)), pair, strict=True)
    ]
    return Answer(
        title,
        caption,
        [SideBySide([_side(row_major, ROW_MAJOR), _side(tiled, toy)]), _key()],
        f"A Q4_0 matrix of {ROWS}×{BLOCK * BLOCKS} is multiplied by 3 KiB of f32 activations, "
        f"through an L1 of 3 KiB. To fit it, the tile is counted in panels of {PANEL} rows and "
        f"blocks of {BLOCK} columns, and each count is replaced by its square root, rounded up. A "
        "flat tile misses more because each band of tiles reads all the activations again. A wide "
        "tile misses more because its slice of the activations no longer stays in L1.",
        rows,
    )


def _key() -> Picture:
    """The key to the colours. It is a picture itself, so that a saved picture keeps it."""
    key = {"activations in L1": RED, "weights in L1": BLUE, "weights already used": _DONE}
    entries = (
        rect(1 + 150 * n, 4, 10, 10, f'fill="{tint}"') + text_at(17 + 150 * n, 13, name)
        for n, (name, tint) in enumerate(key.items())
    )
    return Picture("".join(entries), PAGE_WIDTH, 18)


def _side(held: CacheContents, tile: Tile) -> Picture:
    name = tile_name(tile) if isinstance(tile, str) else f"{tile_name(tile)} tiles"
    width, height = _CELL_WIDTH * BLOCKS, _CELL_HEIGHT * ROWS
    outline = 'fill="none" pointer-events="all" stroke='
    parts = [
        text_at(0, 13, f"{name}: {sum(held.misses):,} misses in all"),
        _cells(held.activations[None], 20, 12, RED),
        _cells(held.done, _MATRIX_TOP, _CELL_HEIGHT, _DONE),
        _cells(held.weights, _MATRIX_TOP, _CELL_HEIGHT, BLUE),
        *_tile_edges(tile),
        rect(1, 20, width, 12, f'{outline}"{RED}"', f"activations: {held.misses[1]:,} misses"),
        rect(
            1,
            _MATRIX_TOP,
            width,
            height,
            f'{outline}"{GREY}"',
            f"weights: {held.misses[0]:,} misses",
        ),
    ]
    return Picture("".join(parts), width + 2, _MATRIX_TOP + height + 4)


def _cells(filled: np.ndarray, top: int, height: int, tint: str) -> str:
    """An SVG path, with one rectangle for each run of filled cells in a row."""
    edges = np.argwhere(np.diff(filled, prepend=False, append=False)).reshape(-1, 4).tolist()
    runs = (
        f"M{1 + _CELL_WIDTH * start},{top + height * row}v{height}"
        f"H{1 + _CELL_WIDTH * end}v-{height}z"
        for row, start, _, end in edges
    )
    return f'<path d="{"".join(runs)}" fill="{tint}"/>'


def _tile_edges(tile: Tile) -> Iterator[str]:
    if isinstance(tile, str):
        return
    look = f'stroke="{GREY}" stroke-opacity=".7"'
    for row in range(tile[0], ROWS, tile[0]):
        y = _MATRIX_TOP + _CELL_HEIGHT * row
        yield line(1, y, 1 + _CELL_WIDTH * BLOCKS, y, look)
    for block in range(tile[1] // BLOCK, BLOCKS, tile[1] // BLOCK):
        x = 1 + _CELL_WIDTH * block
        yield line(x, _MATRIX_TOP, x, _MATRIX_TOP + _CELL_HEIGHT * ROWS, look)
