"""The cost model's map of where the delays pay."""

from collections.abc import Sequence

from cflow.analysis.cost import Prediction
from cflow_lab.figures.charts import Figure, axis, figure, heat_map
from cflow_lab.figures.markup import heading


def delay_map(
    gains: Sequence[Sequence[float]], plain: Prediction, threads: int, *, on_disk: bool
) -> tuple[str, Figure]:
    """gains[δe][δd] is the predicted speed over `plain`, that without delays."""
    best = max(map(max, gains))
    cells = [
        (dense, expert)
        for expert, row in enumerate(gains)
        for dense, gain in enumerate(row)
        if gain > 0.98 * best
    ]
    dense, expert = min(cells, key=sum)
    answer = (
        f"Delays gain up to {best:.2f}× here, from δd = {dense} and δe = {expert} on"
        if best > 1.02
        else "No delay pays on this machine"
    )
    basis = "Predicted from this computer's microbenchmarks."
    if plain.extrapolated:
        basis = "Predicted by extrapolation, beyond what was measured here."
    detail = (
        f"{basis} Without delays: {plain.tokens_per_second:,.1f} tok/s, with threads={threads} "
        f"and the experts {'on disk' if on_disk else 'in RAM'}."
    )
    data = [
        heat_map(
            range(len(gains[0])),
            range(len(gains)),
            gains,
            "%{z:.2f}×",
            zmin=1,
            zmax=max(best, 1.5),
            name="gain",
        )
    ]
    x, y = (
        axis(name, type="category", showgrid=False) for name in ("δd, in layers", "δe, in layers")
    )
    return heading(answer, detail), figure(data, x, y, 250)
