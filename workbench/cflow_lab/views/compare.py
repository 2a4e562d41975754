"""Pin a setting, change a knob, compare. Every run is kept as a row."""

import statistics
import time
from typing import Any

import ipywidgets as widgets

import cflow
from cflow.measure.compare import short_runner
from cflow.measure.ratios import change
from cflow.measure.this_machine import known_machine
from cflow.model.weights import Progress
from cflow.runtime.engine import Engine
from cflow_lab.figures.markup import heading, small, table
from cflow_lab.settings import WIRING_KNOBS
from cflow_lab.spreadsheet import as_csv
from cflow_lab.subject import Subject
from cflow_lab.views.base import View
from cflow_lab.views.panel import Panel, button
from cflow_lab.widgets.download import Download

Row = dict[str, Any]
_CONTEXT, _PIN_SECONDS = 64, 1.0
# The columns in sight. The CSV has every setting too.
_SHOWN = {
    "run": "run",
    "tokens_per_second": "tok/s",
    "predicted_tokens_per_second": "predicted",
    "pinned_tokens_per_second": "pinned, in turns",
    "ratio": "ratio",
    "ratio_low": "95% low",
    "ratio_high": "95% high",
    "verdict": "verdict",
}


class CompareView(View):
    def _build(self) -> list[Any]:
        self._pinned: Subject | None = None
        self._rows: list[Row] = []
        self._what = widgets.HTML()
        self._compare = button("Compare with the pinned setting", self._run)
        self._download = Download("Download as CSV", "runs.csv", lambda: as_csv(self._rows))
        self._download.layout.display = "none"
        self._panel = Panel()
        buttons = [button("Pin this setting", self._pin), self._compare, self._download]
        return [widgets.HBox(buttons), self._what, self._panel]

    def _refresh(self, subject: Subject) -> None:
        self._compare.disabled = self._pinned is None
        if self._pinned is None:
            self._what.value = small("Pin a setting first. Then change a knob, and compare.")
        else:
            changed = subject.changes_since(self._pinned.labels()) or "nothing"
            self._what.value = small(f"Pinned: {_name(self._pinned)}. Changed since: {changed}.")

    def _pin(self) -> None:
        subject = self._pinned = self._current
        self._refresh(subject)

        def job(progress: Progress) -> str:
            with subject.engine(_CONTEXT, progress) as engine:
                speed = _speed_alone(engine, progress)
            row = _row(f"pinned: {subject.labels()['model']}", subject, engine, speed)
            return self._add(row, f"The pinned setting runs at {speed:,.1f} tok/s")

        self._panel.compute("Timing", job, timed=True)

    def _run(self) -> None:
        pinned, subject = self._pinned, self._current
        assert pinned

        def job(progress: Progress) -> str:
            with pinned.engine(_CONTEXT, progress) as a, subject.engine(_CONTEXT, progress) as b:
                result = cflow.compare(a, b, progress=progress)
            expected = pinned.predicted().seconds / subject.predicted().seconds
            changed = subject.changes_since(pinned.labels()) or "the same"
            verdict = change(result.ratio)
            row = _row(changed, subject, b, result.b_tokens_per_second) | {
                "pinned_tokens_per_second": result.a_tokens_per_second,
                "ratio": result.ratio.value,
                "ratio_low": result.ratio.low,
                "ratio_high": result.ratio.high,
                "verdict": verdict,
            }
            answer = f"{verdict.capitalize()}: {result.ratio} the pinned speed"
            return self._add(row, f"{answer}; the cost model predicts {expected:.2f}×")

        self._panel.compute("Comparing", job, timed=True)

    def _add(self, row: Row, answer: str) -> str:
        self._rows.append(row)
        self._download.layout.display = None
        title = heading(answer, "Measured in many short turns, with decoding and drawing paused.")
        rows = ([row.get(column, "") for column in _SHOWN] for row in self._rows)
        return title + table(list(_SHOWN.values()), rows)


def _speed_alone(engine: Engine, progress: Progress) -> float:
    turn = short_runner(engine)
    speeds = [turn()]
    deadline = time.monotonic() + _PIN_SECONDS
    while time.monotonic() < deadline:
        progress(0, 1)
        speeds.append(turn())
    return statistics.median(speeds)


def _row(run: str, subject: Subject, engine: Engine, tokens_per_second: float) -> Row:
    labels, traffic = subject.labels(), subject.traffic
    predicted = subject.predicted().tokens_per_second if known_machine() else ""
    return {
        "run": run,
        **{name: labels[name] for name in ("model", "size", "tile", "quant", "schedule")},
        **{knob: getattr(subject.spec, knob) for knob in WIRING_KNOBS},
        "activations": subject.engine_options["activations"],
        "threads": engine.threads,
        "storage": subject.engine_options.get("storage", "ram"),
        "storage_mode": engine.storage_mode,
        "weights": subject.model.origin,
        "cpu": cflow.machine().name,
        "streamed_bytes": traffic.streamed_bytes,
        "path_bytes": traffic.path_bytes,
        "basis": "measured",
        "tokens_per_second": tokens_per_second,
        "predicted_tokens_per_second": predicted,
    }


def _name(subject: Subject) -> str:
    return ", ".join(filter(None, subject.labels().values()))
