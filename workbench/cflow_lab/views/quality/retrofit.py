"""The view “Retrofit”: repairing a trained model for a delay, and taking the result away."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import ipywidgets as widgets

from cflow import CflowError, ModelSpec
from cflow.errors import check_int, require
from cflow.host.units import size_text
from cflow.model.hyperparameters import MAX_LAYERS, per_layer
from cflow.model.nodes import Block
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.charts import Axis, Chart, error_bars, horizontal_bars
from cflow_lab.drawing.colours import GREY
from cflow_lab.drawing.markup import counted, escape, heading, link, notice
from cflow_lab.drawing.numbers import perplexity_text
from cflow_lab.session.agenda import CANCELLED
from cflow_lab.session.layers import named_layers
from cflow_lab.session.original import Outline
from cflow_lab.session.rounding import STORED
from cflow_lab.session.settings import DECLARATIONS
from cflow_lab.views.quality.against_original import OriginalView
from cflow_lab.views.quality.kl import (
    KL_AXIS,
    KL_MEANING,
    STATE_COLOURS,
    divergence_cards,
    divergence_row,
    interval_text,
    kl_interval,
    kl_text,
    original_row,
)
from cflow_lab.views.quality.repair import Delays, Layers, Repair, repair
from cflow_lab.widgets.assembly import button, show_if
from cflow_lab.widgets.download import Download
from cflow_lab.widgets.knob import typed_number
from cflow_lab.widgets.panel import Content
from cflow_lab.widgets.text_choice import TextChoice
from cflow_lab.widgets.view import Missing

if TYPE_CHECKING:
    from cflow.measure.divergence import Divergence


_DELAYED_NOW, _PICKED = "the layers that are delayed now", "the layers that suffer least:"
_DOWNLOAD_BYTES = 200e6  # a download passes through memory several times
_WHAT_IT_DOES = (
    "A retrofit fits the weights to the new delays on four fifths of the text, and scores the "
    "result on the rest. The other knobs stay as the original has them. A model of 135 M "
    "parameters takes a few minutes. The result is written to a new file in runs/."
)


class RetrofitView(OriginalView):
    def _build(self) -> list[Any]:
        self._text = TextChoice(self._session, self.redraw)
        self._which = widgets.Dropdown(options=[_DELAYED_NOW, _PICKED], description="repair")
        self._count = widgets.Text("4", continuous_update=False, layout={"flex": "0 0 56px"})
        self._redraw_on_change(self._which, self._count)
        self._start = button("Retrofit the model", self._run, button_style="primary")
        self._open = button("Open in the workbench", lambda: self._open_file(self._shown()))
        self._download = Download("Download the model", "retrofit.cflow", self._file_bytes)
        self._buttons = widgets.HBox([*([] if self._alone else [self._open]), self._download])
        self._starts_itself = False
        return [
            self._text,
            widgets.HBox([self._which, self._count, self._start]).add_class("cf-row"),
            self._panel(self._under_way),
            self._panel(self._answer),
            self._buttons,
            self._panel(self._earlier, has_data=False),
        ]

    def pick(self, layers: int) -> None:
        self._which.value, self._count.value = _PICKED, str(layers)

    def begin_alone(self) -> None:
        self._starts_itself = True
        self.redraw()

    def _update_controls(self) -> None:
        self._text.update()
        arguments, obstacle = self._arguments()
        if arguments and self._starts_itself:
            self._starts_itself = False
            self._session.agenda.want(repair, self._subject, *arguments)
        shown = self._shown()
        is_busy = any(key.question is repair for key in self._session.agenda.pending)
        is_done = bool(shown and shown.path.exists())
        self._start.disabled = not arguments or is_busy or is_done
        self._start.tooltip = "This repair has been made." if is_done else obstacle
        show_if(self._count, self._which.value == _PICKED)
        show_if(self._buttons, is_done)
        if shown:
            self._open.disabled = self._is_open(shown)
            self._download.name = shown.path.name
            show_if(self._download, shown.size_bytes < _DOWNLOAD_BYTES)

    def _arguments(self) -> tuple[tuple[Any, ...], str]:
        """The arguments of the question `repair`, or none and the reason."""
        try:
            original, outline = self._original, self._known_outline()
            if not outline:
                return (), "The original model is being opened."
            text = self._session.texts.for_subject(self._subject)
            return (original, *self._plan(outline), text), ""
        except CflowError as error:
            return (), str(error)

    def _plan(self, outline: Outline) -> tuple[Delays, Layers]:
        """The delays, and the layers that get them."""
        assert self._subject.writer
        original, wanted = outline.spec, self._subject.writer.model.spec
        require(
            not outline.is_rewired,
            "These weights were trained for another wiring, so there is no original to repair them "
            "towards.",
        )
        require(
            not self._subject.fills_memory,
            "A retrofit needs the whole model in RAM, and this one does not fit.",
        )
        knobs = [knob for knob in ("dense_delay", "expert_delay") if self._subject.can_delay(knob)]
        require(knobs, "This model has no block that can be delayed.")
        changes = {knob: new for knob in knobs if (new := _changed_layers(original, wanted, knob))}
        blocks = [node for node in original.graph.nodes if isinstance(node, Block)]
        for knob in changes or knobs[:1]:
            weights = [block.weights for block in blocks if block.delay_knob == knob]
            require(
                len(set(weights)) == len(weights),
                "Several of this model's blocks share their weights, and each would need another "
                "correction.",
            )
        require(
            "expert_delay" not in changes or not any(per_layer(wanted, "on_time_experts")),
            "A layer cannot be repaired while some of its experts are on time. Set those to 0.",
        )
        delays = tuple((knob, max(new.values())) for knob, new in changes.items())
        if self._which.value == _PICKED:
            typed = typed_number(self._count.value)
            count = check_int("The number of layers", typed, 1, MAX_LAYERS)
            require(
                count <= original.layers,
                f"This model has only {counted(original.layers, 'layer')}. Ask for fewer.",
            )
            one_more = ((knobs[0], max(per_layer(original, knobs[0])) + 1),)
            return delays or one_more, count
        require(
            changes,
            "The delays are those that the model was trained with. Raise δd or δe, or let the "
            "retrofit pick the layers that suffer least.",
        )
        layers = {tuple(new) for new in changes.values()}
        differences = ", and ".join(_difference(knob, new) for knob, new in changes.items())
        require(
            len(layers) == 1 and all(len(set(new.values())) == 1 for new in changes.values()),
            "A retrofit gives the same delays to every layer that it changes. Against the "
            f"original, these settings change {differences}. Make them alike.",
        )
        return delays, layers.pop()

    def _run(self) -> None:
        with self._session.lock:
            if self._session.subject and (arguments := self._arguments()[0]):
                self._session.agenda.forget(repair)  # the news of one that failed
                self._session.run(repair, *arguments)

    def _repairs(self) -> list[Repair]:
        return [made for _, made in self._session.results.newest(repair)]

    def _is_open(self, made: Repair) -> bool:
        settings = self._subject.settings
        return (settings.model, settings.quant) == (str(made.path), STORED)

    def _shown(self) -> Repair | None:
        """The repair that the controls describe. It may be the very model that is open."""
        now, arguments = self._subject.configuration, self._arguments()[0]
        if not arguments:
            return None
        _, delays, layers, text = arguments
        for made in self._repairs():
            is_alike = (made.delays, made.text) == (delays, text)
            if self._is_open(made) and is_alike and layers in (made.layers, len(made.layers)):
                return made
        return self._session.results.get(repair, now, *arguments)

    def _under_way(self) -> str:
        """A retrofit goes on when a knob moves, so its progress is shown whatever they are. But
        only the retrofit that the controls describe can be tried again."""
        agenda, arguments = self._session.agenda, self._arguments()[0]
        lines = [self._status(key) for key in agenda.pending if key.question is repair]
        for key in (key for key in agenda.failures if key.question is repair):
            _, delays, _, text = key.arguments
            message = agenda.failures[key].error
            if key.arguments == arguments:
                return Missing("".join(lines) + self._status(key)).because(message)
            if text == self._session.texts.for_subject(self._subject) and message != CANCELLED:
                earlier = f"The earlier retrofit, for {delays_text(cast(Delays, delays))}, failed."
                lines.append(notice(f"{earlier} {message}"))
        return "".join(lines)

    def _answer(self) -> Content:
        spec, name = self._outline().spec, self._original_name()
        if made := self._shown():
            where = f"Saved in {made.path.parent.name}/{made.path.name}"
            basis = f"{self._stand_in()}The original is {name}, in {made.original_quant}."
            return repair_answer(made, f"{basis} {where} ({size_text(made.size_bytes)}).")
        arguments, obstacle = self._arguments()
        if not arguments:
            why = heading("These settings cannot be retrofitted") + notice(obstacle, "hint")
            return Missing(why).because(obstacle)
        _, delays, layers, _ = arguments
        which = (
            f"the {layers} of its {spec.layers} layers that suffer least"
            if isinstance(layers, int)
            else f"{len(layers)} of its {spec.layers} layers"
        )
        title = f"Can {name} be repaired for {delays_text(delays)} in {which}?"
        return Answer(title, self._stand_in() + _WHAT_IT_DOES)

    def _earlier(self) -> Content:
        shown = self._shown()
        lines = [
            f"<p>{escape(_summary(made))} {'' if self._alone else link('Open', f'open:{n}')}</p>"
            for n, made in reversed(list(enumerate(reversed(self._repairs()))))
            if made is not shown
        ]
        return Answer("", "Other repairs so far:", table_html="".join(lines)) if lines else ""

    def _clicked(self, verb: str, argument: str) -> None:
        if verb == "open":
            self._open_file(self._repairs()[::-1][int(argument)])

    def _open_file(self, made: Repair | None) -> None:
        if made:  # as it is stored, since rounding it again would change it
            chat = self._session.settings.chat
            self._session.set({"model": str(made.path), "quant": STORED, "chat": chat})

    def _file_bytes(self) -> bytes:
        with self._session.lock:
            made = self._shown()
        require(made and made.path.exists(), "That file is gone. Retrofit again.")
        assert made
        return made.path.read_bytes()


def _summary(made: Repair) -> str:
    change = f"KL {kl_text(made.untouched.kl)} → {kl_text(made.repaired.kl)}"
    return f"{made.path.name}: {repair_text(made)}, {change} on {made.text.name}."


def _difference(knob: str, new: dict[int, int]) -> str:
    """Such as "δd to 1 in layers 0–2 and to 2 in layer 3"."""
    parts = (
        f"to {delay} in {named_layers([layer for layer in new if new[layer] == delay])}"
        for delay in sorted(set(new.values()))
    )
    return f"{DECLARATIONS[knob].label} {' and '.join(parts)}"


def _changed_layers(original: ModelSpec, wanted: ModelSpec, knob: str) -> dict[int, int]:
    """The new value of each layer that has one."""
    pairs = enumerate(zip(per_layer(original, knob), per_layer(wanted, knob), strict=True))
    return {layer: new for layer, (old, new) in pairs if new != old}


def delays_text(delays: Delays) -> str:
    """Such as "δd = 1 and δe = 2"."""
    return " and ".join(f"{DECLARATIONS[knob].label} = {delay}" for knob, delay in delays)


def repair_text(repair: Repair) -> str:
    among = counted(repair.all_layers, "layer")
    return f"{delays_text(repair.delays)} in {len(repair.layers)} of {among}"


def repair_answer(repair: Repair, basis: str) -> Answer:
    before, after = repair.untouched, repair.repaired
    verb = "lowers" if after.kl < before.kl else "does not lower"
    delayed = ", ".join(map(str, repair.layers))
    about = {**dict(repair.delays), "delayed_layers": delayed, "text": repair.text.name}
    rows = [
        {"model": "original", **original_row(after), "text": repair.text.name},
        {"model": "untouched", **divergence_row(before), **about},
        {"model": "repaired", **divergence_row(after), **about, "file": str(repair.path)},
    ]
    cards = divergence_cards(
        after,
        f"untouched: {kl_text(before.kl)}",
        f"the same next token; was {before.same_argmax:.0%}",
        f"untouched: {perplexity_text(before.perplexity)}; "
        f"original: {perplexity_text(after.reference_perplexity)}",
    )
    return Answer(
        f"With {repair_text(repair)}, the repair {verb} the KL: from "
        f"{kl_text(before.kl)} to {kl_text(after.kl)}",
        f"Measured on {after.tokens:,} held-out tokens of {repair.text.name}. {basis}",
        [_kl_chart({"untouched": before, "repaired": after})],
        f"The delayed layers are {delayed}. “Untouched” has the same delays and the original "
        "weights. The repair corrects the weights by least squares, with no training, so that "
        "each block's output comes close to the original model's. It reads at most "
        f"{repair.most_tokens:,} tokens. A fifth of the "
        "text is held out: it is used neither to choose the layers nor to fit them. The repaired "
        f"model is scored as it is in its file. {KL_MEANING} Untouched it has the "
        f"{interval_text(before)}, and repaired the {interval_text(after)}.",
        rows,
        lead_html=cards,
    )


def _kl_chart(results: dict[str, Divergence]) -> Chart:
    """A bar for each state of the model, with its 95% interval."""
    traces = [
        horizontal_bars(
            state,
            STATE_COLOURS[state],
            [f"{state}: KL {kl_text(one.kl)} nats\n{interval_text(one)}"],
            x=[one.kl],
            y=[state],
            error_x=error_bars([one.kl], [kl_interval(one.low, one.high, one.kl, 0)], GREY),
        )
        for state, one in results.items()
    ]
    layout = {
        "barmode": "overlay",
        "xaxis": Axis(KL_AXIS, zero=True).layout() | {"showgrid": True},
        "yaxis": {"autorange": "reversed", "showgrid": False},
    }
    return Chart(traces, layout, height=160)
