"""One token's tasks on each thread. Pointing at one lights its node in the DAG, and the reverse."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter

from cflow.measure.timeline import DISK_STALL, WAIT, Span, Timeline
from cflow.model.graph import Graph
from cflow_lab.drawing.answer import PAGE_WIDTH, Answer, Picture
from cflow_lab.drawing.axes import Axis, Scale
from cflow_lab.drawing.colours import GREY, colour
from cflow_lab.drawing.labels import LINE_HEIGHT, drawn_key, row_of_labels, shortened, swatch
from cflow_lab.drawing.markup import counted, line, rect, text_at
from cflow_lab.drawing.numbers import number_text

_LEFT, _RIGHT = 80, PAGE_WIDTH - 16
_WORKERS_HEIGHT = {1: 96, 2: 36, 3: 22}  # the most that they get, by the number of recordings
_ROW_HEIGHT = {1: 26, 2: 18, 3: 15}
_LANE_HEIGHT = {1: 18, 2: 14, 3: 12}  # of the rows for the cache and for guesses
# How an expert arrived. These are the operators of the spans whose kind is "read".
_READ, _HIT, _GUESS, _WASTED = "read", "hit", "guess", "wasted"
_GUESSING = "guessing"  # a worker runs a later layer's router early
_LANES = {"cache": {_HIT}, "guesses": {_GUESS, _WASTED}, "disk": {_READ}}
_EARLIER_LANES = {"disk": {_GUESS, _WASTED, _READ}}
_NAMES = {
    _HIT: "found in the cache",
    _GUESS: "right guess",
    _WASTED: "wasted read",
    _READ: "read on demand",
    DISK_STALL: "waiting for the disk",
    WAIT: "idle",
    "embedding": "other",
    "sum": "other",
    "norm": "other",
    "head": "other",
}


def timeline_answer(
    recordings: Sequence[tuple[str, Timeline]],
    graph: Graph,
    dag: Picture,
    predicted_seconds: float | None,
    storage_mode: str,
) -> Answer:
    """The first recording is that of the current settings, and up to two earlier ones follow it.
    In `dag`, each node carries data-link="<its index in graph.nodes>"."""
    current = recordings[0][1]
    on_disk = storage_mode != "RAM"
    caption = "Measured."
    if predicted_seconds is not None:
        caption = f"Measured; {_milliseconds(predicted_seconds)} was predicted."
    method = "Each worker is a thread with a row of its own. Several tokens were decoded, and "
    method += "the one that took the median time is shown."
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
            " A bar in the row named cache is as tall as the number of experts that a block found "
            "there. The row named guesses holds the reads that lookahead began before the router "
            "had chosen. A guess is wasted if the router then chooses other experts. The "
            "cache is filled first. A trained model decodes real text, and any other random tokens."
        )
    numbers = {node.name: number for number, node in enumerate(graph.nodes)}
    return Answer(
        title,
        f"{caption} Point at a task or a block to light both.",
        [_picture(recordings[: len(_ROW_HEIGHT)], numbers), dag],
        method,
        [dataclasses.asdict(span) for span in current.spans],
        _links(len(numbers)),
    )


def _milliseconds(seconds: float) -> str:
    return f"{number_text(1e3 * seconds)} ms"


def _title(timeline: Timeline, on_disk: bool) -> str:
    took = f"One token took {_milliseconds(timeline.seconds)}"
    disk, others = timeline.share(DISK_STALL), timeline.share(WAIT)
    if timeline.workers == 1:
        if on_disk:
            return f"{took}, and the worker waited {disk:.0%} of that time for the disk"
        return f"{took} on one worker"
    title = f"{took}, and the workers waited {others:.0%} of that time for each other"
    return f"{title} and {disk:.0%} for the disk" if on_disk else title


def _arrivals(timeline: Timeline, graph: Graph) -> str:
    """Where the token's experts came from. It is empty if all were read on demand."""
    experts = {node.name for node in graph.nodes if node.kind == "experts"}
    reads = (span for span in timeline.spans if span.kind == _READ and not span.continues)
    counts = Counter(span.operator for span in reads if span.node in experts)
    if counts.keys() <= {_READ}:
        return ""
    ways = {_HIT: "found in the cache", _GUESS: "guessed", _READ: "read on demand"}
    *others, last = [f"{counts[way]} {words}" for way, words in ways.items() if counts[way]] or [""]
    listed = f"{', '.join(others)} and {last}" if others else last
    sentence = f"It needed {counted(sum(counts[way] for way in ways), 'expert')}: {listed}"
    if counts[_GUESS] or counts[_WASTED]:
        sentence += f", with {counted(counts[_WASTED], 'wasted read')}"
    return sentence


def _look_of(span: Span) -> str:
    """What gives a span its colour and its name in the key."""
    if span.kind == _READ:
        return span.operator
    return _GUESSING if span.operator.startswith("guess ") else span.kind


def _symbol(look: str) -> str:
    """Hits and wasted reads differ from the rest in shape too, and not in colour alone."""
    fill = f'fill="{colour(look)}"'
    shapes = {_HIT: rect(0, -5, 3, 10, fill), _WASTED: rect(-3, -2, 10, 4, fill)}
    return shapes.get(look, swatch(colour(look)))


def _picture(recordings: Sequence[tuple[str, Timeline]], numbers: Mapping[str, int]) -> Picture:
    longest = max(_without_overlap(timeline) for _, timeline in recordings)
    scale = Scale(Axis("ms"), 0, 1e3 * longest, _LEFT, _RIGHT)
    looks = dict.fromkeys(_look_of(span) for _, timeline in recordings for span in timeline.spans)
    reads_last = sorted(looks, key=lambda look: look in (_HIT, _GUESS, _WASTED, _READ))
    key = {_NAMES.get(look, look): _symbol(look) for look in reads_last}
    key_body, top = drawn_key(key.items(), 0, PAGE_WIDTH)
    parts = [key_body]
    for index, (label, timeline) in enumerate(recordings):
        took = f" ({_milliseconds(timeline.seconds)})"
        name = shortened(f"{'Earlier' if index else 'Now'}: {label}".rstrip(": "), 0.7 * PAGE_WIDTH)
        look = 'font-style="italic"' if index else 'font-weight="bold"'
        parts.append(text_at(0, top + 13, name + took, look))
        top += LINE_HEIGHT + 1
        body, top = _recording(timeline, scale, top, len(recordings), {} if index else numbers)
        parts.append(f'<g class="{"cf-earlier" if index else "cf-timeline"}">{body}</g>')
    ticks = [(scale.pixel(value), f"{text} ms") for value, text in scale.ticks(70)]
    parts.append(line(_LEFT, top + 1, _RIGHT, top + 1, f'stroke="{GREY}"'))
    parts += [line(x, top + 1, x, top + 5, f'stroke="{GREY}"') for x, _ in ticks]
    parts.append(row_of_labels(ticks, top + 17, PAGE_WIDTH))
    return Picture("".join(parts), PAGE_WIDTH, top + 22)


def _recording(
    timeline: Timeline, scale: Scale, top: float, recordings: int, numbers: Mapping[str, int]
) -> tuple[str, float]:
    """A row for each worker, the rows of the disk tier, and the y at which they end.
    An earlier recording has no `numbers`, and to save room it has only one row for its reads."""
    busy = dict.fromkeys(span.thread for span in timeline.spans if span.kind != _READ)
    count = max(timeline.workers, len(busy))
    height = min(_ROW_HEIGHT[recordings], _WORKERS_HEIGHT[recordings] / count)
    rows = {thread: (top + height * n, height) for n, thread in enumerate(busy)}
    parts = [text_at(0, top + height * count / 2 + 3, counted(count, "worker"))]
    top += height * count
    looks = set(map(_look_of, timeline.spans))
    height = (_LANE_HEIGHT if looks & {_HIT, _GUESS, _WASTED} else _ROW_HEIGHT)[recordings]
    lanes: dict[str, tuple[float, float]] = {}
    for name, held in (_LANES if numbers else _EARLIER_LANES).items():
        if looks & held:
            lanes |= dict.fromkeys(held, (top, height))
            parts.append(text_at(0, top + height / 2 + 3, name))
            top += height
    lasting = [span for span in timeline.spans if _look_of(span) != _HIT]
    for span in _joined(lasting, scale.high / 1e3 / (_RIGHT - _LEFT)):
        look = _look_of(span)
        y, height = lanes[look] if span.kind == _READ else rows[span.thread]
        if look == _WASTED:
            y, height = y + 0.26 * height, 0.4 * height
        start, end = (
            scale.pixel(1e3 * max(at, 0)) for at in (span.start_seconds, span.end_seconds)
        )
        what = _NAMES[look] if span.kind in (WAIT, DISK_STALL, _READ) else span.operator
        hover = f"{span.thread}, {span.node}, {what}: {1e6 * span.seconds:,.1f} µs"
        paint = _paint(look, span.node, numbers)
        parts.append(rect(start, y, end - start, 0.88 * height, paint, hover))
    if _HIT in lanes:
        parts += _hit_bars(timeline, scale, *lanes[_HIT], numbers)
    return "".join(parts), top


def _hit_bars(
    timeline: Timeline, scale: Scale, top: float, height: float, numbers: Mapping[str, int]
) -> Iterator[str]:
    """A hit takes no time, so each block's hits are drawn as one bar, which is as tall as they
    are many."""
    hits = [span for span in timeline.spans if _look_of(span) == _HIT]
    counts = Counter(span.node for span in hits)
    for node, seconds in {span.node: span.start_seconds for span in hits}.items():
        tall = 0.88 * height * counts[node] / max(counts.values())
        box = scale.pixel(1e3 * max(seconds, 0)), top + 0.88 * height - tall, 3, tall
        hover = f"{node}: {counted(counts[node], 'expert')} {_NAMES[_HIT]}"
        yield rect(*box, _paint(_HIT, node, numbers), hover)


def _paint(look: str, node: str, numbers: Mapping[str, int]) -> str:
    link = f' data-link="{numbers[node]}"' if node in numbers else ""
    return f'fill="{colour(look)}"{link}'


def _without_overlap(timeline: Timeline) -> float:
    """Compute plus reading. On an axis this long, the time that a delay saves is left blank."""
    reading = covered_until = 0.0
    for span in sorted(timeline.spans, key=attrgetter("start_seconds")):
        if span.kind == _READ and span.end_seconds > covered_until:
            reading += span.end_seconds - max(span.start_seconds, covered_until)
            covered_until = span.end_seconds
    compute = timeline.seconds * (1 - timeline.share(DISK_STALL))
    return max(timeline.seconds, compute + reading, covered_until)


def _links(count: int) -> str:
    """CSS alone: pointing at anything dims all that does not share its number."""
    panel = ".cf-panel:has(.cf-timeline)"
    lit = ",".join(f'{panel}:has([data-link="{n}"]:hover) [data-link="{n}"]' for n in range(count))
    dim = f"{panel}:has([data-link]:hover) [data-link]"
    return f"<style>{dim}{{opacity:.25}} {lit}{{opacity:1!important}}</style>"


def _joined(spans: Sequence[Span], pixel_seconds: float) -> Iterator[Span]:
    """A task's shards follow each other closely, and are drawn as one."""
    task_of = attrgetter("thread", "node", "operator")
    last = spans[0]
    for span in spans[1:]:
        if task_of(last) == task_of(span) and span.start_seconds - last.end_seconds < pixel_seconds:
            last = dataclasses.replace(last, end_seconds=span.end_seconds)
        else:
            yield last
            last = span
    yield last
