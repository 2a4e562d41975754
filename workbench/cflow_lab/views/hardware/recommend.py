"""The view “What should I run?”: the front of speed against quality that `recommend` finds."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import ipywidgets as widgets

import cflow
from cflow.analysis.beliefs import range_text
from cflow.errors import CflowError, check_number
from cflow.host.units import parse_size, size_text
from cflow_lab.drawing.answer import Answer, Row
from cflow_lab.drawing.charts import Axis, Series, chart
from cflow_lab.drawing.colours import BLUE, RED
from cflow_lab.drawing.markup import escape, heading, settings_row, settings_table
from cflow_lab.drawing.numbers import speed_text
from cflow_lab.session.jobs import Job
from cflow_lab.session.results import question
from cflow_lab.session.rounding import STORED
from cflow_lab.session.settings import Settings
from cflow_lab.session.shelf import file_version
from cflow_lab.session.subject import Subject
from cflow_lab.session.texts import Corpus
from cflow_lab.session.wiring import WIRING_KNOBS
from cflow_lab.views.quality.kl import KL_AXIS, KL_MEANING, kl_interval, kl_text
from cflow_lab.widgets.assembly import button
from cflow_lab.widgets.compatibility import set_tooltip
from cflow_lab.widgets.panel import Content
from cflow_lab.widgets.text_choice import TextChoice
from cflow_lab.widgets.view import View

_LIMITS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
_TRAINED = "For a real model this takes a few minutes, and resumes if it was cancelled."
_RANDOM = (
    "These weights are random, so only a speed can be predicted. For a search, choose the scenario "
    "“a real mixture”, or another model, under More settings."
)
_METHOD = (
    "The search tries weight formats, top-k, the delays, the cache bias and lookahead. It scores "
    "each on a third of the text, and predicts its speed. The finalists are scored on the rest, "
    f"and timed. A point is shown if no other is both faster and better. {KL_MEANING}"
)


class _Request(NamedTuple):
    """All that a search depends on. No setting is among it, so its points stay when one opens."""

    source: str | cflow.ModelSpec
    file_version: int
    ram_bytes: int | None
    max_kl: float
    text: Corpus


@question("Searching for the fastest settings", depends_on=(), timing="live")
def recommendation(_: Subject, job: Job, asked: _Request) -> list[dict[str, Any]]:
    table = cflow.recommend(
        asked.source,
        ram_bytes=asked.ram_bytes,
        max_kl=asked.max_kl,
        text=asked.text.documents,
        progress=job,
    )
    return list(table.to_dict("records"))


class RecommendView(View):
    """The view of `cflow.recommend` for the open model. A click on a point opens its settings."""

    def _build(self) -> list[Any]:
        self._text = TextChoice(self._session, self.redraw)
        self._ram = widgets.Text(description="RAM", placeholder="what is free, or such as 8 GB")
        self._limit = widgets.Dropdown(options=_LIMITS, value=0.05, description="KL limit")
        set_tooltip(self._ram, "A budget for the whole process")
        set_tooltip(self._limit, KL_MEANING)
        self._ram.continuous_update = False
        self._redraw_on_change(self._ram, self._limit)
        search = button("Search", self._search, button_style="primary")
        row = widgets.HBox([self._ram, self._limit, search]).add_class("cf-row")
        return [self._text, row, self._panel(self._answer).add_class("cf-recommend")]

    def limit_to(self, ram_bytes: float | str | None = None, max_kl: float | None = None) -> None:
        """Set the view's controls from Python. What is None stays as it is."""
        if ram_bytes is not None:
            self._ram.value = f"{parse_size(ram_bytes, 'ram_bytes') / 1e6:.12g} MB"
        if max_kl is not None:
            self._limit.options = sorted({*_LIMITS, check_number("max_kl", max_kl, 0)})
            self._limit.value = max_kl

    def begin_alone(self) -> None:
        self._search()

    def _update_controls(self) -> None:
        self._text.update()

    def _request(self) -> _Request:
        subject, typed = self._subject, self._ram.value.strip()
        source = subject.model.source  # random weights have none
        if source and not subject.settings.model:  # a knob may have chosen another checkpoint
            source = subject.settings.preset
        return _Request(
            source or subject.own_spec,
            file_version(source) if source else 0,
            parse_size(typed, "The RAM") if typed else None,
            self._limit.value,
            self._session.texts.for_subject(subject),
        )

    def _search(self) -> None:
        with self._session.lock, suppress(CflowError):  # the panel says what is wrong with the RAM
            if self._session.subject:
                request = self._request()
                # End any search that is under way. It has saved what it found, and can resume.
                self._session.agenda.forget(recommendation)
                self._session.run(recommendation, request)

    def _answer(self) -> Content:
        rows = self._on_request(recommendation, self._request())
        if rows is None:
            advice = _RANDOM if self._subject.model.is_random else _TRAINED
            return heading(
                "Which settings run this model fastest on this computer?",
                f"Give a budget of RAM and a limit on the KL, and press Search. {advice}",
            )
        now = self._subject.settings
        return front_answer(rows, [self._settings_of(row) == now for row in rows])

    def _clicked(self, verb: str, argument: str) -> None:
        if verb == "go":
            results, now = self._session.results, self._subject.configuration
            if rows := results.get(recommendation, now, self._request()):
                row = rows[int(argument.partition(":")[0]) - 1]
                self._session.restore(self._settings_of(row))

    def _settings_of(self, row: Row) -> Settings:
        """The current settings, with the row's formats, knobs and storage in place of theirs."""
        options, subject = row["engine_options"], self._subject
        knobs = dict.fromkeys(WIRING_KNOBS) | {
            "quant": STORED,
            "expert_quant": Settings().expert_quant,
        }
        # The budget is for a process of its own, so the workbench takes the cache that it led to.
        on_disk = "storage" in options
        storage = {
            "ram_bytes": 0,
            "storage": "disk" if on_disk else "ram",
            "disk_gb_per_second": 0.0,
            "expert_cache": row["cached_share"] if on_disk else 0.0,
            "lookahead": options.get("lookahead", 0),
        }
        if isinstance(source := self._request().source, str):
            knobs["model"] = source  # for a preset, a delay would choose another checkpoint
        return subject.settings.replace(**knobs | row["load_options"] | storage)


def front_answer(rows: Sequence[Row], are_open: Sequence[bool]) -> Answer:
    """The view's answer, for the rows of `cflow.recommend`."""
    best, is_measured = rows[0], not math.isnan(rows[0]["kl"])
    lines = (
        settings_row(number, _name(row), _figures(row), is_current=is_open)
        for number, (row, is_open) in enumerate(zip(rows, are_open, strict=True), 1)
    )
    shown = rows[are_open.index(True)] if any(are_open) else best
    table = settings_table(("tokens/s", "KL", "RAM"), "".join(lines))
    for name in ("call", "command"):  # JupyterLab would break a line within a word
        table += f'<pre style="word-break:normal">{escape(shown[name])}</pre>'
    if not is_measured:
        title = f"About {_figures(best)[0]} tokens/s is predicted, and the quality is unknown"
        return Answer(title, best["basis"], rows=rows, table_html=table)
    points = [(row["tokens_per_second"], row["kl"]) for row in rows]
    numbers = range(1, len(rows) + 1)
    hovers = ["{}\n{} tokens/s, KL {}, {}".format(_name(row), *_figures(row)) for row in rows]
    dots = Series(
        "the front",
        points,
        BLUE,
        "line+dots",
        labels=[f"\N{EM SPACE}\N{EM SPACE}{number}" for number in numbers],  # beside the interval
        hovers=hovers,
        clicks=[f"go:{number}" for number in numbers],
        intervals=[kl_interval(row["kl_low"], row["kl_high"], row["kl"], 0) for row in rows],
    )
    series = [dots]
    if any(are_open):
        at = are_open.index(True)
        series.append(Series("current settings", [points[at]], RED, "ring", hovers=[hovers[at]]))
    speed, kl = speed_text(best["tokens_per_second"]), kl_text(best["kl"])
    caption = f"Measured. The KL is from {best['reference']}. Click a point or a row to open it."
    if len(rows) > 1 and rows[1]["fastest"] >= best["slowest"]:
        caption += " The speeds of 1 and 2 are too close to tell apart."
    return Answer(
        f"The fastest setting within the limits gives {speed} tokens/s, at a KL of {kl}",
        caption,
        [chart(series, Axis("tokens/s", zero=True), Axis(KL_AXIS, zero=True), height=200)],
        f"{_METHOD} {best['basis']}",
        rows,
        table_html=table,
    )


def _name(row: Row) -> str:
    words = [f"{name}={value}" for name, value in row["load_options"].items()] or ["as stored"]
    place = "experts on disk" if "storage" in row["engine_options"] else "all in RAM"
    return ", ".join([*words, place])


def _figures(row: Row) -> tuple[str, str, str]:
    """The row's range of speeds, its KL and its RAM, in words."""
    speeds = range_text((row["slowest"], row["fastest"]), speed_text)
    kl = "unknown" if math.isnan(row["kl"]) else kl_text(row["kl"])
    return speeds, kl, size_text(row["resident_bytes"])
