"""Compare two: a fair race between the pinned settings and the current ones."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import ipywidgets as widgets

from cflow.errors import require
from cflow.measure.compare import Comparison, compare_at, compare_runs, comparison_of
from cflow.measure.ratios import FASTER, SLOWER, change, take_turns
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.markup import escape, heading, small, table
from cflow_lab.drawing.numbers import ratio_text, speed_text
from cflow_lab.session.jobs import Job
from cflow_lab.session.live.timers import expert_use, timer_for, turns_for
from cflow_lab.session.live.writing import WritingTimer, engine_for_writing
from cflow_lab.session.results import IN_TURNS, Timing, question
from cflow_lab.session.subject import Subject
from cflow_lab.views.results.rows import csv_button
from cflow_lab.widgets.assembly import button
from cflow_lab.widgets.panel import Content
from cflow_lab.widgets.view import View

_COMPARE_SECONDS = 4.0
_TEXTS = 4  # that each side writes, where one of them drafts


@dataclass(eq=False)
class _Pin:
    subject: Subject | None  # dropped with the pin, since it holds weights


@question("Comparing", timing="paused")
def _comparison(subject: Subject, job: Job, pin: _Pin) -> Timing:
    pinned = pin.subject
    assert pinned
    if pinned.draft or subject.draft:
        return _writing_in_turns(pinned, subject, job)
    positions = pinned.settings.position, subject.settings.position
    with pinned.engine(job) as a, subject.engine(job) as b:
        old_use = new_use = None
        if pinned.keeps_experts or subject.keeps_experts:
            old, new = timer_for(pinned, a, job), timer_for(subject, b, job)
            result = compare_runs(turns_for(old), turns_for(new), _COMPARE_SECONDS, job)
            old_use, new_use = expert_use(old), expert_use(new)
        else:
            result = compare_at(a, b, positions, seconds=_COMPARE_SECONDS, progress=job)
        return _timing(
            result,
            partial(Timing, pinned.configuration, storage_mode=a.storage_mode, experts=old_use),
            partial(Timing, subject.configuration, storage_mode=b.storage_mode, experts=new_use),
        )


def _writing_in_turns(pinned: Subject, subject: Subject, job: Job) -> Timing:
    """Compare two settings on their own text. If one side drafts, both write their text, so that
    both pay for sampling and context."""
    require(
        pinned.writes_itself and subject.writes_itself,
        "Drafting is timed on a model's own text, and one of these models writes none.",
    )
    with engine_for_writing(pinned, job) as a, engine_for_writing(subject, job) as b:
        old, new = WritingTimer(pinned, a, job), WritingTimer(subject, b, job)
        speeds = take_turns([old.whole_text_speed, new.whole_text_speed], _TEXTS)
        row = partial(Timing, on_own_text=True)
        return _timing(
            comparison_of(list(zip(*speeds, strict=True))),
            partial(row, pinned.configuration, storage_mode=a.storage_mode, drafting=old.drafting),
            partial(row, subject.configuration, storage_mode=b.storage_mode, drafting=new.drafting),
        )


def _timing(result: Comparison, pinned: partial[Timing], current: partial[Timing]) -> Timing:
    """The current settings' row, with the pinned ones' as its baseline. Each side's row lacks only
    what the comparison measured."""
    baseline, ratio = pinned(result.a_tokens_per_second, IN_TURNS), result.ratio
    speed = result.b_tokens_per_second
    return current(speed, IN_TURNS, baseline=baseline, ratio=ratio, outcome=change(ratio))


class CompareView(View):
    def _build(self) -> list[Any]:
        self._pin = _Pin(None)
        self._compare = button("Compare with the pinned settings", self._run)
        buttons = widgets.HBox([button("Pin these settings", self._set_pin), self._compare])
        panels = [self._panel(draw) for draw in (self._what, self._answer, self._history)]
        return [buttons, *panels, csv_button(self._session)]

    def close(self) -> None:
        if hasattr(self, "_pin"):
            self._pin.subject = None
        super().close()

    def _update_controls(self) -> None:
        self._compare.disabled = self._pin.subject is None
        self._compare.tooltip = "" if self._pin.subject else "Pin some settings first."

    def _set_pin(self) -> None:
        with self._session.lock:
            self._session.agenda.forget(_comparison)
            self._pin.subject = None
            self._pin = _Pin(self._session.subject)
            self.redraw()

    def _run(self) -> None:
        def keep(timing: Timing) -> None:
            assert timing.baseline
            for one in (timing.baseline, timing):
                self._session.results.timings.append(one)
                self._session.results.note_tried(one.configuration)

        self._session.run(_comparison, self._pin, then=keep)

    def _what(self) -> str:
        if self._pin.subject is None:
            return heading(
                "Is one setting really faster than another?",
                "Any two settings can take many short turns here, with drawing paused, so that "
                "noise falls on both alike. Pin one, move a knob, and compare.",
            )
        pinned = self._pin.subject.configuration
        changes = self._subject.configuration.changes(pinned, arrows=True) or "nothing"
        return f"<p>{escape(f'Pinned: {pinned.label}. Changed since: {changes}.')}</p>"

    def _answer(self) -> Content:
        if self._pin.subject is None:
            return ""
        timing = self._on_request(_comparison, self._pin)
        if timing is None:
            return small("These settings have not been compared with the pinned ones.")
        assert timing.ratio and timing.baseline
        verdicts = {FASTER: "Faster", SLOWER: "Slower"}
        verdict = verdicts.get(timing.outcome, "No clear difference")
        speeds = (
            speed_text(one.tokens_per_second) + (" with drafting" if one.drafting else "")
            for one in (timing, timing.baseline)
        )
        return Answer(
            f"{verdict}: {ratio_text(timing.ratio)} the pinned speed",
            "Measured with drawing paused: {} against {} tokens/s. ".format(*speeds)
            + "In brackets is the 95% interval.",
        )

    def _history(self) -> Content:
        rows = [
            (
                timing.baseline.configuration.label,
                timing.configuration.changes(timing.baseline.configuration, arrows=True) or "none",
                ratio_text(timing.ratio),
            )
            for timing in self._session.results.timings
            if timing.baseline and timing.ratio and timing.method == IN_TURNS
        ]
        html = table(["Pinned", "Changes", "Speed"], reversed(rows))
        return Answer("", "Every comparison so far:", table_html=html) if rows else ""
