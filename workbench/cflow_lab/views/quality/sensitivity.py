"""The view “Layers”: which layers suffer least when one alone is changed."""

from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets

import cflow
from cflow import ModelSpec
from cflow.model.hyperparameters import per_layer
from cflow_lab.drawing.answer import Answer, Row
from cflow_lab.drawing.charts import Axis, Series, chart
from cflow_lab.drawing.colours import RED, colour
from cflow_lab.drawing.markup import heading
from cflow_lab.session.jobs import Job
from cflow_lab.session.layers import named_layers
from cflow_lab.session.original import Original, Outline
from cflow_lab.session.questions import SCORING_CONTEXT, scoring_options
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.session.texts import Corpus
from cflow_lab.views.quality.against_original import OriginalView
from cflow_lab.views.quality.kl import KL_MEANING, kl_axis, kl_interval, kl_text
from cflow_lab.views.quality.scoring import ORIGINAL_SETTINGS, tokens_to_score
from cflow_lab.widgets.assembly import button, show_if
from cflow_lab.widgets.panel import Content
from cflow_lab.widgets.text_choice import TextChoice

_INSTANT_PARAMETERS = 1e7  # a smaller model's layers are measured without a click
_NAMED = 3  # layers in the title

LayerChange = tuple[tuple[str, Any], ...]  # keywords of `cflow.sensitivity`


@question("Changing one layer at a time", depends_on=ORIGINAL_SETTINGS)
def sensitivity(
    subject: Subject, job: Job, original: Original, change: LayerChange, text: Corpus
) -> list[dict[str, Any]]:
    model = original.rounded_like(subject)
    table = cflow.sensitivity(
        model,
        text.documents,
        context=model.spec.context_within(SCORING_CONTEXT),
        max_tokens=tokens_to_score(model, 0.5),
        progress=job,
        **dict(change),
        **scoring_options(subject),
    )
    return list(table.to_dict("records"))


def _changes(spec: ModelSpec) -> dict[str, tuple[LayerChange, str]]:
    """What can be done to one layer: its words -> its keywords, and the kind of block it hits."""
    dense, expert, top_k = (
        max(per_layer(spec, knob)) for knob in ("dense_delay", "expert_delay", "top_k")
    )
    changes: dict[str, tuple[LayerChange, str]] = {}
    if "dense_delay" in spec.graph.knobs:
        changes[f"δd = {dense + 1}"] = (("dense_delay", dense + 1),), "dense"
    if spec.graph.has_experts:
        changes[f"δe = {expert + 1}"] = (("expert_delay", expert + 1),), "experts"
        if top_k > 1:
            changes[f"top-{top_k // 2}"] = (("top_k", top_k // 2),), "experts"
    return changes | {"being left out": ((("skip_layers", True),), "measured")}


class SensitivityView(OriginalView):
    _reading = (sensitivity,)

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

    def _chosen(self) -> tuple[str, LayerChange, str]:
        """The chosen change: its words, its keywords and its kind of block. While the list is being
        filled, its value may still be another model's."""
        changes = _changes(self._outline().spec)
        words = self._change.value if self._change.value in changes else next(iter(changes))
        return words, *changes[words]

    def _run(self) -> None:
        with self._session.lock:
            if self._session.subject and self._known_outline():
                text = self._session.texts.for_subject(self._subject)
                self._session.run(sensitivity, self._original, self._chosen()[1], text)

    def _answer(self) -> Content:
        outline, (words, change, kind) = self._outline(), self._chosen()
        text = self._session.texts.for_subject(self._subject)
        ask = self._session.ask if self._starts_itself(outline) else self._on_request
        rows = ask(sensitivity, self._original, change, text)
        if rows is None:
            return heading(
                f"Which layers suffer least from {words}?",
                f"The model reads the text once for each of its {outline.spec.layers} layers, "
                "with only that layer changed. On one core this takes a minute or two.",
            )
        basis = f"{self._stand_in()}Each change is made to {self._original_name()}, rounded alike."
        return sensitivity_answer(rows, words, colour(kind), text.name, basis)


def sensitivity_answer(
    rows: Sequence[Row], change: str, tint: str, text_name: str, basis: str
) -> Answer:
    """The KL from changing each layer. `rows` are those of `cflow.sensitivity`. `change` is what
    was done, such as "δd = 1"."""
    ranked = sorted(rows, key=lambda row: row["kl"])
    least, worst = ranked[: min(_NAMED, max(len(ranked) - 1, 1))], ranked[-1]
    y, floor = kl_axis([row["kl"] for row in rows])
    points = {row["layer"]: (row["layer"], max(row["kl"], floor)) for row in rows}
    dots = Series(
        "one layer changed alone",
        list(points.values()),
        tint,
        "dots",
        hovers=list(map(_hover, rows)),
        intervals=[kl_interval(row["low"], row["high"], row["kl"], floor) for row in rows],
    )
    ringed = [points[row["layer"]] for row in least]
    series = [dots, Series("suffer least", ringed, RED, "ring", hovers=list(map(_hover, least)))]
    last = max(points)
    ticks = [(layer, str(layer)) for layer in range(0, last + 1, 1 + last // 16)]
    named = ", ".join(str(row["layer"]) for row in least)
    suffer = f"Layers {named} suffer" if len(least) > 1 else f"Layer {named} suffers"
    if unchanged := [row["layer"] for row in rows if row["kl"] == 0]:
        basis += f" In {named_layers(unchanged)}, this changes no logit."
    return Answer(
        f"{suffer} least from {change} (KL {kl_text(least[0]['kl'])} at best), "
        f"and layer {worst['layer']} most (KL {kl_text(worst['kl'])})",
        f"Measured on {worst['tokens']:,} tokens of {text_name}. {basis}",
        [chart(series, Axis("layer", span=(-0.5, last + 0.5), ticks=ticks), y, height=280)],
        f"Each point is the original model with only that layer changed. {KL_MEANING} The upright "
        "lines are 95% intervals. Changing several layers together usually costs more than the "
        "sum of their points.",
        [{**row, "change": change, "text": text_name} for row in rows],
    )


def _hover(row: Row) -> str:
    agreement = f"the same next token {row['same_argmax']:.0%} of the time"
    return f"Layer {row['layer']}: KL {kl_text(row['kl'])} nats\n{agreement}"
