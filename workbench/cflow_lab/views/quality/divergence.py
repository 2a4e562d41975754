"""The view “This model”: how far the settings are from the original, beside all that were tried."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import ipywidgets as widgets

import cflow
from cflow.errors import require
from cflow_lab.drawing.answer import Answer, Row
from cflow_lab.drawing.charts import Axis, Chart, Series, chart
from cflow_lab.drawing.colours import BLUE, RED
from cflow_lab.drawing.markup import settings_row, settings_table, small
from cflow_lab.drawing.numbers import perplexity_text, speed_text
from cflow_lab.session.agenda import CANCELLED
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.jobs import Job
from cflow_lab.session.original import Original
from cflow_lab.session.questions import (
    LOGIT_SETTINGS,
    SCORING_CONTEXT,
    affordable_tokens,
    scoring_options,
)
from cflow_lab.session.results import question
from cflow_lab.session.shelf import Shelf
from cflow_lab.session.subject import Subject
from cflow_lab.session.texts import Corpus
from cflow_lab.views.quality.against_original import ComparingView
from cflow_lab.views.quality.kl import (
    KL_MEANING,
    divergence_cards,
    divergence_row,
    interval_text,
    kl_axis,
    kl_interval,
    kl_text,
    original_row,
)
from cflow_lab.views.quality.scoring import reference_model
from cflow_lab.widgets.assembly import button, show_if
from cflow_lab.widgets.text_choice import TextChoice

if TYPE_CHECKING:
    from cflow.measure.divergence import Divergence


_LENGTHS = [("a quick look", 1), ("four times as much", 4), ("the whole text", 0)]
_NOT_TIMED = "Time these settings, or press Start, to plot quality against speed."
_HEADER = ("tokens/s", "KL", "same token", "perplexity")


@question("Comparing with the original model", depends_on=LOGIT_SETTINGS)
def divergence(
    subject: Subject, job: Job, original: Original, as_stored: bool, text: Corpus, share: int
) -> Divergence:
    """The subject's distance from the original. A `share` of 1 reads as many tokens as the first
    screen does, and 0 reads the whole text."""
    assert subject.writer
    reference = reference_model(subject, original, as_stored)
    return cflow.divergence(
        subject.writer.model,
        reference,
        text.documents,
        context=reference.spec.context_within(SCORING_CONTEXT),
        max_tokens=affordable_tokens(reference, share) if share else None,
        progress=job,
        **scoring_options(subject),
    )


@question("Comparing an earlier setting with the original model")
def earlier_divergence(
    now: Subject, job: Job, shelf: Shelf, earlier: Earlier, *arguments: Any
) -> Divergence:
    """The divergence of settings that were tried while another view was in sight."""
    settings = earlier.configuration.settings
    names = "model", "quant", "expert_quant"
    is_open = all(getattr(settings, name) == getattr(now.settings, name) for name in names)
    if is_open and settings.model:  # the tiles that are in memory give the same logits
        tile = {name: getattr(now.settings, name) for name in ("tile_rows", "tile_columns")}
        settings = settings.replace(**tile)
    else:  # the workbench's own shelf would drop the weights that are being timed
        own, shelf = shelf.own, Shelf()
        shelf.own = own
    subject = shelf.subject(settings)
    require(
        subject.file_version == earlier.configuration.file_version,
        "An earlier setting cannot be measured any more, because its file has changed.",
    )
    return divergence.compute(subject, job, *arguments)


class Earlier:
    """A configuration as a question's argument, which has to be hashable."""

    def __init__(self, configuration: Configuration) -> None:
        self.configuration = configuration

    def __hash__(self) -> int:
        return hash(self.configuration.key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Earlier) and self.configuration.same_as(other.configuration)


class DivergenceView(ComparingView):
    _reading = (divergence, earlier_divergence)

    def _build(self) -> list[Any]:
        self._text = TextChoice(self._session, self._ask_anew)
        self._length = widgets.Dropdown(options=_LENGTHS, description="read")
        self._length.observe(lambda _: self._ask_anew(), "value")
        self._time = button("Time these settings", self._session.time_with_drawing_paused)
        row = widgets.HBox([self._length, self._rounding_switch(), self._time]).add_class("cf-row")
        answer = self._panel(self._answer, live=True)
        remarks = self._panel(self._remarks).add_class("cf-remark")
        return [self._text, row, remarks, self._panel(self._catch_up), answer]

    def begin_alone(self) -> None:
        self._session.time_with_drawing_paused()

    def _update_controls(self) -> None:
        super()._update_controls()
        self._text.update()
        show_if(self._time, not self._session.live.running)

    def _arguments(self) -> tuple[Any, ...]:
        text = self._session.texts.for_subject(self._subject)
        return self._original, self._as_stored(), text, self._length.value

    def _tried(self) -> dict[int, Configuration]:
        """The settings tried on this original, by number. The current ones are always among
        them."""
        now, original = self._subject.configuration, self._original
        tried = {**self._session.results.tried, now.key(): now}
        return {
            number: one
            for number, one in enumerate(tried.values(), 1)
            if self._original_of(one) == original and _is_random(one) == _is_random(now)
        }

    def _answer(self) -> Answer:
        session, now, arguments = self._session, self._subject.configuration, self._arguments()
        session.ask(divergence, *arguments)
        trials = []
        for number, one in self._tried().items():
            if result := session.results.get(divergence, one, *arguments):
                timed = None if one.drafts else session.results.speed(one)
                name, speed = one.label, timed.tokens_per_second if timed else None
                trials.append(Trial(number, name, speed, result, one.same_as(now), one.values))
        return divergence_answer(trials, self._original.name, arguments[2].name, self._basis())

    def _catch_up(self) -> str:
        """Measure, one by one, the settings that were timed while another view was in sight."""
        session, subject = self._session, self._subject
        if not subject.writer or not self._known_outline():
            return ""
        arguments, results, agenda = self._arguments(), session.results, session.agenda
        if not results.get(divergence, subject.configuration, *arguments):
            return ""
        statuses = []
        for one in self._tried().values():
            if results.speed(one) and not results.get(divergence, one, *arguments):
                given = (session.shelf, Earlier(one), *arguments)
                key = earlier_divergence.key(subject.configuration, *given)
                if key not in agenda.failures:
                    keep = partial(results.put, divergence.key(one, *arguments), one)
                    agenda.submit(earlier_divergence, subject, given, then=keep)
                statuses.append(self._status(key))
                if key in agenda.pending or agenda.failures[key].error == CANCELLED:
                    break
        return "".join(statuses)

    def _clicked(self, verb: str, argument: str) -> None:
        if verb == "go" and (chosen := self._tried().get(int(argument.partition(":")[0]))):
            self._session.restore(chosen.settings.replace(prompt=self._session.settings.prompt))


def _is_random(configuration: Configuration) -> bool:
    """Whether its speed is that of random weights, and its quality that of a stand-in."""
    return not configuration.settings.model and configuration.settings.size != "tiny"


class Trial(NamedTuple):
    """A setting that was tried."""

    number: int  # as in the view of the settings that were tried
    name: str
    tokens_per_second: float | None
    divergence: Divergence
    is_current: bool
    values: Row  # of all its settings


def divergence_answer(trials: Sequence[Trial], original: str, text_name: str, basis: str) -> Answer:
    """The view's answer. One of `trials` is the current one. `basis` says which two models were
    compared."""
    now = next(trial.divergence for trial in trials if trial.is_current)
    title = (
        f"These settings pick the original's next token {now.same_argmax:.1%} of the time, at a "
        f"KL of {kl_text(now.kl)}"
    )
    if now.kl == 0:
        title = f"These settings give exactly the predictions of {original}. Move a knob to compare"
    rows = [{"settings": "the original model", "tokens_per_second": None, **original_row(now)}]
    rows += [
        {"settings": one.name, "tokens_per_second": one.tokens_per_second}
        | {**divergence_row(one.divergence), **one.values}
        for one in trials
    ]
    table = settings_table(_HEADER, "".join(map(_table_row, reversed(trials))))
    timed = [trial for trial in trials if trial.tokens_per_second]
    return Answer(
        title,
        f"Measured on {now.tokens:,} tokens of {text_name}. {basis}",
        [_against_speed(timed)] if timed else [],
        f"{KL_MEANING} Both models read the same tokens, from the start of the text, and the KL is "
        "the mean over them. Its interval comes from how it varies along the text. A larger model "
        "reads fewer tokens for a quick look, so that it takes seconds. The plot has every timed "
        "setting of this model. Their speeds were not timed in turns, so a small gap between two "
        "may be noise. Click a point or a row to go back to its settings. The Overview's "
        "perplexity is that of a quick look at the bundled stories. Another text, or more of it, "
        "gives another figure.",
        [{**row, "text": text_name} for row in rows],
        table_html=table + ("" if timed else small(_NOT_TIMED)),
        lead_html=divergence_cards(
            now,
            interval_text(now),
            "the same next token",
            f"the original's is {perplexity_text(now.reference_perplexity)}",
        ),
    )


def _against_speed(trials: Sequence[Trial]) -> Chart:
    y, floor = kl_axis([trial.divergence.kl for trial in trials])
    speeds = [trial.tokens_per_second or 0 for trial in trials]
    points = [(x, max(one.divergence.kl, floor)) for x, one in zip(speeds, trials, strict=True)]
    results = [trial.divergence for trial in trials]
    dots = Series(
        "settings tried",
        points,
        BLUE,
        "dots",
        labels=[f"  {trial.number}" for trial in trials],
        hovers=list(map(_hover, trials)),
        intervals=[kl_interval(one.low, one.high, one.kl, floor) for one in results],
        clicks=[f"go:{trial.number}" for trial in trials],
    )
    here = [point for point, trial in zip(points, trials, strict=True) if trial.is_current]
    now = [_hover(trial) for trial in trials if trial.is_current]
    is_wide = max(speeds) > 20 * min(speeds)
    title = "tokens per second, each measured at its own time"
    series = [dots, Series("current settings", here, RED, "ring", hovers=now)]
    made = chart(series, Axis(title, log=is_wide, zero=not is_wide), y, height=215)
    made.data[0]["textposition"] = "middle right"  # above a dot is its interval
    return made


def _hover(trial: Trial) -> str:
    result, speed = trial.divergence, speed_text(trial.tokens_per_second or 0)
    kl = f"KL {kl_text(result.kl)} nats ({interval_text(result)})"
    return f"{trial.number}. {trial.name}\n{speed} tokens/s\n{kl}"


def _table_row(trial: Trial) -> str:
    result = trial.divergence
    figures = (
        speed_text(trial.tokens_per_second) if trial.tokens_per_second else "–",
        kl_text(result.kl),
        f"{result.same_argmax:.1%}",
        perplexity_text(result.perplexity),
    )
    return settings_row(trial.number, trial.name, figures, is_current=trial.is_current)
