"""Simulated cache misses: tiled beside row-major, and where they come from."""

from collections.abc import Iterable, Sequence

from cflow.analysis.lru import CAUSES
from cflow.analysis.misses import Misses
from cflow.host.machine import Machine
from cflow.host.units import size_text
from cflow.measure.counters import Counters
from cflow.model.graph import Graph
from cflow_lab.figures.markup import bar, bars, count_text, heading, key, small, table

_SAME = 1.05  # a smaller ratio of misses is called no difference
_MOST_OPERATORS, _MOST_THREADS = 7, 4
_PAPER_MISSES = {"row-major": 19.3e6, "tiled": 2.64e6}


def widest_activations_bytes(graph: Graph, activations: str) -> int:
    columns = max(tensor.shape[1] for tensor in graph.tensors.values() if tensor.kind == "matrix")
    return columns * 4 if activations == "f32" else columns * 40 // 32


def misses_panel(
    tiled: Misses, row_major: Misses, tile: str, activations_bytes: int, machine: Machine
) -> str:
    answer, reason = _verdict(
        row_major.l1 / max(tiled.l1, 1), tile, activations_bytes, machine.caches[0].size_bytes
    )
    full = max(tiled.l1, row_major.l1, 1)
    rows = []
    for level in range(len(tiled.levels)):
        for name, misses in (("tiled", tiled), ("row-major", row_major)):
            parts = {cause: float(counts[level]) for cause, counts in misses.by_cause.items()}
            hover = ", ".join(f"{cause} {count:,.0f}" for cause, count in parts.items())
            total = count_text(misses.levels[level])
            rows.append(bar(f"L{level + 1} {name}", parts, full, total, hover))
    note = small(f"{_basis(tiled)}, per token. {reason}")
    return heading(answer) + bars(rows) + key(CAUSES) + note


def _verdict(saving: float, tile: str, activations_bytes: int, l1_bytes: int) -> tuple[str, str]:
    """What tiles do to the L1 misses, and why."""
    widest = f"the widest activations ({size_text(activations_bytes)})"
    l1 = f"L1 ({size_text(l1_bytes)})"
    if saving > _SAME:
        reason = f"Row-major reads {widest} again for every row, and {l1} cannot keep them."
        return f"{tile} tiles cut L1 misses {saving:.2f}×", reason
    if activations_bytes < l1_bytes:
        reason = f"Even {widest} fit in {l1}, and each weight misses once either way."
    else:
        reason = f"These tiles are too wide or too flat to keep {widest} in {l1}."
    if saving > 1 / _SAME:
        return f"{tile} tiles save no L1 misses here", reason
    return f"{tile} tiles add {1 / saving - 1:.0%} L1 misses", reason


def _basis(misses: Misses) -> str:
    return "Simulated from a sample" if misses.sampled else "Simulated"


def breakdown(misses: Misses) -> str:
    cause, counts = max(misses.by_cause.items(), key=lambda item: item[1][0])
    share = counts[0] / max(misses.l1, 1)
    answer = f"{share:.0%} of a token's {count_text(misses.l1)} L1 misses are for {cause}"
    detail = f"{_basis(misses)} for {misses.machine}: read misses, in cache lines."
    operators = sorted(misses.by_operator.items(), key=lambda item: -item[1][0])
    if rest := [counts for _, counts in operators[_MOST_OPERATORS:]]:
        operators[_MOST_OPERATORS:] = [("all others", tuple(map(sum, zip(*rest, strict=True))))]
    threads = [(f"worker {n}", counts) for n, counts in enumerate(misses.by_thread[:_MOST_THREADS])]

    def by(what: str, rows: Iterable[tuple[str, Sequence[int]]]) -> str:
        levels = [f"L{level + 1}" for level in range(len(misses.levels))]
        return table([what, *levels], [(name, *counts) for name, counts in rows])

    left = by("operator", operators)
    right = by("cause", misses.by_cause.items()) + by("thread", threads)
    columns = f'<div class="cf-columns"><div>{left}</div><div>{right}</div></div>'
    return heading(answer, detail) + columns


def papers_matrix_panel(row_major: Misses, tiled: Misses, tile: str) -> str:
    ours = {"row-major": row_major, "tiled": tiled}
    full = 1.02 * max(*_PAPER_MISSES.values(), row_major.l1, tiled.l1)
    rows = []
    for name, misses in ours.items():
        parts = {cause: float(counts[0]) for cause, counts in misses.by_cause.items()}
        hover = f"The paper: {count_text(_PAPER_MISSES[name])}"
        rows.append(bar(name, parts, full, count_text(misses.l1), hover, _PAPER_MISSES[name]))
    title = heading(
        f"On the paper's own matrix, {tile} tiles cut L1 misses {row_major.l1 / tiled.l1:.2f}×; "
        "it reports 7.29×",
        "Simulated: 8192×32768 in Q4_0, f32 activations, the Xeon's caches. The ticks are the "
        "paper's hardware counts.",
    )
    return title + bars(rows) + key(["weights", "activations"])


def counters_panel(counted: Counters, simulated: Misses) -> str:
    if not counted.counts:
        reasons = "; ".join(dict.fromkeys(counted.unavailable.values()))
        return heading("Hardware counters are unavailable here", f"The reason: {reasons}.")
    beside = {"L1 read misses": simulated.l1, "last-level read misses": simulated.levels[-1]}
    measured: dict[str, int | str] = {name: round(count) for name, count in counted.counts.items()}
    measured |= {name: f"unavailable: {why}" for name, why in counted.unavailable.items()}
    rows = [(name, beside.get(name, ""), count) for name, count in measured.items()]
    return table(["per token", "simulated", "measured"], rows)
