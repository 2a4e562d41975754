"""The DAG, which can be zoomed. Clicks on a block show its details, and delay it."""

from __future__ import annotations

from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import ipywidgets as widgets

from cflow.model.hyperparameters import PerLayer, per_layer
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.dag import subject_dag
from cflow_lab.drawing.markup import escape, link
from cflow_lab.session import questions
from cflow_lab.session.settings import Settings
from cflow_lab.session.subject import Subject
from cflow_lab.views.caches.cache_view import CacheView, machine_text
from cflow_lab.views.overview.node_details import node_details
from cflow_lab.widgets.assembly import button

if TYPE_CHECKING:
    from cflow.measure.timeline import Timeline
    from cflow.model.nodes import Node


_QUICK_BYTES = 400e6  # a click on a node starts no larger model just to time it
_MOST_ZOOM = 16


class Toggle(NamedTuple):
    knob: str
    value: PerLayer  # the setting's new value
    delay: int  # the layer's new delay


def toggle_for(node: Node, subject: Subject, settings: Settings) -> Toggle | None:
    """What a click on a block would change. A layer with no delay gets the longest that another
    has, or 1. `settings` may be ahead of the subject's, if the last click has not been drawn
    yet."""
    knob = node.delay_knob
    if not knob or not subject.can_delay(knob):
        return None
    asked = getattr(settings, knob)
    is_listed = isinstance(asked, tuple) and len(asked) == subject.spec.layers
    delays = list(asked if is_listed else per_layer(subject.spec, knob))
    delays[node.layer] = 0 if delays[node.layer] else max(*delays, 1)
    is_even = len(set(delays)) == 1 and not (settings.layer_range and delays[0])
    return Toggle(knob, delays[0] if is_even else tuple(delays), delays[node.layer])


class DagView(CacheView):
    def _build(self) -> list[Any]:
        self._zoom = 1
        self._selected = ""
        self._undo: tuple[str, Settings, dict[str, Any]] | None = None  # node, settings, way back
        self._zoom_out = button("−", lambda: self._zoom_by(0.5), tooltip="Zoom out")
        self._zoom_in = button("+", lambda: self._zoom_by(2), tooltip="Zoom in")
        zoom = widgets.HBox([self._zoom_out, self._zoom_in]).add_class("cf-zoom")
        picture = self._panel(self._dag).add_class("cf-dag")
        details = self._panel(self._details, live=True).add_class("cf-node")
        return [widgets.VBox([picture, widgets.HBox([details, zoom])]).add_class("cf-graph")]

    def _update_controls(self) -> None:
        self._zoom_out.disabled = self._zoom == 1
        self._zoom_in.disabled = self._zoom == _MOST_ZOOM

    def _clicked(self, verb: str, argument: str) -> None:
        """Select or delay a block. A first click on a block shows its details. Each further one
        delays it, or undoes it."""
        if verb == "node" and argument != self._selected:
            self._selected = argument
        elif verb in ("node", "delay") and not self._toggle_delay(argument):
            self._selected = ""

    def _toggle(self, name: str) -> Toggle | None:
        subject, settings = self._subject, self._session.settings
        which = attrgetter("preset", "size", "model")  # another model may be on its way
        if name not in subject.sizes.by_node or which(settings) != which(subject.settings):
            return None
        return toggle_for(subject.graph[name], subject, settings)

    def _toggle_delay(self, name: str) -> bool:
        session, toggle = self._session, self._toggle(name)
        if not toggle:
            return False
        if getattr(node := self._subject.graph[name], "stronger", 0):
            self._selected = name = node.name.removeprefix("late_")  # its own block may now go
        if self._undo and self._undo[:2] == (name, session.settings):
            session.set(self._undo[2], by_hand=True)
            self._undo = None
        else:
            way_back = {toggle.knob: getattr(session.settings, toggle.knob)}
            session.set({toggle.knob: toggle.value}, by_hand=True)
            self._undo = name, session.settings, way_back
        return True

    def _delay_link(self, name: str) -> str:
        toggle = self._toggle(name)
        if not toggle:
            return ""
        is_undo = self._undo and self._undo[:2] == (name, self._session.settings)
        action = "Undo" if is_undo else "Delay it" if toggle.delay else "Remove its delay"
        return " " + link(f"{action} (or click it again)", f"delay:{name}")

    def _zoom_by(self, factor: float) -> None:
        self._zoom = int(min(max(self._zoom * factor, 1), _MOST_ZOOM))
        self.redraw()

    def _dag(self) -> Answer:
        return subject_dag(self._subject, zoom=self._zoom, selected=self._selected)

    def _details(self) -> str:
        subject, session, name = self._subject, self._session, self._selected
        if name not in subject.sizes.by_node:
            kinds = {"dense_delay": "a dense FFN", "expert_delay": "experts"}
            blocks = " or ".join(words for knob, words in kinds.items() if subject.can_delay(knob))
            again = f" Click {blocks} again to delay it." if blocks else ""
            return f"Click a block for its bytes and time.{again}"
        node, sizes = subject.graph[name], subject.sizes.by_node[name]
        misses = session.peek(questions.misses, *self._on_machine)
        details = node_details(node, sizes, misses, self._timeline())
        if self._given_machine:
            details += escape(f" Misses are those of {machine_text(self._machine)}.")
        return details + self._delay_link(name)

    def _timeline(self) -> Timeline | None:
        """A measured token of the current settings. One is recorded if nothing is running."""
        subject, session = self._subject, self._session
        if speed := session.results.speed(subject.configuration):
            return speed.timeline
        if not session.live.running and subject.sizes.weight_bytes < _QUICK_BYTES:
            session.agenda.want(questions.recording, subject)
        recorded = session.results.get(questions.recording, subject.configuration)
        return recorded[0] if recorded else None
