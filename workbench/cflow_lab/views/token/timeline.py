"""One token's tasks on each thread. Clicking one lights its node in the DAG, and the reverse."""

from __future__ import annotations

import json
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import islice
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from cflow import CflowError
from cflow.measure.machine.this_machine import known_machine
from cflow_lab.drawing.answer import Answer, Picture
from cflow_lab.drawing.charts import Chart, Trace, hovering, plain
from cflow_lab.drawing.colours import colour
from cflow_lab.drawing.dag import dag
from cflow_lab.drawing.markup import counted, listed
from cflow_lab.drawing.timeline import (
    DISK_STALL,
    GUESS,
    HIT,
    LOOKS,
    READ,
    WAIT,
    WASTED,
    Lane,
    Piece,
    bar_traces,
    lanes_chart,
    look_of,
    milliseconds,
    pieces,
)
from cflow_lab.session import questions
from cflow_lab.session.configuration import STEP_SETTINGS
from cflow_lab.widgets.assembly import button
from cflow_lab.widgets.download import Download
from cflow_lab.widgets.view import View

if TYPE_CHECKING:
    from cflow.measure.timeline import Span, Timeline
    from cflow.model.graph import Graph


_READ_LANES = {"cache": {HIT}, "guesses": {GUESS, WASTED}, "disk": {READ}}
_EARLIER_READ_LANES = {"disk": {GUESS, WASTED, READ}}
_MOST_WORKERS = 8  # that are drawn
_SAMPLES, _EARLIER_SAMPLES = 3000, 1000  # that a recording's rows share
_WORKER_ROWS, _EARLIER_WORKER_ROWS = 3, 1  # the most room that its workers get
_ROW_HEIGHT, _ALL_ROWS_HEIGHT = 28, 150  # at most, in pixels
_EARLIER_RECORDINGS = 2


class TimelineView(View):
    _selected = ""  # the node that was clicked

    def _build(self) -> list[Any]:
        again = button("Record again", lambda: self._session.run(questions.recording))
        download = Download("Download for Perfetto", "token.json", self._trace_file)
        return [self._panel(self._answer), widgets.HBox([again, download])]

    def _answer(self) -> Answer:
        session, subject = self._session, self._subject
        now = subject.configuration
        timeline, storage_mode = session.ask(questions.recording)
        # Another model's token may be a thousand times as long, and could not share the axis.
        others = (
            (of, recorded[0])
            for of, recorded in session.results.newest(questions.recording)
            if of.name == now.name and of.key(STEP_SETTINGS) != now.key(STEP_SETTINGS)
        )
        earlier = list(islice(others, _EARLIER_RECORDINGS))
        recordings = [
            (now.changes(earlier[0][0], among=STEP_SETTINGS) if earlier else "", timeline)
        ]
        recordings += [(of.changes(now, among=STEP_SETTINGS), other) for of, other in earlier]
        predicted = session.peek(questions.predicted_speed) if known_machine() else None
        selected = self._selected if self._selected in subject.sizes.by_node else ""
        picture = dag(subject.graph, subject.traffic.critical_path, selected=selected)
        seconds = 1 / predicted if predicted else None
        answer = timeline_answer(
            recordings, subject.graph, picture, seconds, storage_mode, selected
        )
        if now.drafts:
            return replace(answer, caption=f"A plain step, without drafting. {answer.caption}")
        return answer

    def _clicked(self, verb: str, argument: str) -> None:
        if verb == "node":
            self._selected = "" if argument == self._selected else argument

    def _trace_file(self) -> str:
        self.wait()
        with self._session.lock:
            recorded = self._session.results.get(questions.recording, self._subject.configuration)
        if recorded is None:
            raise CflowError("Record a token first")
        return json.dumps(recorded[0].trace_events())


def timeline_answer(
    recordings: Sequence[tuple[str, Timeline]],
    graph: Graph,
    dag: Picture,
    predicted_seconds: float | None,
    storage_mode: str,
    selected: str = "",
) -> Answer:
    """The timelines beside the DAG. The first recording is that of the current settings, and
    earlier ones follow it. If a node is `selected`, the tasks of all others are dimmed."""
    current = recordings[0][1]
    on_disk = storage_mode != "RAM"
    caption = "Measured."
    if predicted_seconds is not None:
        caption = f"Measured; {milliseconds(predicted_seconds)} was predicted."
    method = "Each worker is a thread with a row of its own. Several tokens were decoded, and "
    method += "the one that took the median time is shown. The chart leaves out the very "
    method += "shortest tasks, but the file for Perfetto has them all."
    if on_disk:
        method += (
            f" The disk is read by {storage_mode}, and all reader threads share the row named "
            "disk. The axis is at least as long as computing and reading would take one after the "
            "other, so the blank on the right is time that was saved."
        )
    title = _title(current, on_disk)
    if arrivals := _arrivals(current, graph):
        title += f". {arrivals}"
        method += (
            " A mark in the row named cache is as tall as the number of experts that a block found "
            "there. The row named guesses holds the reads that lookahead began before the router "
            "had chosen. A guess is wasted if the router then chooses other experts. The "
            "cache is filled first. A trained model decodes real text, and any other random tokens."
        )
    return Answer(
        title,
        f"{caption} Click a task or a block to light both, and drag to zoom in.",
        [_chart(recordings, selected), dag],
        method,
        [asdict(span) for span in current.spans],
    )


def _title(timeline: Timeline, on_disk: bool) -> str:
    took = f"One token took {milliseconds(timeline.seconds)}"
    disk, others = timeline.share(DISK_STALL), timeline.share(WAIT)
    if timeline.workers == 1:
        if on_disk:
            return f"{took}, and the worker waited {disk:.0%} of that time for the disk"
        return f"{took} on one worker"
    title = f"{took}, and the workers waited {others:.0%} of that time for each other"
    return f"{title} and {disk:.0%} for the disk" if on_disk else title


def _arrivals(timeline: Timeline, graph: Graph) -> str:
    """Where the token's experts came from. It is empty if all were read on demand."""
    experts = {node.name for node in graph.nodes if node.is_routed}
    reads = (span for span in timeline.spans if span.kind == READ and not span.continues)
    counts = Counter(span.operator for span in reads if span.node in experts)
    if counts.keys() <= {READ}:
        return ""
    ways = {HIT: "found in the cache", GUESS: "guessed", READ: "read on demand"}
    arrived = listed([f"{counts[way]} {words}" for way, words in ways.items() if counts[way]])
    sentence = f"It needed {counted(sum(counts[way] for way in ways), 'expert')}: {arrived}"
    if counts[GUESS] or counts[WASTED]:
        sentence += f", with {counted(counts[WASTED], 'wasted read')}"
    return sentence


def _chart(recordings: Sequence[tuple[str, Timeline]], selected: str) -> Chart:
    """The timelines on one time axis. Each recording has a heading, and its rows under that."""
    seconds = max(_without_overlap(timeline) for _, timeline in recordings)
    lanes: list[Lane] = []
    bars: list[Piece] = []
    headings, marks = [], []
    for index, (label, timeline) in enumerate(recordings):
        y = lanes[-1].y + lanes[-1].thickness / 2 + 0.6 if lanes else 0
        headings.append(_heading(label, timeline, y, is_current=not index))
        own = list(_lanes(timeline, y + 0.5, is_current=not index))
        step_seconds = seconds * len(own) / (_EARLIER_SAMPLES if index else _SAMPLES)
        bars += [bar for lane in own for bar in pieces(lane, step_seconds, _task_of)]
        marks += [_hit_marks(lane) for lane in own if lane.label == "cache"]
        lanes += own
    traces = bar_traces(bars, _hover, lambda bar: f"node:{bar.first.node}") + marks
    for trace in traces if selected else ():
        clicks = enumerate(trace["customdata"])
        trace["selectedpoints"] = [n for n, click in clicks if click == f"node:{selected}"]
    height = min(_ROW_HEIGHT * (lanes[-1].y + 1), _ALL_ROWS_HEIGHT) + 95
    chart = lanes_chart(traces, lanes, seconds, height=height)
    return replace(chart, layout=chart.layout | {"annotations": headings})


def _heading(label: str, timeline: Timeline, y: float, *, is_current: bool) -> dict[str, Any]:
    name = f"{'Now' if is_current else 'Earlier'}: {label}".rstrip(": ")
    text = plain(
        f"{textwrap.shorten(name, 60, placeholder='…')} ({milliseconds(timeline.seconds)})"
    )
    place = {"xref": "x domain", "x": 0, "xanchor": "left", "y": y, "showarrow": False}
    return place | {"text": f"<b>{text}</b>" if is_current else f"<i>{text}</i>"}


def _lanes(timeline: Timeline, top: float, *, is_current: bool) -> Iterator[Lane]:
    """A row for each worker, and then those of the disk. To save room, an earlier recording has
    one row for all its reads."""
    by_thread = defaultdict(list)
    for span in timeline.spans:
        if span.kind != READ:
            by_thread[span.thread].append(span)
    shown = list(by_thread.values())[:_MOST_WORKERS]
    label = counted(timeline.workers, "worker")
    if len(shown) < timeline.workers:
        label = f"{len(shown)} of {label}"
    thickness = min((_WORKER_ROWS if is_current else _EARLIER_WORKER_ROWS) / len(shown), 1)
    for n, spans in enumerate(shown):
        is_middle = n == (len(shown) - 1) // 2
        yield Lane(label if is_middle else "", top + thickness / 2, spans, thickness)
        top += thickness
    reads = [span for span in timeline.spans if span.kind == READ]
    for name, ways in (_READ_LANES if is_current else _EARLIER_READ_LANES).items():
        if spans := [span for span in reads if span.operator in ways]:
            yield Lane(name, top + 0.5, spans)
            top += 1


def _task_of(span: Span) -> tuple[str, ...]:
    """What tells one bar from the next. A task's shards follow each other closely, and are drawn as
    one bar."""
    return look_of(span), span.node, span.operator


def _hover(bar: Piece) -> str:
    span = bar.first
    what = LOOKS[bar.look] if span.kind in (WAIT, DISK_STALL, READ) else span.operator
    return f"{span.thread}, {span.node}\n{what}"


def _hit_marks(lane: Lane) -> Trace:
    """The marks for a cache's hits. A hit takes no time, so a block's hits are one mark, which is
    as tall as they are many."""
    counts = Counter(span.node for span in lane.spans)
    starts = {span.node: max(span.start_seconds, 0) for span in lane.spans}
    sizes = [12 * count / max(counts.values()) for count in counts.values()]
    marker = {"symbol": "line-ns-open", "line": {"width": 3}, "color": colour(HIT), "size": sizes}
    return {
        "type": "scatter",
        "mode": "markers",
        "name": LOOKS[HIT],
        "legendgroup": LOOKS[HIT],
        "x": [1e3 * starts[node] for node in counts],
        "y": [lane.y] * len(counts),
        "marker": marker | {"opacity": 1},
        "customdata": [f"node:{node}" for node in counts],
    } | hovering([f"{node}: {counted(n, 'expert')} {LOOKS[HIT]}" for node, n in counts.items()])


def _without_overlap(timeline: Timeline) -> float:
    """The seconds of computing plus those of reading. On an axis this long, the time that a delay
    saves is left blank."""
    reading = covered_until = 0.0
    for span in sorted(timeline.spans, key=attrgetter("start_seconds")):
        if span.kind == READ and span.end_seconds > covered_until:
            reading += span.end_seconds - max(span.start_seconds, covered_until)
            covered_until = span.end_seconds
    compute = timeline.seconds * (1 - timeline.share(DISK_STALL))
    return max(timeline.seconds, compute + reading, covered_until)
