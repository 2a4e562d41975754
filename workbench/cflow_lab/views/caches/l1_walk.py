"""One small matrix going through a small L1, frame by frame, as the simulator plays it."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import ipywidgets as widgets
import numpy as np
import traitlets

from cflow.analysis import lru
from cflow.analysis.accesses import shard_traces
from cflow.analysis.subject import as_model, decode_plan
from cflow.host.caches import Cache
from cflow.host.machine import Machine
from cflow.kernels.embedding import embedding_block
from cflow.model.isolated import one_matrix
from cflow.plan.plan import Plan, Task
from cflow.plan.runs import ACTIVATIONS, CAUSES, WEIGHTS, Moment, run
from cflow.quants.formats import BLOCK
from cflow.weights.tiles import PANEL, ROW_MAJOR, Tile, tile_name
from cflow_lab.drawing.answer import PAGE_WIDTH, Answer, Picture, SideBySide
from cflow_lab.drawing.colours import BLUE, GREY, RED
from cflow_lab.drawing.markup import line, rect, text_at
from cflow_lab.session.jobs import Job
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.widgets.view import View

ROWS, BLOCKS, FRAMES = 96, 24, 64
TOY = Machine("a toy", 1, (Cache(3072, 6, False),), "described")
_LINE_BYTES, _ACTIVATION_BYTES = 64, 4
_CELL_WIDTH, _CELL_HEIGHT, _MATRIX_TOP = 12, 2, 38
_DONE = f"{GREY}55"


@dataclass(frozen=True)
class Frame:
    weights: np.ndarray  # [row, block]: whether it is in L1
    done: np.ndarray  # [row, block]: whether it has been read
    activations: np.ndarray  # [block]: whether it is in L1
    misses: tuple[int, int]  # so far, for weights and for activations


@question("Simulating a small cache", depends_on=())
def _frames(_: Subject, __: Job, tile: tuple[int, int]) -> list[tuple[Frame, Frame]]:
    return frames(tile)


class WalkView(View):
    def _build(self) -> list[Any]:
        self._step = widgets.IntSlider(20, max=FRAMES - 1, description="step")
        play = widgets.Play(20, max=FRAMES - 1, interval=200)
        traitlets.link((play, "value"), (self._step, "value"))
        self._redraw_on_change(self._step)
        return [self._panel(self._answer), widgets.HBox([play, self._step])]

    def _answer(self) -> Answer:
        settings = self._subject.settings
        tile = settings.tile_rows, settings.tile_columns  # also while row-major is ticked
        return walk_answer(self._session.ask(_frames, tile), self._step.value, tile)


def toy_tile(tile: Tile) -> Tile:
    """Each side, counted in panels or in blocks, becomes its square root, rounded up.

    Dividing by a constant would squeeze most of the sliders' range into the smallest tile.
    """
    if isinstance(tile, str):
        return tile
    panels, blocks = math.ceil((tile[0] / PANEL) ** 0.5), math.ceil((tile[1] / BLOCK) ** 0.5)
    return min(PANEL * panels, ROWS), BLOCK * min(blocks, BLOCKS)


def frames(tile: Tile) -> list[tuple[Frame, Frame]]:
    """For each step, the toy matrix in row-major order and in the scaled-down `tile`."""
    return list(zip(_walk(ROW_MAJOR), _walk(toy_tile(tile)), strict=True))


@functools.lru_cache(maxsize=8)
def _walk(tile: Tile) -> list[Frame]:
    model = as_model(one_matrix(ROWS, BLOCK * BLOCKS), "q4_0")
    plan = decode_plan(model, TOY, 0, {"tile": tile, "activations": "f32", "read_streams": 1})
    task = plan.tasks[-1]
    table = plan.tasks[0].operands  # the head is tied, so the embedding can find any block of it
    weights = np.array(
        [[embedding_block(table, row, block) for block in range(BLOCKS)] for row in range(ROWS)]
    )
    activations = int(task.operands.x) + _ACTIVATION_BYTES * BLOCK * np.arange(BLOCKS)
    cache = lru.Hierarchy(TOY, 1)
    misses = np.zeros(len(CAUSES), np.int64)
    read_until = 0  # the weights are stored in the order in which they are read
    walk = []
    for part in np.array_split(_pieces(plan, task), FRAMES):
        misses += cache.replay(part)[0]
        ends = (at + size for at, size, _, _, cause, _ in part.tolist() if cause == WEIGHTS)
        read_until = max(ends, default=read_until)
        done = weights < read_until
        resident = cache.resident()
        held = [np.isin(at - at % _LINE_BYTES, resident) for at in (weights, activations)]
        so_far = int(misses[WEIGHTS]), int(misses[ACTIVATIONS])
        walk.append(Frame(held[0], done, held[1], so_far))
    return walk


def _pieces(plan: Plan, task: Task) -> np.ndarray:
    """The task's trace with its runs unwoven, so that a frame can end anywhere."""
    shards = (shard_traces(plan, task, shard, Moment(0, 0, {})) for shard in range(task.shards))
    trace = np.concatenate(list(chain.from_iterable(shards)))
    pieces = []
    while len(trace):
        woven, trace = np.split(trace, [trace[0, lru.WEAVE]])
        for turn in range(woven[0, lru.COUNT]):
            for address, size, _, stride, cause, _ in woven.tolist():
                pieces.append(run(address + turn * stride, size, cause))
    return np.array(pieces, np.int64)


def walk_answer(frames: Sequence[tuple[Frame, Frame]], step: int, tile: Tile) -> Answer:
    """`tile` is the real one, as it was given to `frames`."""
    row_major, tiled = frames[step]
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
            "weight_misses": frame.misses[0],
            "activation_misses": frame.misses[1],
        }
        for number, pair in enumerate(frames)
        for layout, frame in zip((tile_name(ROW_MAJOR), tile_name(toy)), pair, strict=True)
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
    """It is a picture, so that a saved one keeps it."""
    key = {"activations in L1": RED, "weights in L1": BLUE, "weights already used": _DONE}
    entries = (
        rect(1 + 150 * n, 4, 10, 10, f'fill="{tint}"') + text_at(17 + 150 * n, 13, name)
        for n, (name, tint) in enumerate(key.items())
    )
    return Picture("".join(entries), PAGE_WIDTH, 18)


def _side(frame: Frame, tile: Tile) -> Picture:
    name = tile_name(tile) if isinstance(tile, str) else f"{tile_name(tile)} tiles"
    width, height = _CELL_WIDTH * BLOCKS, _CELL_HEIGHT * ROWS
    outline = 'fill="none" pointer-events="all" stroke='
    parts = [
        text_at(0, 13, f"{name}: {sum(frame.misses):,} misses in all"),
        _cells(frame.activations[None], 20, 12, RED),
        _cells(frame.done, _MATRIX_TOP, _CELL_HEIGHT, _DONE),
        _cells(frame.weights, _MATRIX_TOP, _CELL_HEIGHT, BLUE),
        *_tile_edges(tile),
        rect(1, 20, width, 12, f'{outline}"{RED}"', f"activations: {frame.misses[1]:,} misses"),
        rect(
            1,
            _MATRIX_TOP,
            width,
            height,
            f'{outline}"{GREY}"',
            f"weights: {frame.misses[0]:,} misses",
        ),
    ]
    return Picture("".join(parts), width + 2, _MATRIX_TOP + height + 4)


def _cells(filled: np.ndarray, top: int, height: int, tint: str) -> str:
    """Each run of filled cells in a row is one rectangle of a path."""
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
