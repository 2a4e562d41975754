"""One small matrix going through a small L1, frame by frame, as the simulator plays it."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from cflow.analysis import lru
from cflow.analysis.accesses import Moment, run, shard_traces
from cflow.analysis.subject import as_model, decode_plan
from cflow.host.caches import Cache
from cflow.host.machine import Machine
from cflow.kernels.stream import embedding_block
from cflow.model.isolated import one_matrix
from cflow.model.tiles import ROW_MAJOR, Tile, tile_name
from cflow.runtime.plan import Plan, Task
from cflow_lab.figures.colours import GREY, RED
from cflow_lab.figures.markup import drawing, heading, rect, text_at

ROWS, BLOCKS, FRAMES = 32, 32, 64
TILE = (32, 128)
TOY = Machine("a toy", 1, (Cache(4096, 8, False),), "described")
_CELL_WIDTH, _CELL_HEIGHT = 10, 4


@dataclass(frozen=True)
class Frame:
    weights: np.ndarray  # [row, block]: whether it is in L1
    activations: np.ndarray  # [block]
    misses: tuple[int, int]  # so far, for weights and for activations


def walk(tile: Tile) -> list[Frame]:
    plan = decode_plan(
        as_model(one_matrix(ROWS, 32 * BLOCKS), "q4_0"),
        TOY,
        0,
        {"tile": tile, "activations": "f32"},
    )
    task = plan.tasks[-1]
    table = plan.tasks[0].operands  # the head is tied, so the embedding can find any block of it
    weights = np.array(
        [[embedding_block(table, row, block) for block in range(BLOCKS)] for row in range(ROWS)]
    )
    activations = int(task.operands.x) + 128 * np.arange(BLOCKS)
    cache = lru.Hierarchy(TOY, 1)
    misses = np.zeros(len(lru.CAUSES), np.int64)
    frames = []
    for part in np.array_split(_pieces(plan, task), FRAMES):
        misses += cache.replay(part)[0]
        held = [np.isin(at // 64 * 64, cache.resident()) for at in (weights, activations)]
        so_far = int(misses[lru.WEIGHTS]), int(misses[lru.ACTIVATIONS])
        frames.append(Frame(held[0], held[1], so_far))
    return frames


def _pieces(plan: Plan, task: Task) -> np.ndarray:
    """The task's trace with its runs unwoven, so that a frame can end anywhere."""
    shards = (shard_traces(plan, task, shard, Moment(0, 0, {})) for shard in range(task.shards))
    trace = np.concatenate(list(chain.from_iterable(shards)))
    pieces = []
    while len(trace):
        woven, trace = np.split(trace, [trace[0, lru.WEAVE]])
        for turn in range(woven[0, lru.COUNT]):
            for address, size, _, stride, cause, _ in woven:
                pieces.append(run(address + turn * stride, size, cause))
    return np.array(pieces, np.int64)


def walk_panel(row_major: Frame, tiled: Frame) -> str:
    title = heading(
        f"So far row-major has missed {row_major.misses[1]:,} times on activations, "
        f"and tiles {tiled.misses[1]:,} times",
        "Simulated: a 32×1024 Q4_0 matrix (grey), 4 KiB of f32 activations (red) and a toy L1 of "
        "4 KiB. What is filled in is in L1 now.",
    )
    sides = ((0, tile_name(ROW_MAJOR), row_major), (370, f"{tile_name(TILE)} tiles", tiled))
    parts = []
    for left, name, frame in sides:
        parts.append(text_at(left, 11, f"{name}: {sum(frame.misses):,} misses in all"))
        parts.append(_grid(frame.activations[None], left, 18, 12, RED))
        parts.append(_grid(frame.weights, left, 36, _CELL_HEIGHT, GREY))
    return title + drawing("".join(parts), 700, 40 + ROWS * _CELL_HEIGHT)


def _grid(filled: np.ndarray, left: int, top: int, height: int, tint: str) -> str:
    cell = f"h{_CELL_WIDTH}v{height}h-{_CELL_WIDTH}z"
    cells = (f"M{left + _CELL_WIDTH * x},{top + height * y}{cell}" for y, x in np.argwhere(filled))
    outline = left + 0.5, top, _CELL_WIDTH * BLOCKS, height * len(filled)
    return f'<path d="{"".join(cells)}" fill="{tint}"/>' + rect(
        *outline, f'fill="none" stroke="{tint}"'
    )
