"""Train the current wiring, watch the loss, and open the result."""

import hashlib
import json
import time
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as widgets

import cflow
from cflow.model.spec import ModelSpec, spec_to_json
from cflow.model.weights import Progress
from cflow.training.api import require_torch
from cflow.training.settings import Settings as TrainingSettings
from cflow.training.settings import TrainingStep
from cflow_lab.background import FLOOR
from cflow_lab.figures.loss import loss_chart
from cflow_lab.figures.markup import heading, small
from cflow_lab.subject import Subject
from cflow_lab.training_process import TrainingProcess
from cflow_lab.views.base import View
from cflow_lab.views.panel import Content, Panel, button

_BUDGETS = [
    ("65 k tokens: a taste", 1 << 16),
    ("520 k tokens", 1 << 19),
    ("2.1 M tokens, as shipped", TrainingSettings.tokens),
]
_CORPORA = (
    "tinystories is streamed from the hub. sampled is text written by a shipped model, and "
    "needs no network. Or give a .txt or .jsonl."
)


class TrainingView(View):
    def _build(self) -> list[Any]:
        self._process: TrainingProcess | None = None
        self._result: dict[str, str] = {}  # the settings that open it
        self._corpus = widgets.Combobox(options=["tinystories", "sampled"], description="corpus")
        self._corpus.value = "tinystories" if self._host else "sampled"  # lessons run offline
        self._corpus.add_class("cf-corpus")
        self._tokens = widgets.Dropdown(options=_BUDGETS, description="budget")
        self._train = button("Train", self._begin, button_style="primary")
        self._stop = button("Stop training", self._end, disabled=True)
        self._open = button("Open in the workbench", self._open_result, disabled=True)
        self._what = widgets.HTML()
        self._panel = Panel(chart=True)
        choices = widgets.HBox([self._corpus, self._tokens])
        buttons = widgets.HBox([self._train, self._stop, *([self._open] if self._host else [])])
        return [self._what, choices, buttons, self._panel]

    def close(self) -> None:
        self._end()
        super().close()

    def _refresh(self, subject: Subject) -> None:
        spec = _to_train(subject)
        what = (
            f"Train {spec.name} with δd = {spec.dense_delay} and δe = {spec.expert_delay}: "
            f"{spec.parameters / 1e6:,.1f} M parameters"
        )
        advice = " Choose the size tiny to finish in minutes." if spec.parameters > 1e7 else ""
        self._what.value = heading(what, _CORPORA + advice)

    def _begin(self) -> None:
        spec = _to_train(self._current)
        corpus = self._corpus.value.strip()
        arguments = {"corpus": corpus, "tokens": self._tokens.value}
        # The same request gets the same file, so a stopped run resumes and no other is overwritten.
        request = json.dumps([spec_to_json(spec), arguments])
        digest = hashlib.sha256(request.encode()).hexdigest()[:8]
        path = Path("runs").resolve() / f"{Path(spec.name).name}-{digest}.safetensors"
        self._train.disabled = True
        self._stop.disabled = False
        self._open.disabled = True
        self._panel.draw(small("Reading the corpus and starting torch…"))

        def job(_: Progress) -> Content:
            try:
                require_torch()
                with FLOOR.taken(lambda: None):  # beside a live run, it would crawl
                    steps = self._follow(TrainingProcess(spec, out=str(path), **arguments), corpus)
            finally:
                self._train.disabled, self._stop.disabled = False, True
            self._result = {"model": str(path), "quant": "ternary" if spec.ternary else "q4_0"}
            self._open.disabled = False
            if not steps:
                return heading("This run was finished already", f"It is in {path}.")
            title = _title(steps[-1], corpus, f" Saved to {path}.")
            return title + _sample(path), loss_chart(steps)

        self._panel.compute("Training", job)

    def _follow(self, process: TrainingProcess, corpus: str) -> list[TrainingStep]:
        self._process = process
        if self._stop.disabled:  # it was pressed before there was a process to stop
            process.stop()
        steps = []
        drawn_at = 0.0
        for step in process.steps():
            steps.append(step)
            if time.monotonic() - drawn_at > 1:
                drawn_at = time.monotonic()
                self._panel.draw((_title(step, corpus, ""), loss_chart(steps)))
        return steps

    def _end(self) -> None:
        if hasattr(self, "_stop"):
            self._stop.disabled = True
            if self._process:
                self._process.stop()

    def _open_result(self) -> None:
        assert self._host
        self._host.set(**self._result)


def _to_train(subject: Subject) -> ModelSpec:
    """A shipped checkpoint may only be the nearest one, so a new model does not take its name."""
    return (
        subject.spec.replace(name=subject.settings.preset) if subject.checkpoint else subject.spec
    )


def _title(step: TrainingStep, corpus: str, more: str) -> str:
    text = "text sampled from a shipped model" if corpus == "sampled" else corpus
    return heading(
        f"After {step.step} of {step.steps} steps the loss is {step.loss:.2f}",
        f"Measured, on {text}.{more}",
    )


def _sample(path: Path) -> str:
    model = cflow.load(path)
    with cflow.Engine(model, context=64) as engine:
        tokens = engine.generate(model._card.eos_ids, max_tokens=40, temperature=0.7, seed=0)
        return f"<p>It writes: <i>{escape(''.join(token.text for token in tokens))}</i></p>"
