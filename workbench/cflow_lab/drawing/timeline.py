"""Measured timelines as a chart: rows of bars on one time axis, with a colour for each kind.

A token has many thousands of spans, and a chart has room for a few hundred. So each row is sampled,
as a sampling profiler would do, and only what is seen is drawn.
"""

from __future__ import annotations

import math
import random
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from cflow_lab.drawing.bars import FLOWING_LEGEND
from cflow_lab.drawing.charts import Axis, Chart, Trace, horizontal_bars
from cflow_lab.drawing.colours import BLOCK_TITLES, colour
from cflow_lab.drawing.numbers import number_text

if TYPE_CHECKING:
    from cflow.measure.timeline import Span, Timeline


# The kinds of span that are no node's work, by the names that `Timeline.share` takes.
READ, WAIT, DISK_STALL = "read", "wait", "disk stall"
# How an expert arrived, if not by a READ on demand. These are operators of the spans of that kind.
HIT, GUESS, WASTED = "hit", "guess", "wasted"
GUESSING = "guessing"  # a worker runs a later layer's router early
# A span's look gives it its colour. Here is each look's name, in the order of the legend.
LOOKS = {
    **BLOCK_TITLES,
    GUESSING: "guessing",
    "other": "other",
    WAIT: "waiting",
    DISK_STALL: "waiting for the disk",
    READ: "disk read",
    GUESS: "right guess",
    WASTED: "wasted read",
    HIT: "found in the cache",
}
_MERGED = {DISK_STALL: WAIT, GUESS: READ, WASTED: READ, GUESSING: "other"}  # in the compact chart
_SAMPLES = 600  # in a row of the compact chart: about one for each pixel


class Lane(NamedTuple):
    """One row of the chart. Its spans may be those of several threads."""

    label: str
    y: float  # in rows, from the top
    spans: Sequence[Span]
    thickness: float = 1  # in rows


class Piece(NamedTuple):
    """One bar: neighbouring spans that do the same thing."""

    lane: Lane
    look: str
    first: Span
    start_seconds: float
    seconds: float


def token_chart(recordings: Sequence[tuple[str, Timeline]], *, height: float) -> Chart:
    """A compact chart of some tokens. Each named token has a row for its computing and, if any
    token reads the disk, a row for its reads. The first is at the top. A row shows waiting only
    while no worker computes."""
    reads = [
        [s for s in one.spans if s.kind == READ and s.operator != HIT] for _, one in recordings
    ]
    lanes = []
    for n, ((name, timeline), its_reads) in enumerate(zip(recordings, reads, strict=True)):
        y = n * (2.4 if any(reads) else 1.2)
        work = [span for span in timeline.spans if span.kind != READ]
        lanes.append(Lane(name, y, work))
        if any(reads):
            lanes.append(Lane("disk", y + 1, its_reads))
    seconds = max((timeline.seconds for _, timeline in recordings), default=0)
    bars = [bar for lane in lanes for bar in pieces(lane, seconds / _SAMPLES, _merged_look)]
    traces = bar_traces(bars, lambda bar: LOOKS[bar.look])
    return lanes_chart(traces, lanes, seconds, height=height)


def milliseconds(seconds: float) -> str:
    return f"{number_text(1e3 * seconds)} ms"


def look_of(span: Span) -> str:
    if span.kind == READ:
        return span.operator
    if span.operator.startswith("guess "):
        return GUESSING
    return span.kind if span.kind in LOOKS else "other"


def _merged_look(span: Span) -> tuple[str]:
    look = look_of(span)
    return (_MERGED.get(look, look),)


def pieces(
    lane: Lane, step_seconds: float, identity: Callable[[Span], tuple[str, ...]]
) -> Iterator[Piece]:
    """The bars of a row that is sampled once in each step. Neighbours of the same `identity`,
    whose first item is their look, become one bar. Where threads overlap, waits lie underneath."""
    steps = math.ceil(max((span.end_seconds for span in lane.spans), default=0) / step_seconds)
    # Evenly spaced samples would beat against the rhythm of the layers, and show false stripes.
    jitter = random.Random(0)
    moments = [(n + jitter.random()) * step_seconds for n in range(steps)]
    seen: dict[int, Span] = {}  # by the number of the sample
    hidden_first = {WAIT: 0, DISK_STALL: 1, WASTED: 1}
    for span in sorted(lane.spans, key=lambda span: hidden_first.get(span.operator, 2)):
        numbers = bisect(moments, span.start_seconds), bisect(moments, span.end_seconds)
        seen.update(dict.fromkeys(range(*numbers), span))

    def edge(n: int) -> float:
        """The moment between what samples n - 1 and n see. It is exact, unless something lies
        unseen there."""
        ends = [seen[n - 1].end_seconds] if n - 1 in seen else []
        ends += [max(seen[n].start_seconds, 0)] if n in seen else []
        return min(max(n * step_seconds, min(ends)), max(ends))

    for what, run in groupby(range(steps), lambda n: identity(seen[n]) if n in seen else None):
        if what is not None:
            samples = list(run)
            start, end = edge(samples[0]), edge(samples[-1] + 1)
            yield Piece(lane, what[0], seen[samples[0]], start, end - start)


def bar_traces(
    bars: Sequence[Piece],
    hover: Callable[[Piece], str],
    click: Callable[[Piece], str] | None = None,
) -> list[Trace]:
    """One trace for each look. A bar's length follows its `hover` text."""
    by_look = defaultdict(list)
    for bar in bars:
        by_look[bar.look].append(bar)
    traces = []
    for look in filter(by_look.__contains__, LOOKS):
        own = by_look[look]
        filled = 0.4 if look == WASTED else 0.88  # of a row. Colour is then not the only cue
        trace = horizontal_bars(
            LOOKS[look],
            colour(look),
            [f"{hover(bar)}: {milliseconds(bar.seconds)}" for bar in own],
            y=[bar.lane.y for bar in own],
            base=[round(1e3 * bar.start_seconds, 5) for bar in own],
            x=[round(1e3 * bar.seconds, 5) for bar in own],
            width=[round(filled * bar.lane.thickness, 2) for bar in own],
        )
        trace["marker"]["line"] = {"width": 0}
        traces.append(trace | ({"customdata": list(map(click, own))} if click else {}))
    return traces


def lanes_chart(
    traces: Sequence[Trace], lanes: Sequence[Lane], seconds: float, *, height: float
) -> Chart:
    """A chart of bars in rows. The time axis runs from 0 to `seconds`."""
    time = Axis("time in one token (ms)", span=(0, 1e3 * seconds)).layout()
    rows = Axis("", ticks=[(lane.y, f"{lane.label} ") for lane in lanes if lane.label]).layout()
    rows["range"] = [max((lane.y for lane in lanes), default=0) + 0.6, -0.6]
    layout = {
        "barmode": "overlay",
        "xaxis": time | {"ticklen": 3},
        "yaxis": rows | {"showgrid": False, "fixedrange": True, "tickfont": {"size": 11}},
        "legend": FLOWING_LEGEND | {"font": {"size": 11}},
        "margin": {"t": 0, "b": 8},
        "minreducedheight": 30,  # otherwise plotly lets the legend cover a low chart
    }
    return Chart(traces, layout, height=height)
