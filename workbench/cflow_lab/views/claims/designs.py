"""The views of three related designs. Each study has a verdict, curves and a result in words."""

import textwrap
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import ipywidgets as widgets

from cflow.studies.recorded import recorded
from cflow_lab.drawing.answer import PAGE_WIDTH, Answer, SideBySide
from cflow_lab.drawing.bars import Columns, column_chart
from cflow_lab.drawing.charts import Axis, Chart, Series, chart
from cflow_lab.drawing.colours import BLUE, GREEN, ORANGE, PURPLE, RED, SKY
from cflow_lab.drawing.markup import escape
from cflow_lab.drawing.numbers import number_text
from cflow_lab.session.jobs import Job
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.views.claims.scorecard import verdict_sentence
from cflow_lab.widgets.frame import button
from cflow_lab.widgets.view import View

Plot = dict[str, Any]
_MOST_OWN_TICKS = 8
_CATEGORY_LETTERS = 12  # in a line. Longer names would be slanted


@question("Measuring", depends_on=(), timing="paused")
def _study(_: Subject, job: Job, name: str) -> dict[str, Any]:
    from cflow.studies.neighbours import run_study
    from cflow.studies.neighbours.study import Budget

    return run_study(name, Budget(progress=job))


class _DesignView(View):
    """A study's recorded run stays on screen until a run here has finished."""

    _design = ""

    def _build(self) -> list[Any]:
        from cflow.studies.neighbours import DESIGNS, TRAINING

        parts: list[Any] = []
        for name in DESIGNS[self._design]:
            parts.append(self._panel(partial(self._study_answer, name)))
            if name not in TRAINING:
                run = button("Run a short version here", partial(self._session.run, _study, name))
                parts.append(widgets.HBox([run, self._panel(partial(self._progress, name))]))
        return parts

    def _study_answer(self, name: str) -> Answer:
        if tested := self._session.results.get(_study, self._subject.configuration, name):
            return study_answer(tested, "Measured just now")
        return study_answer(recorded("neighbours")[name], "Recorded")

    def _progress(self, name: str) -> str:
        return self._status(_study.key(self._subject.configuration, name))


class SiliconView(_DesignView):
    _design = "silicon"


class ResidentView(_DesignView):
    _design = "resident"


class HactView(_DesignView):
    _design = "hact"


def study_answer(study: dict[str, Any], basis: str) -> Answer:
    """`basis` begins the caption: "Recorded", for example."""
    plots = study["plots"]
    names = dict.fromkeys(name for plot in plots for name in plot["curves"])
    tints = dict(zip(names, cycle((BLUE, ORANGE, GREEN, PURPLE, RED, SKY))))
    pairs = [plots[first : first + 2] for first in range(0, len(plots), 2)]
    height = 240 if len(pairs) == 1 else 180  # so that a study fits a laptop's screen
    pictures = []
    for pair in pairs:
        width = PAGE_WIDTH / len(pair)
        pictures.append(SideBySide([_chart(plot, tints, width, height) for plot in pair]))
    caption = f"{basis} on {study['cpu']}."
    if study["method"].startswith("Predicted"):
        caption += " The figures are predicted."
    rows = [
        {"curve": name, "x_axis": plot["x"], "x": x, "y_axis": plot["y"], "y": y}
        for plot in plots
        for name, points in plot["curves"].items()
        for x, y in points
    ]
    return Answer(
        verdict_sentence(study["claim"], study["verdict"]),
        caption,
        pictures,
        f"{study['method']} What the source reports: {study['source']}.",
        rows,
        f"<p>{escape(study['ours'])}</p>",
    )


def _chart(plot: Plot, tints: Mapping[str, str], width: float, height: float) -> Chart:
    """Named categories become columns, and numbers become lines."""
    curves = plot["curves"]
    places = {x for points in curves.values() for x, _ in points}
    y = Axis(plot["y"], log="y" in plot["log"], zero=True)
    if any(isinstance(place, str) for place in places):
        groups = [Columns(name, _wrapped(points), tints[name]) for name, points in curves.items()]
        return column_chart(groups, plot["x"], y, width=width, height=height)
    log = "x" in plot["log"]
    ticks = None
    if log and len(places) <= _MOST_OWN_TICKS and min(places, default=0) >= 1:
        ticks = [(place, number_text(place)) for place in places]
    series = [Series(name, points, tints[name], "line+dots") for name, points in curves.items()]
    x = Axis(plot["x"], log=log, zero=True, ticks=ticks)
    return chart(series, x, y, width=width, height=height, marks=plot["marks"])


def _wrapped(points: Sequence[tuple[str, float]]) -> dict[str, float]:
    return {textwrap.fill(category, _CATEGORY_LETTERS): value for category, value in points}
