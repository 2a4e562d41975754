"""Pin a setting, change a knob, compare."""

import csv
import io
from typing import Any

import ipywidgets as widgets

import cflow
from cflow.model.weights import Progress
from cflow_lab.decoder import setting_labels
from cflow_lab.figures.style import heading, small, table
from cflow_lab.shelf import Subject
from cflow_lab.views.base import Panel, View, button
from cflow_lab.widgets.download import Download

COLUMNS = (
    "pinned",
    "changed to",
    "pinned tok/s",
    "changed tok/s",
    "ratio",
    "95% low",
    "95% high",
    "predicted ratio",
    "verdict",
)


class CompareView(View):
    def _build(self) -> list[Any]:
        self._pinned: Subject | None = None
        self._rows: list[tuple[Any, ...]] = []
        self._what = widgets.HTML()
        self._compare = button("Compare with the pinned setting", self._run)
        self._panel = Panel()
        download = Download("Download as CSV", "comparisons.csv", lambda: as_csv(self._rows))
        return [
            widgets.HBox([button("Pin this setting", self._pin), self._compare, download]),
            self._what,
            self._panel,
        ]

    def _refresh(self, subject: Subject) -> None:
        self._compare.disabled = self._pinned is None
        if self._pinned is None:
            self._what.value = small("Pin a setting first. Then change a knob, and compare.")
        else:
            self._what.value = small(
                f"Pinned: {_name(self._pinned)}. Changed since: {_change(self._pinned, subject)}."
            )

    def _pin(self) -> None:
        self._pinned = self._current
        self._refresh(self._current)

    def _run(self) -> None:
        assert self._pinned
        subjects = self._pinned, self._current

        def job(progress: Progress) -> str:
            sides = [{"model": s.model, "progress": progress, **s.engine_options} for s in subjects]
            result = cflow.compare(sides[0], sides[1], progress=progress)
            before, after = (subject.predicted() for subject in subjects)
            verdict = {"a is faster": "slower", "b is faster": "faster"}.get(
                result.verdict, result.verdict
            )
            speeds = (result.a_tokens_per_second, result.b_tokens_per_second)
            ratio = result.ratio
            predicted = after.tokens_per_second / before.tokens_per_second
            self._rows.append(
                (
                    _name(subjects[0]),
                    _change(*subjects),
                    *speeds,
                    ratio.value,
                    ratio.low,
                    ratio.high,
                    predicted,
                    verdict,
                )
            )
            title = heading(
                f"{verdict.capitalize()}: {ratio} the pinned speed",
                "Measured in many short turns, with decoding and drawing paused.",
            )
            return title + table(COLUMNS, reversed(self._rows))

        self._panel.compute("Comparing", job, timed=True)


def as_csv(rows: list[tuple[Any, ...]]) -> str:
    """A spreadsheet would run a name that starts like a formula, so such a name gets a quote."""
    text = io.StringIO()
    safe = (
        [
            "'" + v if isinstance(v, str) and v.lstrip().startswith(("=", "+", "-", "@")) else v
            for v in row
        ]
        for row in rows
    )
    csv.writer(text).writerows([COLUMNS, *safe])
    return "\ufeff" + text.getvalue()  # the mark tells Excel that δ is UTF-8


def _name(subject: Subject) -> str:
    return ", ".join(filter(None, setting_labels(subject).values()))


def _change(before: Subject, after: Subject) -> str:
    old = setting_labels(before)
    return (
        ", ".join(
            label for name, label in setting_labels(after).items() if label and label != old[name]
        )
        or "nothing"
    )
