"""Simulated cache misses: tiled beside row-major, and where they come from."""

from collections.abc import Iterable, Mapping, Sequence

from cflow.analysis.misses import Misses
from cflow.host.machine import Machine
from cflow.host.units import size_text
from cflow.measure.counters import Counters
from cflow.model.graph import Graph
from cflow_lab.drawing.answer import Answer, Row
from cflow_lab.drawing.bars import Bar, stacked_bars
from cflow_lab.drawing.markup import count_text, table

_SAME = 1.05  # a smaller ratio of misses is called no difference
_MOST_OPERATORS = 8
_PAPER_MISSES = {"row-major": 19.3e6, "tiled": 2.64e6}
_SIMULATOR = (
    "The simulator replays the addresses that the kernels read, through caches that evict the "
    "least recently used line (LRU). A miss is a read of a 64-byte line that is not in the cache."
)


def widest_activations_bytes(graph: Graph, activations: str) -> int:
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
    bars = [_bar(f"L{level + 1}, {name}", misses, level) for name, misses, level in cases]
    return Answer(
        title,
        f"Simulated, per token. {reason}",
        [stacked_bars(bars, row_height=18)],
        f"{_method(tiled)} Row-major reads the whole vector of activations again for every row. A "
        "tile needs only a slice of it, for many rows. Each weight misses once in either layout.",
        [_row(name, misses, level) for name, misses, level in cases],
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


def _method(misses: Misses) -> str:
    sample = " Only the start of each large matrix was replayed, and its counts were scaled up."
    return f"{_SIMULATOR} The caches are those of {misses.machine}.{sample * misses.sampled}"


def _bar(label: str, misses: Misses, level: int) -> Bar:
    parts = {cause: counts[level] for cause, counts in misses.by_cause.items()}
    hover = ", ".join(f"{cause}: {count:,}" for cause, count in parts.items())
    return Bar(label, parts, f"{count_text(misses.levels[level])} misses", hover)


def _row(layout: str, misses: Misses, level: int) -> Row:
    causes = {
        f"{cause.lower().replace(' ', '_')}_misses": counts[level]
        for cause, counts in misses.by_cause.items()
    }
    return {"layout": layout, "level": f"L{level + 1}", "misses": misses.levels[level], **causes}


def papers_matrix_answer(row_major: Misses, tiled: Misses, tile: str) -> Answer:
    layouts = {"row-major": row_major, "tiled": tiled}
    bars = []
    for name, misses in layouts.items():
        bar, counted = _bar(f"L1, {name}", misses, 0), _PAPER_MISSES[name]
        hover = f"{bar.hover}. The paper counted {count_text(counted)} in all."
        bars.append(bar._replace(hover=hover, tick=counted))
    return Answer(
        f"On the paper's matrix, row-major has {row_major.l1 / tiled.l1:.2f}× as many L1 misses as "
        f"{tile} tiles; the paper reports 7.29×",
        "Simulated for one 8192×32768 matrix and the caches of the paper's Xeon.",
        [stacked_bars(bars, tick_name="the paper's hardware count", row_height=26)],
        f"{_method(tiled)} As in the paper, the weights are Q4_0 and the activations are f32.",
        [{**_row(name, layouts[name], 0), "paper_misses": _PAPER_MISSES[name]} for name in layouts],
    )


def breakdown_answer(misses: Misses) -> Answer:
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
    return Answer(
        f"{counts[0] / max(misses.l1, 1):.0%} of a token's {count_text(misses.l1)} L1 misses "
        f"come from reading the {cause}",
        f"Simulated for the caches of {misses.machine}.",
        [stacked_bars([_bar("all operators", misses, 0), *_operator_bars(operators)])],
        _method(misses),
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
        yield Bar(
            name, {"one operator, any cause": levels[0]}, f"{count_text(levels[0])} misses", hover
        )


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
        method=f"{_method(simulated)} It has no hardware prefetcher, and a real CPU has.",
        rows=rows,
        table_html=table(["per token", "simulated", "measured"], lines),
    )
