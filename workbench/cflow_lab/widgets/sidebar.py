"""The workbench's left column: four knobs, the steps to try, Start and Stop, and all the rest."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from cflow import CflowError
from cflow.quants.formats import all_floats
from cflow.simd.jit import kernels_in_progress
from cflow_lab.drawing.markup import escape, small
from cflow_lab.session.configuration import TEXT_SETTINGS, Configuration
from cflow_lab.session.incoming import Consent
from cflow_lab.session.jobs import WORKER
from cflow_lab.session.scenarios import (
    BACK_TO_SLOW_DISK,
    BIAS,
    CACHED,
    CONDITIONS_HELP,
    ON_DISK,
    ORDINARY,
    SCENARIOS,
    TRY_ORDINARY,
    Goal,
    Scenario,
)
from cflow_lab.session.session import Session
from cflow_lab.session.settings import DECLARATIONS, Settings
from cflow_lab.session.wall import SLOW_DISK, WALL
from cflow_lab.widgets.assembly import button, show_if
from cflow_lab.widgets.compatibility import set_tooltip, titled
from cflow_lab.widgets.controls import TILE, Controls, changes_for

_NONE_CHOSEN = "choose one…"


class Sidebar(widgets.VBox):
    def __init__(self, session: Session, on_play: Callable[[Scenario, Settings], None]) -> None:
        self._session = session
        self._on_play = on_play
        self._shown: object = None
        self.controls = controls = Controls(self._set, session.lock)
        controls.by_name["model"].on_msg(lambda *_: self._model_entered())
        self.scenario = widgets.Dropdown(options=[_NONE_CHOSEN, *SCENARIOS], description="scenario")
        self.scenario.add_class("cf-scenario").observe(self._scenario_chosen, "value")
        self._conditions = button("", self._switch_conditions)
        self._conditions.add_class("cf-conditions")
        self._start = button("Start", lambda: session.set_running(True), button_style="primary")
        self._stop = button("Stop", lambda: session.set_running(False))
        reset = button("Reset", self._reset, tooltip="Go back to the opening settings")
        self._status = widgets.HTML().add_class("cf-status")
        self._steps = widgets.HTML()
        self._first_question, self._more = widgets.VBox(), widgets.VBox()
        self._place_prompt()
        knobs = widgets.VBox([*controls.group(large=True), controls.by_name[TILE]])
        more = widgets.Accordion([self._more], selected_index=None)
        super().__init__(
            [
                knobs.add_class("cf-knobs"),
                self._steps,
                self._conditions,
                self._first_question,
                widgets.HBox([self._start, self._stop, reset]).add_class("cf-run"),
                self._status,
                controls.reasons,
                titled(more, ["More settings"]).add_class("cf-more"),
            ]
        )
        self.add_class("cf-controls")

    def redraw(self, routine: bool) -> None:
        session = self._session
        self._status.value = small(self._status_text())
        if routine:
            return
        self._start.disabled, self._stop.disabled = session.live.running, not session.live.running
        if session.is_opening:  # the user may still be dragging
            return
        # What is being typed must survive a redraw, so only a change is sent to the controls.
        shown = (
            session.subject and session.subject.configuration,
            session.settings,
            session.error,
            session.typed_model,
            session.awaits_scenario,
        )
        if shown != self._shown:
            self._shown = shown
            self.controls.show(session.settings.replace(model=session.typed_model), session.subject)
            self._show_conditions()
            self._show_scenario()
            self._place_prompt()

    def _set(self, name: str, value: Any) -> None:
        with self._session.lock:
            self._shown = None  # whatever comes of it, the controls have to be put right
            try:
                self._session.set(changes_for(name, value), by_hand=True)
            except CflowError as error:
                self._session.refuse(str(error))

    def _model_entered(self) -> None:
        """Handle Enter in the model's box. Enter on a refused name tries it again, though the box
        has not changed."""
        with self._session.lock:
            if self._session.error and self._session.typed_model != self._session.settings.model:
                self._set("model", self._session.typed_model)

    def _status_text(self) -> str:
        job = WORKER.running
        if job and job.started_at and (kernel := kernels_in_progress()):
            return (
                f"Preparing kernel {kernel} ({time.monotonic() - job.started_at:.0f} s). The first "
                "start on a computer compiles them, in about ten seconds."
            )
        running = self._session.live.running
        # Stopped, it is drawn last when a job of its own leaves the agenda, so it names no other.
        is_own = job in self._session.agenda.pending.values()
        if job and job.pauses_drawing and (running or is_own):
            doing = job.doing[0].lower() + job.doing[1:]
            return f"Paused while {doing}." if running else f"Stopped. Results wait while {doing}."
        if not running:
            return "Stopped."
        if self._session.subject and self._session.speed_key in self._session.agenda.failures:
            return "These settings are not running."
        if WORKER.trainings:
            return "Paused while a model is being trained."
        return "Running."

    def _next_conditions(self) -> tuple[str, dict[str, Any]] | None:
        """The label of the button under the knobs, and the changes that it makes."""
        subject = self._session.subject
        if not subject or subject.fills_memory:
            return None
        values = subject.configuration.values
        is_mixture = bool(values["model"]) and subject.graph.has_experts
        if is_mixture and subject.on_disk and not subject.keeps_experts:
            return "Add a cache and lookahead", CACHED
        if is_mixture and subject.on_disk and values["expert_cache"] and not values["cache_bias"]:
            cached = max(round(values["expert_cache"] * subject.spec.experts), 1)
            return "Add a cache bias", {"cache_bias": BIAS, "cached_experts": cached}
        could_be_int8 = values["activations"] != "int8" and not all_floats(subject.model.quant)
        if subject.on_disk or could_be_int8:
            return TRY_ORDINARY, ORDINARY
        if values["size"] == WALL:
            return BACK_TO_SLOW_DISK, SLOW_DISK
        return ("Put the experts on disk", ON_DISK) if is_mixture else None

    def _show_conditions(self) -> None:
        offer = self._next_conditions()
        show_if(self._conditions, offer)
        self._conditions.description = offer[0] if offer else ""
        set_tooltip(self._conditions, _help_for(offer[1]) if offer else "")

    def _switch_conditions(self) -> None:
        """Do what the button under the knobs offers. The memory wall starts anew. Set against the
        slow disk, any move would look a gain."""
        session = self._session
        with session.lock:
            offer, opening = self._next_conditions(), session.history.opening
            if not offer or not opening:
                return
            if opening.values["size"] == session.settings.size == WALL:
                session.play(session.scenario, opening.settings.moved(**offer[1]), Consent.CLICK)
            else:
                session.set(offer[1])

    def _show_scenario(self) -> None:
        """Show the scenario's name and its steps. It lasts for as long as one of its hints is
        true."""
        session, scenario = self._session, self._session.scenario
        lasts = session.subject and scenario.hint(session.subject.configuration)
        name = _name_of(scenario) if lasts or session.awaits_scenario else _NONE_CHOSEN
        self.scenario.unobserve(self._scenario_chosen, "value")
        self.scenario.value = name
        self.scenario.observe(self._scenario_chosen, "value")
        self._steps.value = _steps_html(scenario.steps if lasts else (), session.history.visited)

    def _place_prompt(self) -> None:
        """Put the prompt's box in its place. In a chat it is the first question, so it comes out
        from behind More."""
        subject = self._session.subject
        in_sight = [self.controls.by_name["prompt"]] if subject and subject.is_chat else []
        others = (one for one in self.controls.group(large=False) if one not in in_sight)
        self._first_question.children, self._more.children = in_sight, [self.scenario, *others]

    def _scenario_chosen(self, change: Any) -> None:
        if scenario := SCENARIOS.get(change.new):
            self._shown = None
            self._on_play(scenario, Settings(**scenario.settings))

    def _reset(self) -> None:
        """What the user has asked the model stays, and so does the chat that follows from it."""
        session = self._session
        with session.lock:
            if opening := session.history.opening:
                asked = {name: getattr(session.current.settings, name) for name in TEXT_SETTINGS}
                session.apply(opening.settings.replace(**asked))


def _help_for(changes: dict[str, Any]) -> str:
    return DECLARATIONS["cache_bias"].help if "cache_bias" in changes else CONDITIONS_HELP


def _name_of(scenario: Scenario) -> str:
    return next((name for name, one in SCENARIOS.items() if one is scenario), _NONE_CHOSEN)


def _steps_html(steps: Sequence[Goal], visited: Sequence[Configuration]) -> str:
    """The steps to try, as a list that ticks itself off. A step is done once any settings have met
    it. The first that is not names its control in `data-next`, for the style sheet to point at."""
    done = [any(map(step.holds, visited)) for step in steps]
    items = []
    for number, step in enumerate(steps):
        marks = ""
        if done[number]:
            marks = ' class="cf-done"'
        elif all(done[:number]):
            marks = f' aria-current="step" data-next="{step.control}"'
        items.append(f'<li value="{number + 1}"{marks}>{escape(step.text)}</li>')
    return f'<ol class="cf-steps" aria-label="Steps to try">{"".join(items)}</ol>' if items else ""
