"""The Hardware tab's view "Will it fit?". It downloads no weights, and loads none."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import ipywidgets as widgets

import cflow
from cflow.analysis.fit import Fit
from cflow.analysis.mixes import mix_named
from cflow.host.machine import Machine
from cflow.quants.formats import QUANTS
from cflow.runtime.options import DEFAULT_CONTEXT, OPTIONS
from cflow_lab.drawing.answer import Answer
from cflow_lab.session.program import Name, call
from cflow_lab.session.results import question
from cflow_lab.session.rounding import STORED, rounding_for, unrounded
from cflow_lab.session.settings import as_pasted
from cflow_lab.session.shelf import file_version
from cflow_lab.session.subject import Subject
from cflow_lab.session.wiring import WIRING_KNOBS
from cflow_lab.session.worker import Job
from cflow_lab.views.hardware.fit_figure import fit_answer
from cflow_lab.widgets.machine_choice import THIS_COMPUTER, MachineChoice
from cflow_lab.widgets.versions import set_tooltip
from cflow_lab.widgets.view import View

_AS_SET = "as it is set"
_MIXES = ("Q4_K_M", "Q5_K_M")  # the usual ones. Python can ask for the others
_PROMPTS = [("fills the context", 0), *((f"{n:,} tokens", n) for n in (32, 256, 1024))]


@dataclass(frozen=True)
class _Request:
    """All that an answer depends on, besides the model."""

    quant: str
    context: int | None
    prompt_tokens: int | None
    description: str  # of the machine, which itself cannot be hashed
    machine: Machine = field(compare=False)

    def keywords(self, subject: Subject, source: str) -> dict[str, Any]:
        """Those of `cflow.fit`, but for the machine. Without a `source`, for the open model."""
        is_rounded = not source and self.quant == subject.settings.quant
        rounding = {} if is_rounded else rounding_for(self.quant)
        sizes = {"context": self.context, "prompt_tokens": self.prompt_tokens}
        return rounding | {name: size for name, size in sizes.items() if size}


_MODEL_SETTINGS = ("preset", "size", "model", "quant", *WIRING_KNOBS)


@question("Predicting", depends_on=_MODEL_SETTINGS, uses_machine=True)
def _fit_open_model(subject: Subject, _: Job, request: _Request) -> Fit:
    model = subject.model if request.quant == subject.settings.quant else unrounded(subject.model)
    return cflow.fit(model, machine=request.machine, **request.keywords(subject, ""))


@question("Reading the model's description, and predicting", depends_on=(), uses_machine=True)
def _fit_named_model(subject: Subject, _: Job, request: _Request, source: str, version: int) -> Fit:
    """`version` only tells a file from an earlier one of the same name."""
    return cflow.fit(source, machine=request.machine, **request.keywords(subject, source))


class FitView(View):
    def _build(self) -> list[Any]:
        self._model = widgets.Text(
            description="model",
            placeholder="the open one, or a hub id or a path",
            continuous_update=False,
        ).add_class("cf-fit-model")
        formats = [(_AS_SET, _AS_SET), ("as stored", STORED), *((name, name) for name in QUANTS)]
        formats += [(f"{mix} (GGUF)", mix) for mix in _MIXES]
        self._quant = widgets.Dropdown(options=formats, description="weights")
        self._context = widgets.Dropdown(options=_contexts(), description="context")
        self._prompt = widgets.Dropdown(options=_PROMPTS, description="prompt")
        self._machine = MachineChoice()
        for control, meaning in (
            (self._model, "Press Enter. Only its description is fetched, and none of its weights"),
            (self._quant.add_class("cf-fit-quant"), "The format to which the weights are rounded"),
            (self._context.add_class("cf-fit-context"), "The most tokens that the KV cache holds"),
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
        """Set its controls from Python. What is None stays as it is."""
        self._machine.choose(machine)
        self._model.value = source
        if quant is not None:
            quant = quant if quant == STORED else mix_named(quant) or quant
            if quant not in dict(self._quant.options).values():
                self._quant.options = (*self._quant.options, (f"{quant} (GGUF)", quant))
            self._quant.value = quant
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

    def _request(self) -> _Request:
        source, settings = as_pasted(self._model.value), self._subject.settings
        quant, context = self._quant.value, self._context.value or None
        if quant == _AS_SET:  # for a named model, as it would be if that were opened
            quant = (settings.moved(model=source) if source else settings).quant
        machine = self._machine.machine()
        default = DEFAULT_CONTEXT if source else self._subject.spec.context_within(DEFAULT_CONTEXT)
        prompt_tokens = min(self._prompt.value, context or default) or None
        return _Request(quant, context, prompt_tokens, repr(dataclasses.asdict(machine)), machine)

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
