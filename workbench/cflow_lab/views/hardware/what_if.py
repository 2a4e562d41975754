"""The cost model's map of where the delays pay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

import cflow
from cflow.measure.machine.this_machine import this_machine
from cflow.studies.small_studies import delay_gains
from cflow_lab.drawing.answer import Answer, Row
from cflow_lab.drawing.bars import Cell, heat_map
from cflow_lab.drawing.markup import counted
from cflow_lab.session.jobs import Job
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.widgets.compatibility import set_tooltip
from cflow_lab.widgets.view import View

if TYPE_CHECKING:
    from cflow.analysis.cost import Prediction


_SAME = 1.02  # a smaller gain is called none
_BRIGHTEST = 1.5  # the colours run at least up to this gain, so that a small gain looks small
_SYMBOLS = {"dense_delay": "δd", "expert_delay": "δe"}


@question("Predicting", uses_machine=True)
def _delay_gains(
    subject: Subject, job: Job, cores: int, memory: float, disk: float
) -> tuple[Prediction, list[list[float]]]:
    """The predicted speed without delays, and the gain from each pair of delays. A speed of 0
    leaves this computer's memory, or the settings' storage, as it is."""
    machine = this_machine().machine
    asked = {
        "cores": cores if cores > machine.cores else 0,
        "shared_gb_per_second": memory,
        "disk_gb_per_second": disk,
    }
    if changes := {name: value for name, value in asked.items() if value}:
        machine = machine.replace(**changes)
    settings = subject.settings
    options = subject.engine_options
    options |= {"threads": cores, "position": settings.position}
    if disk:  # it takes the place of the emulated cap, and of RAM
        options["disk_gb_per_second"] = None
        if not subject.on_disk:
            options |= {"storage": "disk", "expert_cache_bytes": 0}
    return delay_gains(subject.model, machine, options, job)


class WhatIfView(View):
    def _build(self) -> list[Any]:
        def choice(label: str, as_now: str, rates: tuple[float, ...]) -> Any:
            options = [(as_now, 0), *((f"{rate:g} GB/s", rate) for rate in rates)]
            return widgets.Dropdown(options=options, description=label)

        counts = [(str(n), n) for n in sorted({1, 2, 4, 8, 16, 32, 64, cflow.machine().cores})]
        self._cores = widgets.Dropdown(options=[("as it is set", 0), *counts], description="cores")
        self._memory = choice("memory", "as measured", (25, 100, 400))
        self._disk = choice("disk", "as it is set", (0.1, 0.5, 2.0, 7.0))
        controls = [self._cores, self._memory, self._disk]
        self._redraw_on_change(*controls)
        return [widgets.HBox(controls).add_class("cf-row"), self._panel(self._answer)]

    def _update_controls(self) -> None:
        self._disk.disabled = not self._subject.graph.has_experts
        set_tooltip(
            self._disk,
            "Nothing of this model can be left on a disk."
            if self._disk.disabled
            else "Keeps the experts on a disk of this speed",
        )

    def _answer(self) -> Answer:
        subject, graph = self._subject, self._subject.graph
        self._session.measured_machine()
        cores = self._cores.value or subject.configuration.values["threads"]
        disk = self._disk.value if graph.has_experts else 0
        plain, gains = self._session.ask(_delay_gains, cores, self._memory.value, disk)
        where = "this computer's disk" if subject.on_disk else ""
        if rate := disk or subject.configuration.values["disk_gb_per_second"]:
            where = f"a disk of {rate:g} GB/s"
        has_dense = "dense_delay" in graph.knobs
        return what_if_answer(
            gains, plain, cores, disk=where, has_dense=has_dense, has_experts=graph.has_experts
        )


def what_if_answer(
    gains: Sequence[Sequence[float]],
    plain: Prediction,
    threads: int,
    *,
    disk: str,
    has_dense: bool,
    has_experts: bool,
) -> Answer:
    """The map of where delays pay. gains[δe][δd] is the predicted speed over `plain`, the speed
    without delays. `disk` is "" for RAM, or words such as "a disk of 0.5 GB/s"."""

    def row(dense: int, expert: int, gain: float) -> Row:
        return {
            **({"dense_delay": dense} if has_dense else {}),
            **({"expert_delay": expert} if has_experts else {}),
            "gain": gain,
            "tokens_per_second": gain * plain.tokens_per_second,
        }

    grid = [
        [row(dense, expert, gain) for dense, gain in enumerate(line if has_dense else line[:1])]
        for expert, line in enumerate(gains if has_experts else gains[:1])
    ]
    rows = [one for line in grid for one in line]
    best = max(one["gain"] for one in rows)
    place = disk or "the weights in RAM"
    setting = f"{counted(threads, 'thread')} and {place}"
    basis = "Predicted by extrapolation" if plain.extrapolated else "Predicted"
    caption = f"{basis}. Without delays, the speed is {plain.tokens_per_second:,.1f} tok/s."
    method = (
        "The cost model plays one token's tasks on the chosen computer, at the speeds that "
        "microbenchmarks measured on this one. No model is timed. That computer has as much "
        "RAM as the model needs."
    )
    if not has_dense and not has_experts:
        return Answer("This model has no block that can be delayed", caption, (), method, rows)
    title = f"With {setting}, no delay makes decoding faster"
    if best > _SAME:
        enough = [one for one in rows if one["gain"] > max(best / _SAME, _SAME)]
        least = min(enough, key=lambda one: sum(one.get(name, 0) for name in _SYMBOLS))
        title = f"With {setting}, {_delays(least)} makes decoding {least['gain']:.2f}× as fast"

    cells = [[_cell(one, max(best, _BRIGHTEST)) for one in line] for line in grid]
    dense_axis = "δd, in layers", [str(delay) for delay in range(len(grid[0]))]
    expert_axis = "δe, in layers", [str(delay) for delay in range(len(grid))]
    name = "speed, as a multiple of the speed without delays"
    if has_dense and has_experts:
        picture = heat_map(cells, dense_axis, expert_axis, title=name)
    else:
        strip = [[cell for line in cells for cell in line]]
        x = dense_axis if has_dense else expert_axis
        picture = heat_map(strip, x, ("", [""]), title=name, height=120)
    method += f" The title names the shortest delay that comes within {_SAME - 1:.0%} of the best."
    return Answer(title, caption, [picture], method, rows)


def _delays(row: Row) -> str:
    return " with ".join(
        f"{symbol} = {row[name]}" for name, symbol in _SYMBOLS.items() if name in row
    )


def _cell(row: Row, brightest: float) -> Cell:
    hover = f"{_delays(row)}: {row['tokens_per_second']:,.1f} tok/s"
    return Cell(max(row["gain"] - 1, 0) / (brightest - 1), f"{row['gain']:.2f}×", hover)
