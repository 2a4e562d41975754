"""What the cost model says about other computers."""

from typing import Any

import ipywidgets as widgets

import cflow
from cflow.experiments.what_if import delay_gains
from cflow.measure.this_machine import known_machine, this_machine
from cflow.model.weights import Progress
from cflow_lab.figures.charts import Figure
from cflow_lab.figures.what_if import delay_map
from cflow_lab.subject import Subject
from cflow_lab.views.base import View
from cflow_lab.views.panel import Panel


class WhatIfView(View):
    def _build(self) -> list[Any]:
        cores = cflow.machine().cores
        disks = [
            ("as measured", 0),
            *((f"{rate:g} GB/s", rate) for rate in (0.1, 0.5, 2.0, 7.0)),
        ]
        memories = [("as measured", 0), *((f"{rate} GB/s", rate) for rate in (25, 100, 400))]
        narrow = {"width": "218px"}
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
        asked = {
            "cores": None if cores == cflow.machine().cores else cores,
            "shared_gb_per_second": self._memory.value,
            "disk_gb_per_second": self._disk.value,
        }
        changes = {name: value for name, value in asked.items() if value}
        options = subject.engine_options | {"threads": cores, "quant": subject.settings.quant}

        def job(progress: Progress) -> tuple[str, Figure]:
            machine = this_machine().machine
            if changes:
                machine = machine.replace(**changes)
            plain, gains = delay_gains(subject.spec, machine, options, progress)
            return delay_map(gains, plain, cores, on_disk="storage" in options)

        self._panel.compute("Predicting", job, timed=not known_machine())
