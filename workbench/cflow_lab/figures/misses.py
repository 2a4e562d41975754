"""Simulated cache misses: tiled beside row-major, and where they come from."""

from collections.abc import Sequence

from cflow.analysis.lru import CAUSES
from cflow.analysis.misses import Misses
from cflow.experiments.tile_grid import TilePoint
from cflow.host.machine import Machine
from cflow.host.units import size_text
from cflow.model.graph import Graph
from cflow_lab.figures.style import (
    Figure,
    axis,
    bar,
    count_text,
    figure,
    heading,
    heat_map,
    key,
    small,
    table,
)

_SAME = 1.05


def widest_activations_bytes(graph: Graph, activations: str) -> int:
    columns = max(tensor.shape[1] for tensor in graph.tensors.values() if tensor.kind == "matrix")
    return columns * 4 if activations == "f32" else columns * 40 // 32


def misses_panel(
    tiled: Misses, row_major: Misses, tile: str, activations_bytes: int, machine: Machine
) -> str:
    ratio = row_major.l1 / max(tiled.l1, 1)
    l1 = machine.caches[0].size_bytes
    sizes = f"the widest activations ({size_text(activations_bytes)})"
    if ratio > _SAME:
        answer = f"{tile} tiles cut L1 misses {ratio:.2f}×"
        reason = (
            f"Row-major reads {sizes} again for every row, and L1 ({size_text(l1)}) cannot keep "
            "them."
        )
    else:
        answer = (
            f"{tile} tiles save no L1 misses here"
            if ratio > 1 / _SAME
            else f"{tile} tiles add {1 / ratio - 1:.0%} L1 misses"
        )
        reason = (
            f"Even {sizes} fit in L1 ({size_text(l1)}), and each weight misses once either way."
            if activations_bytes < l1
            else f"These tiles are too wide or too flat to keep {sizes} in L1 ({size_text(l1)})."
        )
    full = max(tiled.l1, row_major.l1, 1)
    rows = []
    for level in range(len(tiled.levels)):
        for name, misses in (("tiled", tiled), ("row-major", row_major)):
            parts = {cause: float(counts[level]) for cause, counts in misses.by_cause.items()}
            hover = ", ".join(f"{cause} {count:,.0f}" for cause, count in parts.items())
            rows.append(
                bar(f"L{level + 1} {name}", parts, full, count_text(misses.levels[level]), hover)
            )
    basis = f"Simulated{' from a sample' * tiled.sampled}, per token."
    return (
        f"{heading(answer)}<div "
        f'class="cf-bars">{"".join(rows)}</div>{key(CAUSES)}{small(f"{basis} {reason}")}'
    )


def breakdown(misses: Misses) -> str:
    levels = [f"L{level + 1}" for level in range(len(misses.levels))]
    cause, counts = max(misses.by_cause.items(), key=lambda item: item[1][0])
    answer = (
        f"{counts[0] / max(misses.l1, 1):.0%} of a token's {count_text(misses.l1)} L1 misses are "
        f"for {cause}"
    )
    operators = sorted(misses.by_operator.items(), key=lambda item: -item[1][0])
    rest = [sum(column) for column in zip(*(counts for _, counts in operators[7:]), strict=True)]
    tables = (
        table(
            ["operator", *levels],
            [(name, *c) for name, c in [*operators[:7], *[("all others", rest)] * bool(rest)]],
        ),
        table(["cause", *levels], [(name, *c) for name, c in misses.by_cause.items()])
        + table(
            ["thread", *levels], [(f"worker {n}", *c) for n, c in enumerate(misses.by_thread[:4])]
        ),
    )
    detail = (
        f"Simulated{' from a sample' * misses.sampled} for {misses.machine}: read misses, in "
        "cache lines."
    )
    columns = "".join(f"<div>{part}</div>" for part in tables)
    return (
        f"{heading(answer, detail)}<div "
        f'style="display:flex;gap:32px;flex-wrap:wrap">{columns}</div>'
    )


def tile_maps(points: Sequence[TilePoint]) -> tuple[str, Figure]:
    rows, columns = (sorted({point.tile[side] for point in points}) for side in (0, 1))
    at = {point.tile: point for point in points}
    misses = [[at[r, c].l1_misses / 1e3 for c in columns] for r in rows]
    speeds = [[at[r, c].gb_per_second for c in columns] for r in rows]
    spreads = [max(map(max, grid)) / min(map(min, grid)) for grid in (misses, speeds)]
    title = heading(
        f"Across tile shapes, L1 misses vary {spreads[0]:.2f}× and speed varies {spreads[1]:.2f}×",
        "Left: simulated L1 read misses, in thousands. Right: measured GB/s, with drawing "
        "paused. Bright is better.",
    )
    data = [
        heat_map(columns, rows, misses, "%{z:,.0f}", reversescale=True, name="misses"),
        heat_map(columns, rows, speeds, "%{z:.1f}", xaxis="x2", name="GB/s"),
    ]
    x, x2 = (
        axis("tile columns", type="category", domain=domain, showgrid=False)
        for domain in ([0, 0.48], [0.52, 1])
    )
    return title, figure(
        data, x, axis("tile rows", type="category", showgrid=False), 240, xaxis2=x2
    )
