"""The settings that were tried, a fair race between two of them, and ways to take them away."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import ipywidgets as widgets

from cflow.errors import CflowError, require
from cflow.measure.compare import compare_at, compare_runs
from cflow.measure.ratios import FASTER, SLOWER, change, paired_ratio, take_turns
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.dag import dag, dag_answer
from cflow_lab.drawing.export import svg_file
from cflow_lab.drawing.markup import escape, heading, notice, small, table
from cflow_lab.drawing.numbers import speed_text
from cflow_lab.session import questions
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.live.decoder import paused_speed
from cflow_lab.session.live.timers import expert_use, timer_for
from cflow_lab.session.live.writing import WritingTimer, engine_for_writing
from cflow_lab.session.program import program
from cflow_lab.session.results import IN_TURNS, Timing, question
from cflow_lab.session.session import Session
from cflow_lab.session.settings import DECLARATIONS
from cflow_lab.session.subject import Subject
from cflow_lab.session.worker import Job
from cflow_lab.spreadsheet import as_csv
from cflow_lab.views.results.demo import DemoView
from cflow_lab.views.results.tried_figure import settings_name, tried_answer
from cflow_lab.widgets.download import Download
from cflow_lab.widgets.frame import button
from cflow_lab.widgets.panel import Content
from cflow_lab.widgets.tab import Tab
from cflow_lab.widgets.versions import take_uploads
from cflow_lab.widgets.view import View

_COMPARE_SECONDS = 4.0
_TEXTS = 4  # that each side writes, where one of them drafts
_CACHED_TURN_SECONDS = 0.1  # longer than other turns, so that hits and misses average out
COLUMNS = [
    *DECLARATIONS,
    *("tokens_per_second", "method", "l1_misses", "perplexity", "predicted_tokens_per_second"),
    *("baseline_row", "ratio", "ratio_low", "ratio_high"),
    *("weight_bytes", "kv_cache_bytes", "path_bytes", "storage_mode", "cpu"),
    *("expert_cache_bytes", "expert_hit_rate", "timed_tokens"),
    *("tokens_per_step", "accepted_share"),
]


def result_rows(session: Session) -> list[dict[str, Any]]:
    """A setting that does not apply is None. `baseline_row` counts from 0."""
    results = session.results
    numbers = {id(timing): number for number, timing in enumerate(results.timings)}
    rows = []
    for timing in results.timings:
        of, ratio = timing.configuration, timing.ratio
        scores = questions.scores(results, of)
        predicted = results.get(questions.predicted_speed, of)  # it is for plain decoding
        tokens = "text" if timing.experts and timing.experts.on_text else "random"
        row = of.values | {
            "tokens_per_second": timing.tokens_per_second,
            "method": timing.method,
            "l1_misses": scores.misses and scores.misses.l1,
            "perplexity": scores.quality and scores.quality.perplexity,
            "predicted_tokens_per_second": None if of.drafts else predicted,
            "baseline_row": numbers.get(id(timing.baseline)),
            "ratio": ratio and ratio.value,
            "ratio_low": ratio and ratio.low,
            "ratio_high": ratio and ratio.high,
            "weight_bytes": of.weight_bytes,
            "kv_cache_bytes": of.kv_cache_bytes,
            "path_bytes": of.path_bytes,
            "expert_cache_bytes": of.expert_cache_bytes,
            "expert_hit_rate": timing.experts and timing.experts.cached,
            "timed_tokens": "written" if timing.on_own_text else tokens,
            "tokens_per_step": timing.drafting.tokens_per_step if timing.drafting else 1.0,
            "accepted_share": timing.drafting and timing.drafting.accepted,
            "storage_mode": timing.storage_mode,
            "cpu": results.cpu,
        }
        rows.append(row)
    return rows


def time_current_settings(session: Session) -> None:
    with session.lock:
        if session.subject:
            keep = partial(session.results.put_speed, session.subject.configuration)
            session.run(paused_speed, then=keep)


def _csv_button(session: Session) -> Download:
    def content() -> str:
        with session.lock:
            return as_csv(result_rows(session), COLUMNS)

    return Download("Download every timing as CSV", "results.csv", content)


class TriedView(View):
    def _build(self) -> list[Any]:
        again = button("Time with drawing paused", lambda: time_current_settings(self._session))
        timing = self._panel(lambda: self._status(paused_speed.key(self._subject.configuration)))
        buttons = widgets.HBox([again, _csv_button(self._session)])
        return [buttons, timing, self._panel(self._answer, live=True).add_class("cf-results")]

    def _answer(self) -> Answer:
        session, now = self._session, self._subject.configuration
        every = (questions.scores(session.results, c) for c in session.results.tried.values())
        return tried_answer(dict(enumerate(every, 1)), now, session.history.opening or now)

    def _clicked(self, verb: str, argument: str) -> None:
        if verb == "go":
            chosen = list(self._session.results.tried.values())[int(argument.partition(":")[0]) - 1]
            # A speed with drafting belongs to its prompt. Any other leaves the prompt as it is.
            prompt = (chosen.settings if chosen.drafts else self._session.settings).prompt
            self._session.restore(chosen.settings.replace(prompt=prompt))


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
            first, second = (partial(timer.speed, _CACHED_TURN_SECONDS) for timer in (old, new))
            result = compare_runs(first, second, _COMPARE_SECONDS, job)
            old_use, new_use = expert_use(old), expert_use(new)
        else:
            result = compare_at(a, b, positions, seconds=_COMPARE_SECONDS, progress=job)
        speed = result.a_tokens_per_second
        baseline = Timing(pinned.configuration, speed, IN_TURNS, a.storage_mode, experts=old_use)
        speed, ratio = result.b_tokens_per_second, result.ratio
        return Timing(
            subject.configuration, speed, IN_TURNS, b.storage_mode, baseline, ratio, new_use
        )


def _writing_in_turns(pinned: Subject, subject: Subject, job: Job) -> Timing:
    """If one side drafts, both write their text, so that both pay for sampling and context."""
    require(
        pinned.writes_itself and subject.writes_itself,
        "Drafting is timed on a model's own text, and one of these models writes none.",
    )
    with engine_for_writing(pinned, job) as a, engine_for_writing(subject, job) as b:
        old, new = WritingTimer(pinned, a, job), WritingTimer(subject, b, job)
        old_speeds, new_speeds = take_turns([old.whole_text_speed, new.whole_text_speed], _TEXTS)
        timing = partial(Timing, method=IN_TURNS, on_own_text=True)
        speed, mode = median(old_speeds), a.storage_mode
        baseline = timing(pinned.configuration, speed, storage_mode=mode, drafting=old.drafting)
        return timing(
            subject.configuration,
            median(new_speeds),
            storage_mode=b.storage_mode,
            baseline=baseline,
            ratio=paired_ratio(new_speeds, old_speeds),
            drafting=new.drafting,
        )


class CompareView(View):
    def _build(self) -> list[Any]:
        self._pin = _Pin(None)
        self._compare = button("Compare with the pinned settings", self._run)
        buttons = widgets.HBox([button("Pin these settings", self._set_pin), self._compare])
        panels = [self._panel(draw) for draw in (self._what, self._answer, self._history)]
        return [buttons, *panels, _csv_button(self._session)]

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
            self._session.results.timings += [timing.baseline, timing]

        self._session.run(_comparison, self._pin, then=keep)

    def _name(self, configuration: Configuration) -> str:
        return settings_name(configuration, self._session.history.opening or configuration)

    def _what(self) -> str:
        if self._pin.subject is None:
            return heading(
                "Is one setting really faster than another?",
                "Live speeds drift. Here two settings take many short turns, so that noise falls "
                "on both alike. Pin one, move a knob, and compare.",
            )
        pinned = self._pin.subject.configuration
        changes = self._subject.configuration.changes(pinned, arrows=True) or "nothing"
        return f"<p>{escape(f'Pinned: {self._name(pinned)}. Changed since: {changes}.')}</p>"

    def _answer(self) -> Content:
        if self._pin.subject is None:
            return ""
        timing = self._on_request(_comparison, self._pin)
        if timing is None:
            return small("These settings have not been compared with the pinned ones.")
        assert timing.ratio and timing.baseline
        verdicts = {FASTER: "Faster", SLOWER: "Slower"}
        verdict = verdicts.get(change(timing.ratio), "No clear difference")
        speeds = (
            speed_text(one.tokens_per_second) + (" with drafting" if one.drafting else "")
            for one in (timing, timing.baseline)
        )
        return Answer(
            f"{verdict}: {timing.ratio} the pinned speed",
            "Measured with drawing paused: {} against {} tokens/s. ".format(*speeds)
            + "In brackets is the 95% interval.",
        )

    def _history(self) -> Content:
        rows = [
            (
                self._name(timing.baseline.configuration),
                timing.configuration.changes(timing.baseline.configuration, arrows=True) or "none",
                str(timing.ratio),
            )
            for timing in self._session.results.timings
            if timing.baseline
        ]
        html = table(["Pinned", "Changes", "Speed"], reversed(rows))
        return Answer("", "Every comparison so far:", table_html=html) if rows else ""


class ShareView(View):
    def _build(self) -> list[Any]:
        self._message = widgets.HTML()
        self._upload = widgets.FileUpload(accept=".json", description="Load settings")
        self._upload.observe(lambda _: self._uploaded(), "value")
        self._buttons = widgets.HBox(layout={"flex_flow": "row wrap"})
        return [self._buttons, self._message, self._panel(self._answer)]

    def connect(
        self, state: Callable[[], str], load: Callable[[Path], None], report: Callable[[], str]
    ) -> None:
        self._load = load
        self._buttons.children = [
            Download("Save settings", "state.json", state),
            self._upload,
            Download("Download a report", "report.html", report),
            Download("Download the DAG", "dag.svg", self._dag_file),
        ]

    def _answer(self) -> str:
        title = heading("This Python reproduces the current settings", "Click it to select it.")
        return f"{title}<pre>{escape(program(self._subject))}</pre>"

    def _dag_file(self) -> str:
        subject = self._subject
        picture = dag(subject.graph, subject.traffic.critical_path, spec=subject.spec)
        return svg_file([dag_answer(subject.spec, subject.traffic, picture, subject.node_bytes)])

    def _uploaded(self) -> None:
        for name, content in take_uploads(self._upload):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "state.json"
                path.write_bytes(content)
                try:
                    self._load(path)
                    self._message.value = small(f"Loaded {name}.")
                except CflowError as error:
                    self._message.value = notice(str(error).replace(str(path), name))


TAB = Tab(
    "Results",
    {
        "tried": ("Settings tried", TriedView),
        "compare": ("Compare two", CompareView),
        "share": ("Save and share", ShareView),
        "demo": ("Make a demo", DemoView),
    },
)
