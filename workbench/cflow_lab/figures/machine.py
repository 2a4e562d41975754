"""This computer's cliffs and its roofline."""

from collections.abc import Sequence
from typing import Any

from cflow.analysis.cost import kernel_name
from cflow.host.units import size_text
from cflow.measure.this_machine import MachineReport
from cflow.model.quant import BLOCK, QUANTS
from cflow_lab.figures.charts import Figure, axis, figure, series, upright_lines
from cflow_lab.figures.colours import BLUE, GREEN, GREY, ORANGE, RED
from cflow_lab.figures.markup import heading

_CROSS = {"color": RED, "symbol": "x", "size": 11}
_STAR = {"color": GREEN, "symbol": "star", "size": 14}
_SIZE_TICKS = [1 << power for power in range(14, 31, 2)]


def _size_axis(title: str) -> dict[str, object]:
    return axis(title, type="log", tickvals=_SIZE_TICKS, ticktext=list(map(size_text, _SIZE_TICKS)))


def _cache_marks(sizes: Sequence[int]) -> dict[str, object]:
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
            "cliff", [c.size_bytes for c in report.cliffs], middles, RED, "markers", marker=_CROSS
        ),
    ]
    marks = _cache_marks([cache.size_bytes for cache in report.machine.caches])
    return title, figure(
        data, _size_axis("working set"), axis("GB/s", rangemode="tozero"), 230, **marks
    )


def _intensity(quant: str) -> float:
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
    x = [_intensity(name.split()[0]) for name in kernels]
    y = [rate * ops for rate, ops in zip(kernels.values(), x, strict=True)]
    decoding = kernel_name("q4_0", "int8", row_major=False)
    names = [f"<b>{name}: decoding</b>" if name == decoding else name for name in kernels]
    sides = [
        "bottom right" if name.endswith("f32") and name[0] != "f" else "top left"
        for name in kernels
    ]
    labels: dict[str, Any] = {"text": names, "textposition": sides, "cliponaxis": False}
    data.append(series("kernels, fed from cache", x, y, GREY, "markers+text", **labels))
    if live:
        quant, rate = live
        ops = _intensity(quant)
        data.append(series("the live run", [ops], [ops * rate], GREEN, "markers", marker=_STAR))
    title = heading(
        f"A core can do {report.int8_gops / memory:.0f} operations in the time one byte arrives; "
        f"Q4_0 decoding asks for {_intensity('q4_0'):.1f}",
        "Measured, for one core. The slope is what RAM can feed. A dot is a kernel (weights × "
        "activations) whose weights are in cache: from RAM, one above the slope drops to it.",
    )
    return title, figure(
        data,
        axis("operations per byte", type="log", dtick=1),
        axis("billion operations a second", type="log", dtick=1),
        290,
    )
