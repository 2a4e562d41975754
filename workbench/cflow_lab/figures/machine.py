"""This computer's cliffs and roofline, and the cost model's map of where delays pay."""

from collections.abc import Sequence

from cflow.host.units import size_text
from cflow.measure.this_machine import MachineReport
from cflow.model.quant import BLOCK, QUANTS
from cflow_lab.figures.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    Figure,
    axis,
    figure,
    heading,
    heat_map,
    series,
    upright_lines,
)

_SIZE_TICKS = [1 << power for power in range(14, 31, 2)]


def size_axis(title: str) -> dict[str, object]:
    return axis(title, type="log", tickvals=_SIZE_TICKS, ticktext=list(map(size_text, _SIZE_TICKS)))


def cache_marks(sizes: Sequence[int]) -> dict[str, object]:
    return upright_lines([(size, f"L{level}") for level, size in enumerate(sizes, 1)], log=True)


def sweep_chart(report: MachineReport) -> tuple[str, Figure]:
    sizes, speeds = zip(*report.sweep, strict=True)
    cliffs = ", ".join(size_text(cliff.size_bytes) for cliff in report.cliffs) or "no clear place"
    title = heading(
        f"Reading slows {max(speeds) / speeds[-1]:.0f}× from L1 to RAM, with cliffs near {cliffs}",
        f"Measured on one core of {report.machine.name}. The dotted lines are the cache sizes "
        f"({report.machine.basis}).",
    )
    middles = [(c.before_gb_per_second * c.after_gb_per_second) ** 0.5 for c in report.cliffs]
    data = [
        series("read speed", sizes, speeds, BLUE),
        series(
            "cliff",
            [c.size_bytes for c in report.cliffs],
            middles,
            RED,
            "markers",
            marker={"color": RED, "symbol": "x", "size": 11},
        ),
    ]
    marks = cache_marks([cache.size_bytes for cache in report.machine.caches])
    return title, figure(
        data, size_axis("working set"), axis("GB/s", rangemode="tozero"), 230, **marks
    )


def intensity(quant: str) -> float:
    """Operations for each byte of weights: a multiply and an add for each weight."""
    return 2 * BLOCK / QUANTS[quant].block_bytes


def roofline_chart(report: MachineReport, live: tuple[str, float] | None) -> tuple[str, Figure]:
    """`live` is the live run's quant, and its GB/s for each thread."""
    speeds = report.machine.speeds
    assert speeds
    memory = speeds.core_gb_per_second
    data = []
    for name, peak, tint in (
        ("int8 roof", report.int8_gops, BLUE),
        ("f32 roof", report.f32_gops, ORANGE),
    ):
        data.append(
            series(name, [0.25, peak / memory, 128], [0.25 * memory, peak, peak], tint, "lines")
        )
    kernels = {
        name: rate for name, rate in speeds.kernel_gb_per_second.items() if "row-major" not in name
    }
    x = [intensity(name.split()[0]) for name in kernels]
    y = [rate * ops for rate, ops in zip(kernels.values(), x, strict=True)]
    sides = [
        "bottom right" if name.endswith("f32") and name[0] != "f" else "top left"
        for name in kernels
    ]
    data.append(
        series(
            "kernels, in cache", x, y, GREY, "markers+text", text=list(kernels), textposition=sides
        )
    )
    if live:
        star = {"color": GREEN, "symbol": "star", "size": 14}
        data.append(
            series(
                "the live run",
                [intensity(live[0])],
                [intensity(live[0]) * live[1]],
                GREEN,
                "markers",
                marker=star,
            )
        )
    title = heading(
        f"A core can do {report.int8_gops / memory:.0f} operations in the time one byte arrives; "
        f"Q4_0 decoding asks for {intensity('q4_0'):.1f}",
        "Measured, for one core. The slope is RAM. A kernel above it could go faster than RAM "
        "can feed it.",
    )
    return title, figure(
        data,
        axis("operations per byte", type="log", dtick=1),
        axis("Gop/s", type="log", dtick=1),
        250,
    )


def delay_map(gains: Sequence[Sequence[float]], basis: str) -> tuple[str, Figure]:
    """gains[δe][δd] is the predicted speed over that without delays."""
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
    return heading(answer, basis), figure(data, x, y, 250)
