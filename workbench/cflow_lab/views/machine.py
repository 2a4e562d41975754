"""This computer, measured."""

from typing import Any

from cflow.measure.this_machine import known_machine, measure_machine, this_machine
from cflow.model.weights import Progress
from cflow_lab.figures.charts import Figure
from cflow_lab.figures.machine import roofline_chart, sweep_chart
from cflow_lab.subject import Subject
from cflow_lab.views.base import View
from cflow_lab.views.panel import Panel, button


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
            live = last.quant, last.gb_per_second / snapshot.threads
        self._roofline.draw(roofline_chart(this_machine(), live))
        return sweep_chart(this_machine())
