"""Simulated cache misses of the tiled layout, beside those of row-major."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cflow.host.units import size_text
from cflow.weights.tiles import ROW_MAJOR, tile_name
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.bars import Unit, stacked_bars
from cflow_lab.drawing.markup import count_text
from cflow_lab.session.jobs import Job
from cflow_lab.session.questions import misses
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.views.caches.cache_view import CacheView, machine_text
from cflow_lab.views.caches.misses import ask_papers_matrix, level_bar, level_row, simulator_method

if TYPE_CHECKING:
    from cflow.analysis.misses import Misses
    from cflow.host.machine import Machine
    from cflow.model.graph import Graph


_SAME = 1.05  # a smaller ratio of misses is called no difference


@question("Simulating row-major", depends_on={*misses.depends_on} - {"tile_rows", "tile_columns"})
def _row_major_misses(subject: Subject, job: Job, *changes: tuple[str, Any]) -> Misses:
    return misses.compute(subject, job, ("tile", ROW_MAJOR), *changes)


class TilesAgainstRowsView(CacheView):
    def _build(self) -> list[Any]:
        paper = [] if self._alone else [self._panel(lambda: ask_papers_matrix(self._session))]
        return [self._panel(self._answer), *paper]

    def _answer(self) -> Answer:
        subject = self._subject
        tile = subject.settings.tile_rows, subject.settings.tile_columns
        changes = [("tile", tile)] if subject.settings.row_major else []
        tiled = self._session.ask(misses, *changes, *self._on_machine)
        row_major = self._session.ask(_row_major_misses, *self._on_machine)
        size = _widest_activations_bytes(subject.graph, subject.engine_options["activations"])
        return tiles_against_rows_answer(tiled, row_major, tile_name(tile), size, self._machine)


def _widest_activations_bytes(graph: Graph, activations: str) -> int:
    columns = max(tensor.shape[1] for tensor in graph.tensors.values() if tensor.kind == "matrix")
    return columns * 4 if activations == "f32" else columns * 40 // 32


def tiles_against_rows_answer(
    tiled: Misses, row_major: Misses, tile: str, activations_bytes: int, machine: Machine
) -> Answer:
    title, reason = _verdict(
        max(row_major.l1, 1) / max(tiled.l1, 1),
        tile,
        size_text(activations_bytes),
        size_text(machine.caches[0].size_bytes),
        fits=activations_bytes < machine.caches[0].size_bytes,
    )
    layouts = {"row-major": row_major, "tiled": tiled}
    cases = [(name, layouts[name], level) for level in range(len(tiled.levels)) for name in layouts]
    bars = [level_bar(f"L{level + 1}, {name}", misses, level) for name, misses, level in cases]
    return Answer(
        title,
        f"Simulated for {machine_text(machine)}. {reason}",
        [stacked_bars(bars, Unit("cache misses per token", count_text), row_height=19)],
        f"{simulator_method(tiled)} Row-major reads the whole vector of activations again for "
        "every row. A tile needs only a slice of it, for many rows. Each weight misses once in "
        "either layout.",
        [level_row(name, misses, level) for name, misses, level in cases],
    )


def _verdict(saving: float, tile: str, vector: str, l1: str, *, fits: bool) -> tuple[str, str]:
    """What tiles do to the L1 misses, and why."""
    if saving > _SAME:
        title = f"Row-major has {saving:.2f}× as many L1 misses as {tile} tiles"
        return title, f"{vector} of activations do not stay in an L1 of {l1}."
    if fits:
        reason = f"All {vector} of activations fit in an L1 of {l1} anyway."
    else:
        reason = "The tiles are too wide or too flat to reuse activations."
    if saving > 1 / _SAME:
        return f"{tile} tiles have about as many L1 misses as row-major", reason
    return f"{tile} tiles have {1 / saving - 1:.0%} more L1 misses than row-major", reason
