"""Tile shapes as two heat maps: simulated misses beside measured speed."""

from collections.abc import Sequence

from cflow.experiments.tile_grid import TilePoint
from cflow_lab.figures.charts import Figure, axis, figure, heat_map
from cflow_lab.figures.markup import heading


def tile_maps(points: Sequence[TilePoint]) -> tuple[str, Figure]:
    rows, columns = (sorted({point.tile[side] for point in points}) for side in (0, 1))
    at = {point.tile: point for point in points}
    misses = [[at[r, c].l1_misses / 1e3 for c in columns] for r in rows]
    speeds = [[at[r, c].gb_per_second for c in columns] for r in rows]
    spreads = [max(map(max, grid)) / min(map(min, grid)) for grid in (misses, speeds)]
    title = heading(
        f"Across tile shapes, L1 misses vary {spreads[0]:.2f}× and speed varies {spreads[1]:.2f}×",
        "One matrix of 1024×16384. Left: simulated L1 read misses, in thousands. Right: measured "
        "GB/s, with drawing paused. Bright is better.",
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
