"""The views that measure the model that is loaded against its original."""

from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from cflow.errors import require
from cflow.host.limits import total_bytes
from cflow.model.hyperparameters import per_layer
from cflow.model.spec import ModelSpec
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.colours import colour
from cflow_lab.drawing.markup import heading
from cflow_lab.session.agenda import CANCELLED
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.original import Original, Outline
from cflow_lab.session.results import Question
from cflow_lab.views.quality import scoring as asked
from cflow_lab.views.quality.divergence_figure import Trial, divergence_answer
from cflow_lab.views.quality.layers_figure import sensitivity_answer
from cflow_lab.views.quality.next_token_figure import next_token_answer
from cflow_lab.views.quality.repair import repair
from cflow_lab.views.results.tab import time_current_settings
from cflow_lab.widgets.frame import button, show_if
from cflow_lab.widgets.panel import Content
from cflow_lab.widgets.text_choice import TextChoice
from cflow_lab.widgets.view import View

_PYTHON_BYTES = 500e6  # Jupyter, the compiler and the logits, beside the weights
_INSTANT_PARAMETERS = 1e7  # a smaller model's layers are measured without a click
_LENGTHS = [("a quick look", 1), ("four times as much", 4), ("the whole text", 0)]


class OriginalView(View):
    """What the views share: which model is the original, and how to say so."""

    _reading: tuple[Question[Any], ...] = ()  # their work is given up when a control moves

    def _original_of(self, configuration: Configuration) -> Original:
        """A repair that was made here is still compared with the model that it was made from."""
        for _, made in self._session.results.newest(repair):
            if str(made.path) == configuration.settings.model:
                return made.original
        return Original.of(configuration, self._session.shelf)

    @property
    def _original(self) -> Original:
        require(
            self._subject.writer,
            "There is no quality to measure: no trained model has this wiring, or the model has "
            "random weights or no tokenizer. Choose the size tiny, or open a trained model.",
        )
        return self._original_of(self._subject.configuration)

    def _outline(self) -> Outline:
        return self._session.ask(asked.outline, self._original)

    def _known_outline(self) -> Outline | None:
        return self._session.peek(asked.outline, self._original) if self._subject.writer else None

    def _ask_anew(self) -> None:
        with self._session.lock:
            for question in self._reading:
                self._session.agenda.forget(question)
            self.redraw()

    def _stand_in(self) -> str:
        subject = self._subject
        if subject.writer and subject.writer.model is not subject.model:
            return "This size has random weights, so the small trained model stands in. "
        return ""

    def _original_name(self) -> str:
        name = self._outline().spec.name
        return name if self._subject.settings.model else f"the shipped checkpoint “{name}”"


class _ComparingView(OriginalView):
    """It can count the rounding of the weights as a change, if a second copy fits in memory."""

    def _rounding_switch(self) -> Any:
        self._rounding = widgets.Checkbox(
            True, description=asked.COUNT_ROUNDING, indent=False, layout={"width": "auto"}
        ).add_class("cf-count-rounding")
        self._rounding.observe(lambda _: self._ask_anew(), "value")
        return self._rounding

    def _update_controls(self) -> None:
        outline = self._known_outline()
        self._rounding.disabled = not outline or bool(self._no_room(outline))

    def _no_room(self, outline: Outline) -> str:
        """Why the original cannot run as it is stored, or "" if it can."""
        assert self._subject.writer
        model = self._subject.writer.model
        if model.quant == outline.quant:
            return ""
        ours, room = model.layout().size_bytes, total_bytes()
        if outline.size_bytes + ours + _PYTHON_BYTES <= room:
            return ""
        return (
            f"Two copies do not fit: the original takes {outline.size_bytes / 1e9:.1f} GB in "
            f"{outline.quant}, this one takes {ours / 1e9:.1f} GB, and there are {room / 1e9:.1f} "
            "GB. So both sides use the rounded weights, and what the rounding costs is left out."
        )

    def _as_stored(self) -> bool:
        return bool(self._rounding.value) and not self._no_room(self._outline())

    def _basis(self) -> str:
        writer, outline = self._subject.writer, self._outline()
        assert writer
        how = f"in {outline.quant}" if self._as_stored() else "rounded alike"
        return f"{self._stand_in()}The original is {self._original_name()}, {how}."

    def _remarks(self) -> Content:
        """They are an answer without numbers, so that a report carries them too."""
        writer, outline = self._subject.writer, self._known_outline()
        if not writer or not outline:
            return ""
        remark = self._no_room(outline)
        if writer.checkpoint not in ("", self._original.source):
            remark = (
                f"These settings run another checkpoint, {writer.checkpoint}, which was trained "
                "separately. So the KL also counts how any two training runs differ, and "
                "perplexity is the fairer figure."
            )
        return Answer("", remark) if remark else ""


class DivergenceView(_ComparingView):
    _reading = (asked.divergence, asked.earlier_divergence)

    def _build(self) -> list[Any]:
        self._text = TextChoice(self._session, self._ask_anew)
        self._length = widgets.Dropdown(options=_LENGTHS, description="read")
        self._length.observe(lambda _: self._ask_anew(), "value")
        self._time = button("Time these settings", partial(time_current_settings, self._session))
        row = widgets.HBox([self._length, self._rounding_switch(), self._time]).add_class("cf-row")
        answer = self._panel(self._answer, live=True).add_class("cf-divergence")
        remarks = self._panel(self._remarks).add_class("cf-remark")
        return [self._text, row, remarks, self._panel(self._catch_up), answer]

    def begin_alone(self) -> None:
        time_current_settings(self._session)

    def _update_controls(self) -> None:
        super()._update_controls()
        self._text.update()
        show_if(self._time, not self._session.live.running)

    def _arguments(self) -> tuple[Any, ...]:
        text = self._session.texts.for_subject(self._subject)
        return self._original, self._as_stored(), text, self._length.value

    def _tried(self) -> dict[int, Configuration]:
        """Those of this original, by their numbers. The current settings are always among them."""
        now, original = self._subject.configuration, self._original
        tried = {**self._session.results.tried, now.key(): now}
        return {
            number: one
            for number, one in enumerate(tried.values(), 1)
            if self._original_of(one) == original and _is_random(one) == _is_random(now)
        }

    def _answer(self) -> Answer:
        session, now, arguments = self._session, self._subject.configuration, self._arguments()
        session.ask(asked.divergence, *arguments)
        tried, trials = self._tried(), []
        first = next(iter(tried.values()))
        for number, one in tried.items():
            if result := session.results.get(asked.divergence, one, *arguments):
                timed = None if one.drafts else session.results.speed(one)
                name, speed = _name(one, first), timed.tokens_per_second if timed else None
                trials.append(Trial(number, name, speed, result, one.same_as(now), one.values))
        return divergence_answer(trials, arguments[2].name, self._basis())

    def _catch_up(self) -> str:
        """Settings that were timed while another view was in sight are measured one by one."""
        session, subject = self._session, self._subject
        if not subject.writer or not self._known_outline():
            return ""
        arguments, results, agenda = self._arguments(), session.results, session.agenda
        if not results.get(asked.divergence, subject.configuration, *arguments):
            return ""
        statuses = []
        for one in self._tried().values():
            if results.speed(one) and not results.get(asked.divergence, one, *arguments):
                given = (session.shelf, asked.Earlier(one), *arguments)
                key = asked.earlier_divergence.key(subject.configuration, *given)
                if key not in agenda.failures:
                    keep = partial(results.put, asked.divergence.key(one, *arguments), one)
                    agenda.submit(asked.earlier_divergence, subject, given, then=keep)
                statuses.append(self._status(key))
                if key in agenda.pending or agenda.failures[key].message == CANCELLED:
                    break
        return "".join(statuses)

    def _clicked(self, verb: str, argument: str) -> None:
        if verb == "go" and (chosen := self._tried().get(int(argument.partition(":")[0]))):
            self._session.restore(chosen.settings.replace(prompt=self._session.settings.prompt))


def _is_random(configuration: Configuration) -> bool:
    """Whether its speed is that of random weights, and its quality that of a stand-in."""
    return not configuration.settings.model and configuration.settings.size != "tiny"


def _name(configuration: Configuration, first: Configuration) -> str:
    """By what has changed since the first. A file goes by its name, without its folder."""
    name = configuration.changes(first) or f"as first tried: {configuration.name}"
    model = configuration.settings.model
    return name.replace(model, Path(model).name) if Path(model).is_absolute() else name


class NextTokenView(_ComparingView):
    _reading = (asked.next_token,)

    def _build(self) -> list[Any]:
        remarks = self._panel(self._remarks).add_class("cf-remark")
        return [self._panel(self._answer), remarks, self._rounding_switch()]

    def _answer(self) -> Answer:
        result = self._session.ask(asked.next_token, self._original, self._as_stored())
        chat = "The prompt is in the chat template. " if self._subject.is_chat else ""
        return next_token_answer(result, self._subject.settings.prompt, chat + self._basis())


def _changes(spec: ModelSpec) -> dict[str, tuple[asked.Change, str]]:
    """What can be done to one layer: its words -> its keywords, and the kind of block it hits."""
    dense, expert, top_k = (
        max(per_layer(spec, knob)) for knob in ("dense_delay", "expert_delay", "top_k")
    )
    changes: dict[str, tuple[asked.Change, str]] = {}
    if spec.graph.has("dense"):
        changes[f"δd = {dense + 1}"] = (("dense_delay", dense + 1),), "dense"
    if spec.graph.has("experts"):
        changes[f"δe = {expert + 1}"] = (("expert_delay", expert + 1),), "experts"
        if top_k > 1:
            changes[f"top-{top_k // 2}"] = (("top_k", top_k // 2),), "experts"
    return changes | {"being left out": ((("skip_layers", True),), "measured")}


class SensitivityView(OriginalView):
    _reading = (asked.sensitivity,)

    def _build(self) -> list[Any]:
        self._text = TextChoice(self._session, self._ask_anew)
        self._change = widgets.Dropdown(description="change")
        self._change.observe(lambda _: self._ask_anew(), "value")
        self._measure = button("Measure each layer", self._run, button_style="primary")
        row = widgets.HBox([self._change, self._measure]).add_class("cf-row")
        return [self._text, row, self._panel(self._answer)]

    def _update_controls(self) -> None:
        self._text.update()
        outline = self._known_outline()
        self._measure.disabled = self._change.disabled = not outline
        show_if(self._measure, outline and not self._starts_itself(outline))
        if outline and (names := tuple(_changes(outline.spec))) != self._change.options:
            self._change.options = names
            self._change.index = 0

    def _starts_itself(self, outline: Outline) -> bool:
        return self._alone or outline.spec.parameters < _INSTANT_PARAMETERS

    def _chosen(self) -> tuple[str, asked.Change, str]:
        """While the list is being filled, its value may still be another model's."""
        changes = _changes(self._outline().spec)
        words = self._change.value if self._change.value in changes else next(iter(changes))
        return words, *changes[words]

    def _run(self) -> None:
        with self._session.lock:
            if self._session.subject and self._known_outline():
                text = self._session.texts.for_subject(self._subject)
                self._session.run(asked.sensitivity, self._original, self._chosen()[1], text)

    def _answer(self) -> Content:
        outline, (words, change, kind) = self._outline(), self._chosen()
        text = self._session.texts.for_subject(self._subject)
        ask = self._session.ask if self._starts_itself(outline) else self._on_request
        rows = ask(asked.sensitivity, self._original, change, text)
        if rows is None:
            return heading(
                f"Which layers suffer least from {words}?",
                f"The model reads the text once for each of its {outline.spec.layers} layers, "
                "with only that layer changed. On one core this takes a minute or two.",
            )
        basis = f"{self._stand_in()}Each change is made to {self._original_name()}, rounded alike."
        return sensitivity_answer(rows, words, colour(kind), text.name, basis)
