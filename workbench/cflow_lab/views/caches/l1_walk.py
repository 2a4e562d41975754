"""One small matrix going through a small L1, in slow motion, as the simulator plays it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets
import traitlets

import cflow
from cflow.analysis.cache_walk import CacheContents, scaled_down, walk_l1
from cflow.quants.formats import BLOCK
from cflow.weights.tiles import PANEL, ROW_MAJOR, Tile, tile_name
from cflow_lab.drawing.answer import Answer, SideBySide
from cflow_lab.drawing.cache_contents import contents_key, contents_picture
from cflow_lab.session.jobs import Job
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.views.caches.cache_view import CacheView, cache_text

if TYPE_CHECKING:
    from cflow.host.caches import Cache
    from cflow.host.machine import Machine

ROWS, BLOCKS, SNAPSHOTS = 96, 24, 64
_L1_SCALE, _ROW_HEIGHT = 16, 2
Shape = tuple[int, int]  # a tile's rows and columns
Pair = tuple[CacheContents, CacheContents]  # in row-major order, and in tiles


@question("Simulating a small cache", depends_on=())
def _snapshots(_: Subject, __: Job, tile: Shape, machine: Machine | None) -> list[Pair]:
    return snapshots(tile, machine)


def step_controls() -> tuple[widgets.IntSlider, widgets.HBox]:
    """A slider over the snapshots, and the row that holds it beside the buttons that play it."""
    step = widgets.IntSlider(20, max=SNAPSHOTS - 1, description="step")
    play = widgets.Play(20, max=SNAPSHOTS - 1, interval=200)
    traitlets.link((play, "value"), (step, "value"))
    return step, widgets.HBox([play, step])


class WalkView(CacheView):
    """The view of the walk, with a slider for how far the product has come."""

    def _build(self) -> list[Any]:
        self._step, controls = step_controls()
        self._redraw_on_change(self._step)
        return [self._panel(self._answer), controls]

    def _answer(self) -> Answer:
        settings = self._subject.settings
        tile = settings.tile_rows, settings.tile_columns  # also while row-major is ticked
        frames = self._session.ask(_snapshots, tile, self._given_machine)
        return walk_answer(frames, self._step.value, tile, self._given_machine)


def _toy_tile(tile: Shape) -> Shape:
    """The tile, scaled down to the toy matrix. Each side, counted in panels or in blocks, becomes
    its square root, rounded up.

    Dividing by a constant would squeeze most of the sliders' range into the smallest tile.
    """
    panels, blocks = math.ceil((tile[0] / PANEL) ** 0.5), math.ceil((tile[1] / BLOCK) ** 0.5)
    return min(PANEL * panels, ROWS), BLOCK * min(blocks, BLOCKS)


def _toy_l1(machine: Machine | None) -> Cache:
    """The machine's L1, scaled down. Without one, every reader gets the same toy of 3 KiB."""
    machine = machine or cflow.machine("r6i.8xlarge").replace(l1_ways=6)
    return scaled_down(machine.caches[0], _L1_SCALE)


def snapshots(tile: Shape, machine: Machine | None = None) -> list[Pair]:
    """For each step, the toy matrix in row-major order and in the scaled-down `tile`."""
    l1 = _toy_l1(machine)
    return list(zip(_walk(ROW_MAJOR, l1), _walk(_toy_tile(tile), l1), strict=True))


@functools.lru_cache(maxsize=8)
def _walk(tile: Tile, l1: Cache) -> list[CacheContents]:
    return walk_l1(ROWS, BLOCKS, tile, l1, SNAPSHOTS)


def walk_answer(
    snapshots: Sequence[Pair], step: int, tile: Shape, machine: Machine | None = None
) -> Answer:
    """The two layouts side by side at one step. `tile` is the real one, as `snapshots` took it."""
    row_major, tiled = snapshots[step]
    toy = _toy_tile(tile)
    l1 = f"1/{_L1_SCALE} of the L1 of {machine.name}" if machine else "a toy L1"
    pictures = [
        contents_picture(tile_name(ROW_MAJOR), row_major, _ROW_HEIGHT),
        contents_picture(f"{tile_name(toy)} tiles", tiled, _ROW_HEIGHT, (toy[0], toy[1] // BLOCK)),
    ]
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
        f"So far, row-major has missed L1 {row_major.misses[1]:,} times on activations and the "
        f"tiles have missed {tiled.misses[1]:,} times",
        f"Simulated on a toy matrix and {l1}. The {tile_name(tile)} tile is scaled down to "
        f"{tile_name(toy)}.",
        [SideBySide(pictures), contents_key()],
        f"A Q4_0 matrix of {ROWS}×{BLOCK * BLOCKS} is multiplied by 3 KiB of f32 activations, "
        f"through an L1 of {cache_text(_toy_l1(machine))}. To fit the matrix, the tile is counted "
        f"in panels of {PANEL} rows and "
        f"blocks of {BLOCK} columns, and each count is replaced by its square root, rounded up. A "
        "flat tile misses more because each band of tiles reads all the activations again. A wide "
        "tile misses more because its slice of the activations no longer stays in L1.",
        rows,
    )
