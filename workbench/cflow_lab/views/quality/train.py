"""The view “Train your own”: it trains the current wiring, and draws the loss."""

from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets

from cflow import ModelSpec
from cflow.text.corpus import DEFAULT_LIMIT_BYTES
from cflow.training.settings import TrainingSettings
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.charts import Axis, Chart, Series, chart
from cflow_lab.drawing.colours import BLUE, RED
from cflow_lab.drawing.markup import escape, notice, small
from cflow_lab.session.rounding import USUAL_QUANT
from cflow_lab.session.settings import as_pasted
from cflow_lab.session.subject import Subject
from cflow_lab.session.wiring import WIRING_KNOBS
from cflow_lab.views.quality.training_run import TrainingRun
from cflow_lab.widgets.assembly import button
from cflow_lab.widgets.panel import Content
from cflow_lab.widgets.view import Missing, View

_BUDGETS = [
    ("65 k tokens: a taste", 1 << 16),
    ("520 k tokens", 1 << 19),
    ("2.1 M tokens, as shipped", TrainingSettings.tokens),
]
_CORPORA = (
    f"The corpus “tinystories” is a download of {DEFAULT_LIMIT_BYTES / 1e6:.0f} MB from the hub. "
    "The corpus “sampled” is written by a shipped model, and needs no network. You can also give "
    "the path of a .txt or .jsonl file."
)
_PREPARING = "Preparing the corpus and starting torch. The first time, this can take a minute."
_STOPPING = "Stopping: the step in hand is being finished, and then a checkpoint is saved."
_MOST_POINTS = 500  # about one for each pixel


class TrainingView(View):
    def _build(self) -> list[Any]:
        self._run: TrainingRun | None = None
        self._corpus = widgets.Combobox(options=["tinystories", "sampled"], description="corpus")
        self._corpus.value = "sampled" if self._alone else "tinystories"  # lessons run offline
        self._tokens = widgets.Dropdown(options=_BUDGETS, description="budget")
        self._train = button("Train or resume", self._begin, button_style="primary")
        self._stop = button("Stop training", self._stop_now)
        self._open = button("Open in the workbench", self._open_result)
        self._redraw_on_change(self._corpus, self._tokens)
        buttons = [self._train, self._stop, *([] if self._alone else [self._open])]
        return [
            self._panel(self._offer),
            widgets.HBox([self._corpus, self._tokens]).add_class("cf-row"),
            widgets.HBox(buttons),
            self._panel(self._progress),
        ]

    def wait(self, seconds: float | None = None) -> bool:
        return super().wait(seconds) and (self._run is None or self._run.wait(seconds))

    def close(self) -> None:
        self._end()
        super().close()

    def _end(self) -> None:
        if run := getattr(self, "_run", None):
            run.stop()

    def _stop_now(self) -> None:
        self._end()
        self._session.changed()

    def _update_controls(self) -> None:
        running = bool(self._run and self._run.is_running)
        self._train.disabled = running
        self._stop.disabled = not (running and self._run and not self._run.is_stopping)
        self._open.disabled = running or not (self._run and self._run.path.exists())

    def _offer(self) -> Content:
        if self._run and self._run.is_running:
            return ""
        spec = _to_train(self._subject)
        title = f"Train {_described(spec)}: {spec.parameters / 1e6:,.1f} M parameters"
        how = "Empty the model box, and choose" if self._subject.settings.model else "Choose"
        advice = f" {how} the size tiny to finish in minutes." if spec.parameters > 1e7 else ""
        return Answer(title, _CORPORA + advice)

    def _request(self) -> tuple[ModelSpec, str, int]:
        """The run that the controls describe."""
        return _to_train(self._subject), as_pasted(self._corpus.value), self._tokens.value

    def _begin(self) -> None:
        with self._session.lock:
            if self._session.subject and not (self._run and self._run.is_running):
                self._run = TrainingRun(*self._request(), self._session.changed)
                self._run.start()
                self._session.changed()

    def _progress(self) -> Content:
        run = self._run
        if run is None:
            return ""
        if run.error:  # it is shown only beside the choices that led to it
            is_current = (run.spec, run.corpus, run.tokens) == self._request()
            return Missing(notice(run.error)).because(run.error) if is_current else ""
        if not run.losses and not run.held_out:
            if run.is_running:
                return f"<p>{escape(f'Training {_described(run.spec)}.')}</p>{_waiting_for(run)}"
            return small("Training was stopped before its first step.")
        step, loss = (run.losses or run.held_out)[-1]
        steps = TrainingSettings(run.tokens).steps
        text = "text sampled from a shipped model" if run.corpus == "sampled" else run.corpus
        return Answer(
            f"{_described(run.spec)}: after {step} of {steps} steps the loss is {loss:.2f}",
            f"Measured, on {text}." + ("" if run.is_running else f" Saved to {run.path}."),
            [loss_chart(list(run.losses), list(run.held_out), steps)],
            rows=[{"step": at, "loss": value} for at, value in run.losses],
            table_html=f"<p>It writes: <i>{escape(run.sample)}</i></p>" if run.sample else "",
            lead_html=_waiting_for(run),
        )

    def _open_result(self) -> None:
        if run := self._run:
            quant = "ternary" if run.spec.ternary else USUAL_QUANT
            as_trained = dict.fromkeys(WIRING_KNOBS)
            self._session.set({"model": str(run.path), "quant": quant} | as_trained)


def _waiting_for(run: TrainingRun) -> str:
    """What is going on, at the times when the curve stands still."""
    if not run.is_running:
        return ""
    if run.is_stopping:
        return notice(_STOPPING if run.has_stepped else "Stopping…", "hint")
    return "" if run.has_stepped else small(_PREPARING)


def _to_train(subject: Subject) -> ModelSpec:
    """The small model of the current wiring. It does not take the name of a checkpoint that may
    only be the nearest one."""
    if subject.writer and subject.writer.checkpoint:
        return subject.writer.model.spec.replace(name=subject.settings.preset)
    return subject.spec


def _described(spec: ModelSpec) -> str:
    delays = [f"δd = {spec.dense_delay}"] if "dense_delay" in spec.graph.knobs else []
    if spec.graph.has_experts:
        delays += [f"δe = {spec.expert_delay}", f"top-{spec.top_k}"]
    return f"{spec.name} with {', '.join(delays)}" if delays else spec.name


def loss_chart(
    training: Sequence[tuple[int, float]], held_out: Sequence[tuple[int, float]], steps: int
) -> Chart:
    """The loss against the steps. Each point is a step and its loss. `steps` is the length of the
    whole run."""
    stride = 1 + len(training) // _MOST_POINTS
    shown = training[::-stride][::-1]  # counted from the end, so that the newest step is drawn
    curves = [("training text", shown, BLUE, "line"), ("held-out text", held_out, RED, "line+dots")]
    series = [
        Series(name, points, tint, style, hovers=[_hover(name, *point) for point in points])
        for name, points, tint, style in curves
    ]
    return chart(series, Axis("step", span=(0, max(steps, 1))), Axis("loss, nats per token"))


def _hover(name: str, step: int, loss: float) -> str:
    return f"{name}, step {step:,}: {loss:.3f} nats per token"
