"""Simulated cache misses: where they come from, and how they compare with hardware counts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

import cflow
from cflow.weights.tiles import ROW_MAJOR, Tile, tile_name
from cflow_lab.drawing.answer import Answer, Row
from cflow_lab.drawing.bars import Bar, Unit, stacked_bars
from cflow_lab.drawing.colours import PLUM
from cflow_lab.drawing.markup import count_text, table
from cflow_lab.session.jobs import Job
from cflow_lab.session.questions import misses
from cflow_lab.session.results import question
from cflow_lab.session.session import Session
from cflow_lab.session.subject import Subject
from cflow_lab.views.caches.cache_view import CacheView, machine_text
from cflow_lab.widgets.assembly import button
from cflow_lab.widgets.panel import Content

if TYPE_CHECKING:
    from cflow.analysis.misses import Misses
    from cflow.host.machine import Machine
    from cflow.measure.counters import Counters


_MOST_OPERATORS = 8
_PAPER_MISSES = {"row-major": 19.3e6, "tiled": 2.64e6}
_SIMULATOR = (
    "The simulator replays the addresses that the kernels read, through caches that evict the "
    "least recently used line (LRU). A miss is a read of a line that is not in the cache."
)
_GIVEN = "given"
_MACHINES = [
    ("this computer", ""),
    ("the paper's Xeon E5-2650", "xeon-e5-2650"),
    ("the paper's r6i.8xlarge", "r6i.8xlarge"),
]


@question("Simulating the paper's matrix", depends_on=())
def _papers_matrix(_: Subject, job: Job, tile: Tile) -> Misses:
    return cflow.matvec_misses(
        8192, 32768, tile=tile, activations="f32", machine="xeon-e5-2650", progress=job
    )


@question("Reading the counters", timing="paused")
def _counters(subject: Subject, job: Job) -> tuple[Counters, Misses]:
    with subject.engine(job, context=32) as engine:
        counted = cflow.counters(engine)
    return counted, cflow.misses(subject.model, position=8, progress=job, **subject.engine_options)


def ask_papers_matrix(session: Session) -> Answer:
    settings = session.current.settings
    tile = settings.tile_rows, settings.tile_columns  # also while row-major is ticked
    tiled = session.ask(_papers_matrix, tile)
    row_major = session.ask(_papers_matrix, ROW_MAJOR)
    return papers_matrix_answer(row_major, tiled, tile_name(tile))


class MissesView(CacheView):
    def _build(self) -> list[Any]:
        self._choice = widgets.Dropdown(options=_MACHINES, description="caches of")
        self._cold = widgets.Checkbox(description="start from empty caches", indent=False)
        self._redraw_on_change(self._choice, self._cold)
        parts = [
            widgets.HBox([self._choice, self._cold]),
            self._panel(self._answer),
            button("Read this CPU's own miss counters", lambda: self._session.run(_counters)),
            self._panel(self._counted, has_data=False),
        ]
        if self._alone:
            parts.append(self._panel(lambda: ask_papers_matrix(self._session), has_data=False))
        return parts

    def simulate(self, machine: Machine) -> None:
        super().simulate(machine)
        self._choice.options = [*_MACHINES, (machine.name, _GIVEN)]
        self._choice.value = _GIVEN

    def _answer(self) -> Answer:
        changes: list[tuple[str, Any]] = [("warm", False)] if self._cold.value else []
        chosen = self._choice.value
        machine = self._machine if chosen == _GIVEN else cflow.machine(chosen or None)
        if chosen:  # otherwise the first screen's result serves
            changes.append(("machine", machine))
        return breakdown_answer(self._session.ask(misses, *changes), machine)

    def _counted(self) -> Content:
        result = self._on_request(_counters)
        return counters_answer(*result) if result else ""


def simulator_method(misses: Misses) -> str:
    sample = " Only the start of each large matrix was replayed, and its counts were scaled up."
    return f"{_SIMULATOR} The caches are those of {misses.machine}.{sample * misses.sampled}"


def level_bar(label: str, misses: Misses, level: int) -> Bar:
    parts = {cause: counts[level] for cause, counts in misses.by_cause.items()}
    return Bar(label, parts)


def level_row(layout: str, misses: Misses, level: int) -> Row:
    causes = {
        f"{cause.lower().replace(' ', '_')}_misses": counts[level]
        for cause, counts in misses.by_cause.items()
    }
    return {"layout": layout, "level": f"L{level + 1}", "misses": misses.levels[level], **causes}


def papers_matrix_answer(row_major: Misses, tiled: Misses, tile: str) -> Answer:
    layouts = {"row-major": row_major, "tiled": tiled}
    bars = [
        level_bar(name, misses, 0)._replace(tick=_PAPER_MISSES[name])
        for name, misses in layouts.items()
    ]
    unit = Unit("L1 misses in one matrix-vector product", count_text)
    return Answer(
        f"On the paper's matrix, row-major has {row_major.l1 / tiled.l1:.2f}× as many L1 misses as "
        f"{tile} tiles; the paper reports 7.29×",
        "Simulated for one 8192×32768 matrix and the caches of the paper's Xeon.",
        [stacked_bars(bars, unit, tick_name="the paper's hardware count", tick_tint=PLUM)],
        f"{simulator_method(tiled)} As in the paper, weights are Q4_0 and activations are f32.",
        [
            {**level_row(name, layouts[name], 0), "paper_misses": _PAPER_MISSES[name]}
            for name in layouts
        ],
    )


def breakdown_answer(misses: Misses, machine: Machine) -> Answer:
    cause, counts = max(misses.by_cause.items(), key=lambda item: item[1][0])
    operators = dict(sorted(misses.by_operator.items(), key=lambda item: -item[1][0]))
    threads = {f"worker {number}": levels for number, levels in enumerate(misses.by_thread)}
    groups = {"operator": operators, "cause": misses.by_cause, "thread": threads}
    names = [f"L{level + 1}" for level in range(len(misses.levels))]
    tables = "".join(
        f"<div>{table([what, *names], [(name, *levels) for name, levels in group.items()])}</div>"
        for what, group in groups.items()
    )
    rows = [
        {"operator": name, **dict(zip(("l1", "l2", "l3"), (*levels, None, None), strict=False))}
        for name, levels in operators.items()
    ]
    bars = [level_bar("all operators", misses, 0), *_operator_bars(operators)]
    return Answer(
        f"{counts[0] / max(misses.l1, 1):.0%} of a token's {count_text(misses.l1)} L1 misses "
        f"come from reading the {cause}",
        f"Simulated for the caches of {machine_text(machine)}.",
        [stacked_bars(bars, Unit("L1 misses per token", count_text))],
        simulator_method(misses),
        rows,
        '<details><summary class="cf-caption">Every cache level, by operator, cause and thread'
        f'</summary><div class="cf-columns">{tables}</div></details>',
    )


def _operator_bars(operators: Mapping[str, Sequence[int]]) -> Iterable[Bar]:
    shown = list(operators.items())
    if len(shown) > _MOST_OPERATORS:
        rest = [levels for _, levels in shown[_MOST_OPERATORS - 1 :]]
        shown[_MOST_OPERATORS - 1 :] = [("all others", tuple(map(sum, zip(*rest, strict=True))))]
    for name, levels in shown:
        hover = ", ".join(f"L{level}: {count:,}" for level, count in enumerate(levels, 1))
        yield Bar(name, {"one operator, any cause": levels[0]}, hover)


def counters_answer(counted: Counters, simulated: Misses) -> Answer:
    beside = {"L1 read misses": simulated.l1, "last-level read misses": simulated.levels[-1]}
    rows = [
        {
            "event": name,
            "simulated_per_token": beside.get(name),
            "measured_per_token": counted.counts.get(name),
            "why_unavailable": counted.unavailable.get(name, ""),
        }
        for name in (*counted.counts, *counted.unavailable)
    ]
    if not counted.counts:
        reasons = "; ".join(dict.fromkeys(counted.unavailable.values()))
        title = "This computer does not let us read its hardware counters"
        return Answer(title, f"Nothing was measured: {reasons}.", rows=rows)
    title = "The CPU counted some events, but it cannot count L1 misses"
    if (l1 := counted.counts.get("L1 read misses")) is not None:
        title = (
            f"The CPU counted {count_text(l1)} L1 misses a token, "
            f"and the simulator {count_text(simulated.l1)}"
        )
    measured: dict[str, int | str] = {name: round(count) for name, count in counted.counts.items()}
    measured |= {name: f"unavailable: {why}" for name, why in counted.unavailable.items()}
    lines = [(name, beside.get(name, ""), count) for name, count in measured.items()]
    return Answer(
        title,
        "Measured by the CPU's performance counters, beside the simulated counts.",
        method=f"{simulator_method(simulated)} It has no hardware prefetcher, and a real CPU has.",
        rows=rows,
        table_html=table(["per token", "simulated", "measured"], lines),
    )
