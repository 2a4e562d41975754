"""Whether a model fits a machine's RAM, and how fast it would be there. No weights are read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

import cflow
from cflow.analysis.beliefs import range_text
from cflow.analysis.placement import UNKNOWN, Fit, OnDisk, Placement, size_or_unknown
from cflow.host.units import size_text
from cflow.quants.formats import QUANTS
from cflow.runtime.options import DEFAULT_CONTEXT, OPTIONS
from cflow.weights.mixes import MIXES, quant_named
from cflow_lab.drawing.answer import Answer, Row
from cflow_lab.drawing.bars import Bar, size_unit, stacked_bars
from cflow_lab.drawing.cards import Change, card, empty_card, row_of
from cflow_lab.drawing.charts import Chart
from cflow_lab.drawing.colours import RED
from cflow_lab.drawing.markup import escape, small
from cflow_lab.drawing.numbers import speed_text, time_text
from cflow_lab.session.jobs import Job
from cflow_lab.session.python_source import Name, call
from cflow_lab.session.results import question
from cflow_lab.session.rounding import QUANT_LABELS, ROUNDINGS, STORED, rounding_for
from cflow_lab.session.settings import as_pasted
from cflow_lab.session.shelf import file_version
from cflow_lab.session.subject import Subject
from cflow_lab.session.wiring import WIRING_KNOBS
from cflow_lab.widgets.compatibility import set_tooltip
from cflow_lab.widgets.machine_choice import THIS_COMPUTER, MachineChoice
from cflow_lab.widgets.view import View

if TYPE_CHECKING:
    from cflow.host.machine import Machine


_IN_RAM, _ON_DISK = "all in RAM", "experts on disk"
_METHOD = (
    "No weights are read. The sizes come from the plans that an engine would run, and the cost "
    "model plays those plans at the machine's speeds. The KV cache grows with the context, and "
    "each token reads it, so decoding slows down as the context fills. The engine's options are "
    "its defaults, whatever the controls on the left say. A GiB is what a shop calls a GB of RAM. "
    "The program is Python, the kernels, the tokenizer and the engine's buffers. RAM that is not "
    "usable is left to the operating system."
)
_AS_SET = "as it is set"
_PROMPTS = [("fills the context", 0), *((f"{n:,} tokens", n) for n in (32, 256, 1024))]
_MODEL_SETTINGS = ("preset", "size", "model", *ROUNDINGS, *WIRING_KNOBS)


@dataclass(frozen=True)
class _FitRequest:
    """All that an answer depends on, besides the model."""

    quant: str
    context: int | None
    prompt_tokens: int | None
    machine: Machine

    def keywords(self, subject: Subject, source: str) -> dict[str, Any]:
        """The keywords of `cflow.fit` but the machine. No `source` means the open model."""
        is_rounded = not source and self.quant == subject.settings.quant
        rounding = {} if is_rounded else rounding_for(self.quant)
        sizes = {"context": self.context, "prompt_tokens": self.prompt_tokens}
        return rounding | {name: size for name, size in sizes.items() if size}


@question("Predicting", depends_on=_MODEL_SETTINGS, uses_machine=True)
def _fit_open_model(subject: Subject, _: Job, request: _FitRequest) -> Fit:
    model = subject.model if request.quant == subject.settings.quant else subject.model.unrounded()
    return cflow.fit(model, machine=request.machine, **request.keywords(subject, ""))


@question("Reading the model's description, and predicting", depends_on=(), uses_machine=True)
def _fit_named_model(
    subject: Subject, _: Job, request: _FitRequest, source: str, version: int
) -> Fit:
    """The fit of a model by its name. `version` tells a file from an earlier one of that name."""
    return cflow.fit(source, machine=request.machine, **request.keywords(subject, source))


class FitView(View):
    """The view of `cflow.fit`, with controls of its own for the model and the machine."""

    def _build(self) -> list[Any]:
        self._model = widgets.Text(
            description="model",
            placeholder="the open one, or a hub id or a path",
            continuous_update=False,
        ).add_class("cf-fit-model")
        formats = [
            (QUANT_LABELS.get(name, name), name) for name in (_AS_SET, STORED, *QUANTS, *MIXES)
        ]
        self._quant = widgets.Dropdown(options=formats, description="weights")
        self._context = widgets.Dropdown(options=_contexts(), description="context")
        self._prompt = widgets.Dropdown(options=_PROMPTS, description="prompt")
        self._machine = MachineChoice()
        for control, meaning in (
            (self._model, "Press Enter. Only its description is fetched, and none of its weights"),
            (self._quant, "The format to which the weights are rounded"),
            (self._context, "The most tokens that the KV cache holds"),
            (self._prompt, "How much there is to read before the first token is written"),
        ):
            set_tooltip(control, meaning)
            self._redraw_on_change(control)
        self._redraw_on_change(*self._machine.controls)
        rows = [self._model, self._quant], [self._machine.choice, self._context, self._prompt]
        boxes = [widgets.HBox(row).add_class("cf-row") for row in rows]
        controls = widgets.VBox([*boxes, self._machine.details]).add_class("cf-fit")
        return [controls, self._panel(self._answer)]

    def ask_about(self, source: str, quant: str | None, context: int | None, machine: Any) -> None:
        """Set the view's controls from Python. What is None stays as it is."""
        self._machine.choose(machine)
        self._model.value = source
        if quant is not None:
            self._quant.value = quant if quant == STORED else quant_named(quant)
        if context is not None:
            context = OPTIONS["context"].checked("context", context)
            self._context.options = _contexts(context)
            self._context.value = context

    def _described(self) -> tuple[str, str]:
        request, source = self._request(), as_pasted(self._model.value)
        lines = ["import cflow", "", *([] if source else [self._subject.python])]
        keywords = request.keywords(self._subject, source)
        machine = Name(self._machine.python())
        asked = call("cflow.fit", source or Name("model"), machine=machine, **keywords)
        name = source or self._subject.configuration.name
        return f"{name}, on {request.machine.name}", "\n".join([*lines, f"print({asked})\n"])

    def _request(self) -> _FitRequest:
        source, settings = as_pasted(self._model.value), self._subject.settings
        quant, context = self._quant.value, self._context.value or None
        if quant == _AS_SET:  # for a named model, as it would be if that were opened
            quant = (settings.moved(model=source) if source else settings).quant
        machine = self._machine.machine()
        default = DEFAULT_CONTEXT if source else self._subject.spec.context_within(DEFAULT_CONTEXT)
        prompt_tokens = min(self._prompt.value, context or default) or None
        return _FitRequest(quant, context, prompt_tokens, machine)

    def _answer(self) -> Answer:
        session, request, source = self._session, self._request(), as_pasted(self._model.value)
        if not request.machine.speeds:
            session.measured_machine()
        if source:
            fit = session.ask(_fit_named_model, request, source, file_version(source))
        else:
            fit = session.ask(_fit_open_model, request)
        here = self._machine.choice.value == THIS_COMPUTER
        return fit_answer(fit, THIS_COMPUTER if here else fit.machine)


def _contexts(*more: int) -> list[tuple[str, int]]:
    counts = sorted({*(1 << power for power in range(8, 18)), *more})
    return [("the default", 0), *((f"{count:,} tokens", count) for count in counts)]


def fit_answer(fit: Fit, machine: str) -> Answer:
    """The view's answer. `machine` is what a sentence calls the machine."""
    placements: dict[str, Placement] = {_IN_RAM: fit}
    if fit.on_disk:
        placements[_ON_DISK] = fit.on_disk
    shown = fit.on_disk if fit.on_disk and fit.on_disk.fits else fit
    formats = fit.quant.replace("+", " + ")
    return Answer(
        _title(fit, machine),
        f"In {formats}, with a context of {fit.context:,} tokens. Sizes are analytic, and speeds "
        f"are predicted. {fit.about_context}".strip(),
        [_bars(fit, placements)],
        _METHOD,
        [row for name, placement in placements.items() for row in _rows(fit, name, placement)],
        table_html=_notes(fit, placements),
        lead_html=_cards(fit, shown),
    )


def _title(fit: Fit, machine: str) -> str:
    needs = f"it needs {fit.total_text}, and {size_text(fit.usable_bytes)} is usable"
    if fit.fits:
        title = f"Yes, {fit.model} fits on {machine}: {needs}"
    elif fit.fits_only_on_disk:
        title = f"Only with its experts on disk does {fit.model} fit on {machine}"
    elif fit.is_undecided:
        title = f"Whether {fit.model} fits on {machine} is unknown: {needs}"
    else:
        title = f"No, {fit.model} does not fit on {machine}: {needs}"
    return title if fit.runs else f"{title}. But cflow cannot run this model"


def _parts(placement: Placement) -> dict[str, int | None]:
    """The size of each part of the RAM that it takes, or None where that is unknown."""
    parts = {"weights": placement.weight_bytes, "KV cache": placement.kv_bytes}
    if placement.state_bytes:
        parts["recurrent states"] = placement.state_bytes
    if isinstance(placement, OnDisk) and placement.expert_cache_bytes:
        parts["expert cache"] = placement.expert_cache_bytes
    return parts | {"the program": placement.least_bytes - sum(filter(None, parts.values()))}


def _cards(fit: Fit, shown: Placement) -> str:
    """The RAM, the speed and the wait. A model that does not fit has no speed on this machine."""
    where = "" if shown is fit else ", with experts on disk"
    of_ram = Change(f"of the machine's {size_text(fit.ram_bytes)}{where}")
    ram = card("ram", "of RAM", shown.total_text, of_ram, "analytic")
    limit = "at most " if fit.speeds_are_limits else ""
    full, empty = (
        limit + range_text(speeds, speed_text) if speeds else ""
        for speeds in (shown.tokens_per_second_range, shown.first_tokens_per_second_range)
    )
    if shown.fits and full and empty:
        at_first = Change(f"{empty} with an empty context")
        speed = card("decoding", "tokens/s", full, at_first, "predicted")
    else:
        would = f"{full} predicted with more RAM" if full else UNKNOWN
        speed = empty_card("decoding", "tokens/s", small(would))
    if shown.fits and (seconds := shown.first_token_seconds):
        prompt = Change(f"after a prompt of {fit.prompt_tokens:,}")
        wait = card("prompt", "to the first token", time_text(seconds), prompt, "predicted")
    else:
        note = small(UNKNOWN) if shown.first_token_seconds is None else ""
        wait = empty_card("prompt", "to the first token", note)
    return row_of([ram, speed, wait])


def _bars(fit: Fit, placements: dict[str, Placement]) -> Chart:
    """A bar for each placement. One that does not fit passes the tick of the usable RAM."""
    bars = []
    for name, placement in placements.items():
        known = {part: size for part, size in _parts(placement).items() if size is not None}
        bars.append(Bar(name, known, tick=fit.usable_bytes))
    unit = size_unit("RAM", max(fit.usable_bytes, fit.least_bytes))
    return stacked_bars(bars, unit, tick_name="usable RAM", tick_tint=RED, row_height=36)


def _notes(fit: Fit, placements: dict[str, Placement]) -> str:
    """The size of each part, since some are too small to see, and what was assumed."""
    sentences = []
    for name, placement in placements.items():
        sizes = ", ".join(
            f"{part} {size_or_unknown(size)}" for part, size in _parts(placement).items()
        )
        sentence = f"With {name}: {sizes}."
        if placement.disk_bytes:
            sentence += f" The experts take {size_text(placement.disk_bytes)} on the disk."
        if isinstance(placement, OnDisk) and placement.expert_cache_bytes:
            hits = range_text(placement.hit_rate_range, "{:.0%}".format)
            sentence += f" Their cache is taken to hit {hits} of the time."
        sentences.append(f"<p>{escape(sentence)}</p>")
    assumed = "".join(small(f"• {sentence}") for sentence in fit.assumptions)
    return f"{''.join(sentences)}<p><b>What was assumed</b></p>{assumed}"


def _rows(fit: Fit, name: str, placement: Placement) -> Iterator[Row]:
    speeds = placement.tokens_per_second_range or (None, None)
    hit_rates = placement.hit_rate_range if isinstance(placement, OnDisk) else (None, None)
    for part, size in _parts(placement).items():
        yield {
            "placement": name,
            "part": part,
            "size_bytes": size,
            "total_bytes": placement.total_bytes,
            "usable_bytes": fit.usable_bytes,
            "ram_bytes": fit.ram_bytes,
            "fits": placement.fits,
            "predicted_tokens_per_second": speeds[0],
            "high_tokens_per_second": speeds[1],
            "predicted_first_token_seconds": placement.first_token_seconds,
            "assumed_hit_rate": hit_rates[0],
            "high_hit_rate": hit_rates[1],
            "model": fit.model,
            "quant": fit.quant,
            "context": fit.context,
            "prompt_tokens": fit.prompt_tokens,
            "machine": fit.machine,
        }
