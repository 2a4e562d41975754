"""This computer's cache cliffs and its roofline."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from cflow.host.units import KIB, size_text
from cflow.measure.machine.this_machine import MachineReport, known_machine
from cflow.quants.formats import QUANTS
from cflow_lab.drawing.answer import Answer, Row
from cflow_lab.drawing.bars import FLOWING_LEGEND
from cflow_lab.drawing.charts import Axis, Point, Series, chart
from cflow_lab.drawing.colours import BLUE, GREEN, GREY, ORANGE, PURPLE, RED
from cflow_lab.session.questions import this_computer
from cflow_lab.widgets.assembly import button
from cflow_lab.widgets.panel import Content
from cflow_lab.widgets.view import View

if TYPE_CHECKING:
    from cflow.measure.machine.cliffs import Cliff


_SIZE_TICKS = [(1 << power, size_text(1 << power)) for power in range(12, 35, 2)]
WORKING_SET = Axis(
    "working set: the bytes that are read over and over", log=True, ticks=_SIZE_TICKS
)
_LEAST_INTENSITY = 0.25  # operations per byte, at the roofline's left edge
_KERNEL_BYTES = 200 * KIB  # about the size of the matrix on which each kernel is timed
_MARGIN, _HEADROOM = 1.3, 3  # as factors: the formats' names go above the flat roofs
_INTENSITY_TICKS = [(2.0**power, f"{2.0**power:g}") for power in range(-2, 12)]
_SPEED_TICKS = [(at, f"{at:,g}") for power in range(-2, 5) for at in (10.0**power, 3 * 10.0**power)]
_USUAL_KERNEL = "q4_0 × int8"  # by its name in a machine's speeds
_LIVE = "the current settings"


class MachineView(View):
    def _build(self) -> list[Any]:
        again = button("Measure again", lambda: self._session.run(this_computer))
        sweep, roofline = self._panel(self._sweep), self._panel(self._roofline, live=True)
        return [sweep, roofline, widgets.HBox([again, self._panel(self._measuring_again)])]

    def _sweep(self) -> Answer:
        return sweep_answer(self._session.measured_machine())

    def _roofline(self) -> Content:
        report, now = known_machine(), self._subject.configuration
        if report is None:
            return ""
        live = None
        # The roofline is for steps of one token. Guesses add arithmetic to each byte.
        if not now.drafts and (speed := self._session.results.speed(now)):
            rate = speed.tokens_per_second * now.sizes.weight_bytes / 1e9
            live = self._subject.main_quant, rate / now.values["threads"]
        return roofline_answer(report, live)

    def _measuring_again(self) -> str:
        key = this_computer.key(self._subject.configuration)
        return self._status(key) if known_machine() else ""


def cliff_point(cliff: Cliff) -> Point:
    """Where a cliff is marked on a sweep: halfway down."""
    return cliff.size_bytes, (cliff.before_gb_per_second * cliff.after_gb_per_second) ** 0.5


def cliff_text(cliff: Cliff) -> str:
    return (
        f"Near {size_text(cliff.size_bytes)}, the speed falls from "
        f"{cliff.before_gb_per_second:.0f} to {cliff.after_gb_per_second:.0f} GB/s."
    )


def sweep_answer(report: MachineReport) -> Answer:
    speeds = [speed for _, speed in report.sweep]
    hovers = [f"{size_text(size)}: {speed:.1f} GB/s" for size, speed in report.sweep]
    series = [Series("read speed", report.sweep, BLUE, "line+dots", hovers=hovers)]
    cliffs = report.cliffs
    if cliffs:
        middles, hovers = list(map(cliff_point, cliffs)), list(map(cliff_text, cliffs))
        places = ", ".join(size_text(cliff.size_bytes) for cliff in cliffs)
        series.append(Series(f"cliffs, near {places}", middles, RED, "ring", hovers=hovers))
    caches = enumerate(report.machine.caches, 1)
    picture = chart(
        series,
        WORKING_SET,
        Axis("GB/s", span=(0, _MARGIN * max(speeds))),
        height=160,
        marks=[(cache.size_bytes, f"L{n}: {size_text(cache.size_bytes)}") for n, cache in caches],
    )
    return Answer(
        f"One core reads {max(speeds) / speeds[-1]:.0f}× as fast from its L1 cache as from RAM",
        "Measured on this computer. The dotted lines are the sizes of its caches.",
        [picture],
        f"One core of {report.machine.name} reads the same bytes over and over, and then more of "
        "them. A cliff is where the speed drops because the bytes no longer fit in a cache. The "
        f"cache sizes are not measured ({report.machine.basis}).",
        [{"working_set_bytes": size, "gb_per_second": speed} for size, speed in report.sweep],
    )


def _intensity(quant: str) -> float:
    """Operations for each byte of weights: a multiply and an add for each weight."""
    return 2 / QUANTS[quant].bytes_per_weight


def roofline_answer(report: MachineReport, live: tuple[str, float] | None) -> Answer:
    """This computer's roofline. `live` is the quant of the current settings, and their GB/s for
    each thread."""
    speeds = report.machine.speeds
    assert speeds
    memory = speeds.core_gb_per_second
    roofs = {"int8 roof": (report.int8_gops, BLUE), "f32 roof": (report.f32_gops, ORANGE)}
    highest = max(report.int8_gops, report.f32_gops)
    widest = max(2 * highest / memory, 32)
    cache = report.speed_near(_KERNEL_BYTES)
    series = [
        Series("RAM roof", _slope(memory, highest), PURPLE),
        Series("cache roof", _slope(cache, highest), GREY, "dashed"),
    ]
    for name, (peak, tint) in roofs.items():
        series.append(Series(name, [(peak / max(cache, memory), peak), (widest, peak)], tint))
    rows = [_row(name, peak / memory, memory) for name, (peak, _) in roofs.items()]
    if live:  # the star is larger than a kernel's dot, so it is drawn first
        rows.append(_row(_LIVE, _intensity(live[0]), live[1]))
        series.append(Series(_LIVE, [_point(rows[-1])], GREEN, "star", hovers=[_hover(rows[-1])]))

    kernels = [
        _row(name, _intensity(name.split()[0]), rate)
        for name, rate in speeds.kernel_gb_per_second.items()
        if "row-major" not in name
    ]
    others = [row for row in kernels if row["name"] != _USUAL_KERNEL]
    for activations, tint in (("int8", BLUE), ("f32", ORANGE)):
        dots = [row for row in others if row["name"].split()[2] == activations]
        series.append(_dots(f"{activations} kernels", dots, tint))
    series.append(
        _dots("the usual kernel", [k for k in kernels if k["name"] == _USUAL_KERNEL], RED)
    )
    rows += kernels
    formats = dict.fromkeys(row["name"].split()[0] for row in kernels)
    heights = [operations for one in series for _, operations in one.points]
    lowest, top = min(heights), max(heights)
    picture = chart(
        series,
        Axis(
            "operations per byte of weights",
            log=True,
            span=(_LEAST_INTENSITY, widest),
            ticks=_INTENSITY_TICKS,
        ),
        Axis(
            "billion operations/s",
            log=True,
            span=(lowest / _MARGIN, top * _HEADROOM),
            ticks=_SPEED_TICKS,
        ),
        height=220,
        marks=[(_intensity(quant), quant) for quant in formats],
    )
    return Answer(
        f"A core has time for {report.int8_gops / memory:.0f} operations on each byte from RAM, "
        f"and Q4_0 does {_intensity('q4_0'):.1f}",
        "Measured on one core. The dots are fed from a cache, so they can pass the RAM roof.",
        [replace(picture, layout=picture.layout | {"legend": FLOWING_LEGEND})],
        "This is a roofline. Bandwidth sets the sloping roofs, and arithmetic the flat ones. A dot "
        "is a kernel. The format of its weights sets its place on the x axis, and that of its "
        "activations gives its colour. It is timed on a matrix that stays in a cache. When the "
        "weights come from RAM, a kernel that is above the RAM roof drops to it. A multiply and an "
        "add count as two operations.",
        rows,
    )


def _slope(gb_per_second: float, peak: float) -> list[tuple[float, float]]:
    """The roof that a bandwidth sets, up to where it meets the peak of the arithmetic."""
    return [(_LEAST_INTENSITY, _LEAST_INTENSITY * gb_per_second), (peak / gb_per_second, peak)]


def _row(name: str, operations_per_byte: float, gb_per_second: float) -> Row:
    return {
        "name": name,
        "operations_per_byte": operations_per_byte,
        "billion_operations_per_second": operations_per_byte * gb_per_second,
        "gb_per_second": gb_per_second,
    }


def _point(row: Row) -> tuple[float, float]:
    return row["operations_per_byte"], row["billion_operations_per_second"]


def _hover(row: Row) -> str:
    operations, rate = row["billion_operations_per_second"], row["gb_per_second"]
    return f"{row['name']}: {operations:,.1f} billion operations a second, on {rate:.1f} GB/s"


def _dots(name: str, rows: list[Row], tint: str) -> Series:
    return Series(name, list(map(_point, rows)), tint, "dots", hovers=list(map(_hover, rows)))
