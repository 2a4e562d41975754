"""A user's matrix-vector kernels, side by side with NumPy's and the engine's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING, Any

import cflow
from cflow.errors import brief, check_int, require
from cflow.host.units import size_text
from cflow.measure.ratios import NO_DIFFERENCE, change
from cflow.studies.own_kernels import ENGINE, NUMPY, KernelResult, KernelStudy, study_kernels
from cflow_lab.drawing.answer import Answer, Row, SideBySide
from cflow_lab.drawing.bars import Bar, Unit, stacked_bars
from cflow_lab.drawing.cache_contents import contents_key, contents_picture
from cflow_lab.drawing.charts import PAGE_WIDTH
from cflow_lab.drawing.colours import colour
from cflow_lab.drawing.markup import count_text, escape, notice, shortened
from cflow_lab.drawing.numbers import factor_text, ratio_text, time_text
from cflow_lab.session.jobs import Job
from cflow_lab.session.python_source import Name, call
from cflow_lab.session.results import question
from cflow_lab.session.session import NotYet
from cflow_lab.session.subject import Subject
from cflow_lab.views.caches.cache_view import CacheView, cache_text, machine_text
from cflow_lab.views.caches.l1_walk import SNAPSHOTS, step_controls
from cflow_lab.widgets.assembly import show_if
from cflow_lab.widgets.panel import Content

if TYPE_CHECKING:
    from cflow.host.machine import Machine

Kernels = tuple[tuple[str, Any], ...]  # each with its name
Shape = tuple[int, int]
_CAUSES = ("compulsory", "capacity", "conflict")
_NAME_LETTERS, _PICTURES_ACROSS = 18, 3
_METHOD = (
    "Every kernel multiplies the same random float32 matrix and vector on one thread, and is right "
    "if it agrees with a product in float64. They take turns, and a turn counts its fastest call. "
    "The roof is the speed at which one core of this computer only reads as many bytes, from "
    "whichever cache or RAM holds them. It is measured in the same turns, and a good kernel "
    "can pass it. The engine keeps the matrix in its own tiles, and its time includes "
    "a few microseconds to start a step and to prepare the vector. A miss is a read of a line that "
    "is not in the cache, and the caches start empty. It is compulsory if the line was never "
    "there, a capacity miss if the cache is too small to have kept it, and a conflict miss if only "
    "the line's own set was full. The engine's misses are not split by cause."
)


@question("Tracing and timing the kernels", depends_on=(), timing="paused")
def _study(_: Subject, job: Job, kernels: Kernels, shape: Shape, machine: Machine) -> KernelStudy:
    return study_kernels(dict(kernels), shape, machine, snapshots=SNAPSHOTS, progress=job)


class KernelsView(CacheView):
    """The kernels' figures, and under them an animation of their accesses."""

    def _build(self) -> list[Any]:
        self._step, self._controls = step_controls()
        self._redraw_on_change(self._step)
        return [self._panel(self._answer), self._panel(self._walks, has_data=False), self._controls]

    def compare(self, kernels: Any, shape: Any) -> None:
        require(
            isinstance(shape, tuple | list) and len(shape) == 2,
            f"shape must be (rows, columns), such as (1024, 8192), not {brief(shape)}.",
        )
        self._shape = check_int("rows", shape[0], 1), check_int("columns", shape[1], 1)
        self._kernels = _named(kernels)

    def _ask(self) -> KernelStudy:
        return self._session.ask(_study, self._kernels, self._shape, self._machine)

    def _answer(self) -> Answer:
        return kernels_answer(self._ask(), self._shape, self._machine)

    def _walks(self) -> Content:
        try:
            study = self._ask()
        except NotYet:  # the panel above says how the work stands
            study = None
        answer = study and walks_answer(study, self._step.value)
        show_if(self._controls, bool(answer and answer.diagrams))
        return answer or ""

    def _described(self) -> tuple[str, str]:
        kernels = {
            name: Name(getattr(kernel, "__name__", "kernel")) for name, kernel in self._kernels
        }
        machine = {"machine": Name("machine")} if self._given_machine else {}
        python = call("cflow_lab.view", "kernels", kernels=kernels, shape=self._shape, **machine)
        return f"Matrix-vector kernels, on {cflow.machine().name}", python


def _named(kernels: Any) -> Kernels:
    """Each kernel under a name of its own. A name that is taken gets a number."""
    kernels = [kernels] if callable(kernels) else kernels
    if isinstance(kernels, Mapping):
        pairs = [(str(name), kernel) for name, kernel in kernels.items()]
    else:
        listed = kernels if isinstance(kernels, list | tuple) else ()
        pairs = [(getattr(kernel, "__name__", "kernel"), kernel) for kernel in listed]
    require(
        pairs and all(callable(kernel) for _, kernel in pairs),
        "kernels must be a list or a dict of @numba.njit functions f(w, x, y), as in "
        f"kernels=[plain, tiled], not {brief(kernels)}.",
    )
    named: dict[str, Any] = {}
    for name, kernel in pairs:
        candidates = (name if n == 1 else f"{name} ({n})" for n in count(1))
        named[next(one for one in candidates if one not in {*named, NUMPY, ENGINE})] = kernel
    return tuple(named.items())


def kernels_answer(study: KernelStudy, shape: Shape, machine: Machine) -> Answer:
    weight_bytes = 4 * shape[0] * shape[1]
    roof = f"{weight_bytes / study.roof_seconds / 1e9:.3g} GB/s"
    speeds = [
        Bar(_label(one), {"measured": study.roof_seconds / one.seconds}, time_text(one.seconds), 1)
        for one in study.results
        if one.seconds
    ]
    misses = [
        Bar(_label(one), one.l1_by_cause or {"all causes": one.misses[0]})
        for one in study.results
        if one.misses
    ]
    charts = [
        stacked_bars(
            speeds,
            Unit("share of the roof (%)", "{:.0%}".format, 0.01),
            tick_name=f"the roof for {size_text(weight_bytes)}: {roof}",
            tick_tint=colour("roof"),
            row_height=20,
        ),
        stacked_bars(misses, Unit("L1 misses, simulated", count_text), row_height=20),
    ]
    height = charts[0].height
    return Answer(
        _title(study.results[:-2]),
        f"{shape[0]:,}×{shape[1]:,} in float32, on one thread. Times are measured on this "
        f"computer, and misses are simulated for {machine_text(machine)}.",
        [SideBySide([replace(one, width=PAGE_WIDTH / 2, height=height) for one in charts])],
        _METHOD,
        [_row(one, study.roof_seconds) for one in study.results],
        lead_html=_table(study, len(machine.caches)),
    )


def _label(result: KernelResult) -> str:
    return shortened(result.name, _NAME_LETTERS)


def _title(own: Sequence[KernelResult]) -> str:
    right = [one for one in own if one.is_right]
    if not right:
        return "None of your kernels has given the right result yet"
    best = min(right, key=lambda one: one.misses[0])
    worst = max(right, key=lambda one: one.misses[0])
    assert best.time_over_engine
    misses = f"{count_text(best.misses[0])} L1 misses"
    if worst.misses[0] > 1.01 * best.misses[0]:
        misses += f" where {worst.name} has {count_text(worst.misses[0])}"
    time = f"takes {factor_text(best.time_over_engine.value)} as long as the engine"
    if change(best.time_over_engine) == NO_DIFFERENCE:
        time = "its time does not clearly differ from the engine's"
    return f"{best.name} has {misses}, and {time}"


def _row(result: KernelResult, roof_seconds: float) -> Row:
    levels = zip(("l1", "l2", "l3"), (*result.misses, None, None, None), strict=False)
    return {
        "kernel": result.name,
        "is_right": result.is_right,
        "seconds": result.seconds,
        "share_of_roof": result.seconds and roof_seconds / result.seconds,
        **{f"{level}_misses": misses for level, misses in levels},
        **{f"{cause}_misses": result.l1_by_cause.get(cause) for cause in _CAUSES},
        "message": result.message,
    }


def _table(study: KernelStudy, levels: int) -> str:
    figures = ["time", "over the engine's (95% interval)", "share of the roof"]
    figures += [f"L{level + 1} misses" for level in range(levels)]
    header = "".join(f'<th class="cf-number">{escape(name)}</th>' for name in figures)
    rows = []
    for one in study.results:
        verdict = {True: "✓ right", False: "✗ wrong", None: "✗ failed"}[one.is_right]
        cells = f'<td>{escape(one.name)}</td><td class="cf-number">{verdict}</td>'
        if one.is_right and one.seconds and one.time_over_engine:
            numbers = [
                time_text(one.seconds),
                "" if one.name == ENGINE else ratio_text(one.time_over_engine),
                f"{study.roof_seconds / one.seconds:.0%}",
                *(f"{misses:,}" for misses in one.misses),
            ]
            cells += "".join(f'<td class="cf-number">{number}</td>' for number in numbers)
            if not one.misses:
                cells += f'<td class="cf-number" colspan="{levels}">cannot be traced</td>'
        else:
            cells += f'<td colspan="{len(figures)}">{notice(one.message)}</td>'
        rows.append(f"<tr>{cells}</tr>")
    header = f"<tr><th>kernel</th><th>result</th>{header}</tr>"
    return f'<table class="cf-kernels">{header}{"".join(rows)}</table>'


def walks_answer(study: KernelStudy, step: int) -> Answer | None:
    """The right kernels at one step of their walk over the small matrix."""
    walks = [one for one in study.results if one.walk]
    if not walks:
        return None
    pictures = [
        contents_picture(_label(one), one.walk[step], row_height=4)
        for one in walks
        if not isinstance(one.walk, str)
    ]
    starts = range(0, len(pictures), _PICTURES_ACROSS)
    rows = [SideBySide(pictures[start : start + _PICTURES_ACROSS]) for start in starts]
    return Answer(
        "",
        f"In slow motion: a matrix of {study.small_shape[0]}×{study.small_shape[1]:,}, with L1 "
        f"scaled as the columns are ({cache_text(study.small_l1)}). x is above it; y is left out.",
        [*rows, contents_key()] if rows else [],
        table_html="".join(
            notice(f"{one.name} cannot be shown on this small matrix. {one.walk}", "hint")
            for one in walks
            if isinstance(one.walk, str)
        ),
    )
