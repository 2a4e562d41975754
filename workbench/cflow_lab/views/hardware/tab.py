"""This computer, measured, and what the cost model says about other computers."""

from typing import Any

import ipywidgets as widgets

import cflow
from cflow.analysis.cost import Prediction
from cflow.measure.machine.this_machine import known_machine, this_machine
from cflow.studies.what_if import delay_gains
from cflow_lab.drawing.answer import Answer
from cflow_lab.session.questions import this_computer
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.session.worker import Job
from cflow_lab.views.hardware.fit import FitView
from cflow_lab.views.hardware.machine_figure import roofline_answer, sweep_answer
from cflow_lab.views.hardware.what_if_figure import what_if_answer
from cflow_lab.widgets.frame import button
from cflow_lab.widgets.panel import Content
from cflow_lab.widgets.tab import Tab
from cflow_lab.widgets.versions import set_tooltip
from cflow_lab.widgets.view import View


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
            rate = speed.tokens_per_second * now.weight_bytes / 1e9
            live = self._subject.main_quant, rate / now.values["threads"]
        return roofline_answer(report, live)

    def _measuring_again(self) -> str:
        key = this_computer.key(self._subject.configuration)
        return self._status(key) if known_machine() else ""


@question("Predicting", uses_machine=True)
def _delay_gains(
    subject: Subject, job: Job, cores: int, memory: float, disk: float
) -> tuple[Prediction, list[list[float]]]:
    """A speed of 0 leaves this computer's memory, or the settings' storage, as it is."""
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
        options |= {"storage": options.get("storage", "disk"), "disk_gb_per_second": None}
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
        self._disk.disabled = not self._subject.has("experts")
        set_tooltip(
            self._disk,
            "Nothing of this model can be left on a disk."
            if self._disk.disabled
            else "Keeps the experts on a disk of this speed",
        )

    def _answer(self) -> Answer:
        subject = self._subject
        self._session.measured_machine()
        cores = self._cores.value or subject.configuration.values["threads"]
        disk = self._disk.value if subject.has("experts") else 0
        plain, gains = self._session.ask(_delay_gains, cores, self._memory.value, disk)
        where = "this computer's disk" if subject.on_disk else ""
        if rate := disk or subject.configuration.values["disk_gb_per_second"]:
            where = f"a disk of {rate:g} GB/s"
        blocks = {"has_dense": subject.has("dense"), "has_experts": subject.has("experts")}
        return what_if_answer(gains, plain, cores, disk=where, **blocks)


TAB = Tab(
    "Hardware",
    {
        "machine": ("This computer", MachineView),
        "what_if": ("What if…", WhatIfView),
        "fit": ("Will it fit?", FitView),
    },
)
