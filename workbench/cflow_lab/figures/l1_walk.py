"""One small matrix going through a small L1, frame by frame, as the simulator plays it."""

from dataclasses import dataclass

import numpy as np

from cflow.analysis import lru
from cflow.analysis.accesses import Moment, run, shard_traces
from cflow.analysis.subject import as_model, decode_plan
from cflow.host.caches import Cache
from cflow.host.machine import Machine
from cflow.kernels.stream import embedding_block
from cflow.model.isolated import one_matrix
from cflow.model.tiles import ROW_MAJOR, Tile, tile_name
from cflow_lab.figures.style import GREY, RED, drawing, heading

ROWS, BLOCKS, FRAMES = 32, 32, 64
TILE = (32, 128)
TOY = Machine("a toy", 1, (Cache(4096, 8, False),), "described")
_CELL_WIDTH, _CELL_HEIGHT = 12, 5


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
    table, task = (
        plan.tasks[0].operands,
        plan.tasks[-1],
    )  # the embedding finds any block of the head
    weights = np.array(
        [[embedding_block(table, row, block) for block in range(BLOCKS)] for row in range(ROWS)]
    )
    activations = int(task.operands.x) + 128 * np.arange(BLOCKS)
    pieces = []
    top = 0
    trace = np.concatenate(
        [
            t
            for shard in range(task.shards)
            for t in shard_traces(plan, task, shard, Moment(0, 0, {}))
        ]
    )
    while top < len(trace):  # unweave, so that a frame can end anywhere
        runs = trace[top : top + trace[top, lru.WEAVE]]
        pieces += [
            run(r[lru.ADDRESS] + n * r[lru.STRIDE], r[lru.SIZE], r[lru.CAUSE])
            for n in range(runs[0, lru.COUNT])
            for r in runs
        ]
        top += len(runs)
    cache = lru.Hierarchy(TOY, 1)
    misses = np.zeros(3, np.int64)
    frames = []
    for part in np.array_split(np.array(pieces, np.int64), FRAMES):
        misses += cache.replay(part)[0]
        held = [
            np.isin(addresses // 64 * 64, cache.resident()) for addresses in (weights, activations)
        ]
        frames.append(
            Frame(held[0], held[1], (int(misses[lru.WEIGHTS]), int(misses[lru.ACTIVATIONS])))
        )
    return frames


def walk_panel(row_major: Frame, tiled: Frame) -> str:
    title = heading(
        f"So far row-major has missed {row_major.misses[1]:,} times on activations, and tiles "
        f"{tiled.misses[1]:,} times",
        "Simulated: a 32×1024 Q4_0 matrix, 4 KiB of f32 activations and a toy L1 of 4 KiB. What "
        "is filled in is in L1 now.",
    )
    parts = []
    for left, name, frame in (
        (0, tile_name(ROW_MAJOR), row_major),
        (450, f"{tile_name(TILE)} tiles", tiled),
    ):
        parts.append(
            f'<text x="{left}" y="11">{name}: {sum(frame.misses):,} misses. Activations, then '
            "weights:</text>"
        )
        for top, height, tint, cells in (
            (18, 12, RED, frame.activations[None]),
            (36, _CELL_HEIGHT, GREY, frame.weights),
        ):
            boxes = "".join(
                f"M{left + _CELL_WIDTH * x},{top + height * y}"
                f"h{_CELL_WIDTH}v{height}h-{_CELL_WIDTH}z"
                for y, x in np.argwhere(cells)
            )
            outline = (
                f'x="{left + 0.5}" y="{top}" width="{_CELL_WIDTH * BLOCKS}" '
                f'height="{height * len(cells)}"'
            )
            parts.append(
                f'<path d="{boxes}" fill="{tint}"/><rect {outline} fill="none" stroke="{tint}"/>'
            )
    return title + drawing("".join(parts), 840, 40 + ROWS * _CELL_HEIGHT)
