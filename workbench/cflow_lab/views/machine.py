"""This computer, and what the cost model says about others."""

from typing import Any

import ipywidgets as widgets

import cflow
from cflow.experiments.what_if import delay_gains
from cflow.measure.this_machine import known_machine, measure_machine, this_machine
from cflow.model.weights import Progress
from cflow_lab.figures.machine import delay_map, roofline_chart, sweep_chart
from cflow_lab.figures.style import Figure
from cflow_lab.shelf import Subject
from cflow_lab.views.base import Panel, View, button


class MachineView(View):
    def _build(self) -> list[Any]:
        self._sweep = Panel(chart=True)
        self._roofline = Panel(button("Measure again", self._measure), chart=True)
        return [self._sweep, self._roofline]

    def _refresh(self, subject: Subject) -> None:
        if known_machine():
            self._sweep.draw(self._draw())
        else:
            self._measure()

    def _measure(self) -> None:
        def job(progress: Progress) -> tuple[str, Figure]:
            measure_machine(progress=progress)
            return self._draw()

        self._sweep.compute("Measuring this computer", job, timed=True)

    def _draw(self) -> tuple[str, Figure]:
        live = None
        snapshot = self._host._live() if self._host else None
        if snapshot and snapshot.samples:
            last = snapshot.samples[-1]
            live = last.quant, last.tokens_per_second * last.streamed_bytes / 1e9 / snapshot.threads
        self._roofline.draw(roofline_chart(this_machine(), live))
        return sweep_chart(this_machine())


class WhatIfView(View):
    def _build(self) -> list[Any]:
        cores = cflow.machine().cores
        disks = [
            ("as measured", None),
            *((f"{rate:g} GB/s", rate) for rate in (0.1, 0.5, 2.0, 7.0)),
        ]
        memories = [("as measured", None), *((f"{rate} GB/s", rate) for rate in (25, 100, 400))]
        narrow = {"width": "200px"}
        self._cores = widgets.Dropdown(
            options=sorted({1, 2, 4, 8, 16, 32, 64, cores}),
            value=cores,
            description="cores",
            layout=narrow,
        )
        self._memory = widgets.Dropdown(options=memories, description="memory", layout=narrow)
        self._disk = widgets.Dropdown(options=disks, description="disk", layout=narrow)
        controls = [self._cores, self._memory, self._disk]
        for control in controls:
            control.observe(lambda _: self._refresh(self._current), "value")
        self._panel = Panel(chart=True)
        return [widgets.HBox(controls), self._panel]

    def _refresh(self, subject: Subject) -> None:
        cores = self._cores.value
        changes = {
            "shared_gb_per_second": self._memory.value,
            "disk_gb_per_second": self._disk.value,
        }
        changes = {name: value for name, value in changes.items() if value} | (
            {"cores": cores} if cores != cflow.machine().cores else {}
        )

        def job(progress: Progress) -> tuple[str, Figure]:
            machine = (
                this_machine().machine.replace(**changes) if changes else this_machine().machine
            )
            options = subject.engine_options | {"threads": cores, "quant": subject.settings.quant}
            plain, gains = delay_gains(subject.spec, machine, options, progress)
            basis = (
                "Predicted by extrapolation, beyond what was measured here."
                if plain.extrapolated
                else "Predicted from this computer's microbenchmarks."
            )
            where = (
                "on disk" if "storage" in options else "in RAM; set storage to disk to see δe pay"
            )
            return delay_map(
                gains,
                f"{basis} Without delays: {plain.tokens_per_second:,.1f} tok/s, on {cores} "
                f"threads. Weights are {where}.",
            )

        self._panel.compute("Predicting", job, timed=not known_machine())
