"""What the views share that measure the loaded model against its original."""

from typing import Any

import ipywidgets as widgets

from cflow.errors import require
from cflow_lab.drawing.answer import Answer
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.memory import WORKBENCH_BYTES, budget_bytes
from cflow_lab.session.original import Original, Outline
from cflow_lab.session.results import Question
from cflow_lab.views.quality.repair import repair
from cflow_lab.views.quality.scoring import COUNT_ROUNDING, original_outline
from cflow_lab.widgets.panel import Content
from cflow_lab.widgets.view import View


class OriginalView(View):
    """A view that knows which model is the original, and how to say so."""

    _reading: tuple[Question[Any], ...] = ()  # their work is given up when a control moves

    def _original_of(self, configuration: Configuration) -> Original:
        """The original of those settings. A repair that was made here knows its original, even if
        that is only in memory."""
        for _, made in self._session.results.newest(repair):
            if str(made.path) == configuration.settings.model:
                return made.original
        return Original.of(configuration, self._session.shelf)

    @property
    def _original(self) -> Original:
        require(
            self._subject.writer,
            f"There is no quality to measure. {self._subject.why_no_writer} Choose the size tiny, "
            "or open a trained model.",
        )
        return self._original_of(self._subject.configuration)

    def _outline(self) -> Outline:
        return self._session.ask(original_outline, self._original)

    def _known_outline(self) -> Outline | None:
        if not self._subject.writer:
            return None
        return self._session.peek(original_outline, self._original)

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
        name = self._original.name
        return name if self._subject.settings.model else f"the shipped checkpoint “{name}”"


class ComparingView(OriginalView):
    """A view that can count the rounding of the weights as a change, if a second copy fits in
    memory."""

    def _rounding_switch(self) -> Any:
        self._rounding = widgets.Checkbox(
            True, description=COUNT_ROUNDING, indent=False, layout={"width": "auto"}
        )
        self._rounding.observe(lambda _: self._ask_anew(), "value")
        return self._rounding

    def _update_controls(self) -> None:
        outline = self._known_outline()
        self._rounding.disabled = not outline or bool(self._no_room(outline))

    def _no_room(self, outline: Outline) -> str:
        """Why the original cannot run as it is stored, or "" if it can."""
        assert self._subject.writer
        model = self._subject.writer.model
        if model.quant == outline.quant and not self._subject.expert_quant:
            return ""
        ours, room = model.layout().size_bytes, budget_bytes(self._subject.settings)
        if outline.size_bytes + ours + WORKBENCH_BYTES <= room:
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
        """Cautions about the comparison, as an answer without numbers so that a report carries
        them."""
        writer, outline = self._subject.writer, self._known_outline()
        if not writer or not outline:
            return ""
        remark = self._no_room(outline)
        if outline.is_repaired and not self._original.repaired_in:
            remark = (
                f"{self._original.name} is a repair, and the model that it was made from is not "
                "known here, or has changed. So the repair itself is taken as the original. To "
                f"compare the two, use cflow.divergence. {remark}"
            ).strip()
        if writer.checkpoint not in ("", self._original.source):
            remark = (
                f"These settings run another checkpoint, {writer.checkpoint}, which was trained "
                "separately. So the KL also counts how any two training runs differ, and "
                "perplexity is the fairer figure."
            )
        return Answer("", remark) if remark else ""
