"""The views of three related designs. Each of their claims has a verdict, curves and figures."""

import textwrap
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import ipywidgets as widgets

import cflow
from cflow.errors import check_int, require
from cflow.studies.scorecard import (
    ALWAYS_RECORDED,
    PREDICTED,
    Claim,
    Plot,
    figures_in_words,
    recorded_scorecard,
)
from cflow_lab.drawing.answer import Answer, SideBySide
from cflow_lab.drawing.bars import Columns, column_chart
from cflow_lab.drawing.charts import PAGE_WIDTH, Axis, Chart, Series, chart
from cflow_lab.drawing.colours import BLUE, GREEN, ORANGE, PURPLE, RED, SKY
from cflow_lab.drawing.markup import escape
from cflow_lab.drawing.numbers import number_text
from cflow_lab.session.jobs import Job
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.views.claims.scorecard import verdict_sentence
from cflow_lab.widgets.assembly import button, close_children
from cflow_lab.widgets.view import View

_MOST_OWN_TICKS = 8
_CATEGORY_LETTERS = 12  # in a line. Longer names would be slanted


@question("Measuring", depends_on=(), timing="paused")
def _short_test(_: Subject, job: Job, number: int) -> Claim:
    (claim,) = cflow.claims(quick=True, rows=[number], progress=job).claims
    require(claim.figures, claim.method)  # without figures, the method gives the cause
    return claim


class DesignView(View):
    """The claims of one design. A recorded run stays on screen until a run here has finished."""

    _numbers: range

    def _build(self) -> list[Any]:
        parts: list[Any] = []
        for number in self._numbers:
            parts.append(self._panel(partial(self._claim_answer, number)))
            if number not in ALWAYS_RECORDED:
                test = partial(self._session.run, _short_test, number)
                progress = self._panel(partial(self._progress, number))
                parts.append(widgets.HBox([button("Run a short version here", test), progress]))
        return parts

    def narrow_to(self, number: int) -> None:
        number = check_int("claim", number, self._numbers[0], self._numbers[-1])
        for child in self.children:
            close_children(child)
            child.close()
        self._numbers, self._panels = range(number, number + 1), []
        self.children = self._build()

    def _claim_answer(self, number: int) -> Answer:
        if tested := self._session.results.get(_short_test, self._subject.configuration, number):
            return claim_answer(tested, "Measured just now")
        return claim_answer(recorded_scorecard().claims[number - 1], "Recorded")

    def _progress(self, number: int) -> str:
        return self._status(_short_test.key(self._subject.configuration, number))


class SiliconView(DesignView):
    _numbers = range(10, 13)


class ResidentView(DesignView):
    _numbers = range(13, 16)


class HactView(DesignView):
    _numbers = range(16, 20)


def claim_answer(claim: Claim, origin: str) -> Answer:
    """One claim with its charts. `origin` begins the caption: "Recorded", for example."""
    plots = claim.plots
    names = dict.fromkeys(name for plot in plots for name in plot.curves)
    tints = dict(zip(names, cycle((BLUE, ORANGE, GREEN, PURPLE, RED, SKY))))
    pairs = [plots[first : first + 2] for first in range(0, len(plots), 2)]
    height = 240 if len(pairs) == 1 else 180  # so that a study fits a laptop's screen
    pictures = []
    for pair in pairs:
        width = PAGE_WIDTH / len(pair)
        pictures.append(SideBySide([_chart(plot, tints, width, height) for plot in pair]))
    caption = f"{origin} on {claim.cpu}."
    if claim.basis == PREDICTED:
        caption += " The figures are predicted."
    rows = [
        {"curve": name, "x_axis": plot.x, "x": x, "y_axis": plot.y, "y": y}
        for plot in plots
        for name, points in plot.curves.items()
        for x, y in points
    ]
    judged, others = figures_in_words(claim)
    return Answer(
        verdict_sentence(claim),
        caption,
        pictures,
        f"{claim.method} What the source reports: {claim.paper}.",
        rows,
        f"<p>{escape('. '.join(judged + others))}.</p>",
    )


def _chart(plot: Plot, tints: Mapping[str, str], width: float, height: float) -> Chart:
    """The chart of a plot. Named categories become columns, and numbers become lines."""
    curves = plot.curves
    places = {x for points in curves.values() for x, _ in points}
    y = Axis(plot.y, log="y" in plot.log, zero=True)
    if any(isinstance(place, str) for place in places):
        groups = [Columns(name, _wrapped(points), tints[name]) for name, points in curves.items()]
        return column_chart(groups, plot.x, y, width=width, height=height)
    log = "x" in plot.log
    ticks = None
    if log and len(places) <= _MOST_OWN_TICKS and min(places, default=0) >= 1:
        ticks = [(place, number_text(place)) for place in places]
    series = [Series(name, points, tints[name], "line+dots") for name, points in curves.items()]
    x = Axis(plot.x, log=log, zero=True, ticks=ticks)
    return chart(series, x, y, width=width, height=height, marks=plot.marks)


def _wrapped(points: Sequence[tuple[str, float]]) -> dict[str, float]:
    return {textwrap.fill(category, _CATEGORY_LETTERS): value for category, value in points}
