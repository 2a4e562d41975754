"""One token's tasks on each thread. Pointing at one lights its node in the DAG, and the reverse."""

import dataclasses
from operator import attrgetter

from cflow.measure.timeline import DISK_STALL, WAIT, Span, Timeline
from cflow.model.graph import Graph
from cflow_lab.figures.colours import colour
from cflow_lab.figures.dag import dag
from cflow_lab.figures.markup import CENTRED, drawing, heading, key, rect, text_at

_LEFT, _WIDTH, _ROW = 60, 720, 24


def timeline_panel(
    timeline: Timeline,
    graph: Graph,
    critical_path: tuple[str, ...],
    bits: int,
    predicted_seconds: float,
    storage_mode: str,
) -> str:
    answer = (
        f"One token took {1e3 * timeline.seconds:.3g} ms; workers waited "
        f"{timeline.share(WAIT):.0%} of it "
        f"for each other and {timeline.share(DISK_STALL):.0%} for the disk"
    )
    detail = (
        f"Measured with drawing paused; the cost model predicts {1e3 * predicted_seconds:.3g} "
        "ms. Point at a task or a node to light both."
    )
    if storage_mode != "RAM":
        detail += f" Experts come by {storage_mode}."
    numbers = {node.name: number for number, node in enumerate(graph.nodes)}
    kinds = dict.fromkeys(span.kind for span in timeline.spans)
    legend = key(kind for kind in kinds if kind not in ("embedding", "sum"))
    pictures = _threads(timeline, numbers) + legend + dag(graph, critical_path, bits)
    return f'{heading(answer, detail)}{_links(len(numbers))}<div class="cf-linked">{pictures}</div>'


def _threads(timeline: Timeline, numbers: dict[str, int]) -> str:
    tops = {
        name: _ROW * n for n, name in enumerate(dict.fromkeys(s.thread for s in timeline.spans))
    }
    axis_seconds = _without_overlap(timeline)
    scale = (_WIDTH - _LEFT - 24) / axis_seconds
    parts = [text_at(0, top + 15, thread) for thread, top in tops.items()]
    for span in _joined(timeline.spans, 1 / scale):
        box = _LEFT + scale * span.start_seconds, tops[span.thread], scale * span.seconds, _ROW - 3
        look = f'data-link="{numbers[span.node]}" fill="{colour(span.kind)}"'
        parts.append(
            rect(*box, look, f"{span.node}, {span.operator}: {1e6 * span.seconds:,.1f} µs")
        )
    bottom = _ROW * len(tops) + 12
    for tick in range(6):
        seconds = axis_seconds * tick / 5
        parts.append(text_at(_LEFT + scale * seconds, bottom, f"{1e3 * seconds:.3g} ms", CENTRED))
    return drawing("".join(parts), _WIDTH, bottom + 6)


def _without_overlap(timeline: Timeline) -> float:
    """Compute plus reading. On an axis this long, the time that a delay saves is left blank."""
    reading = covered_until = 0.0
    for span in sorted(timeline.spans, key=attrgetter("start_seconds")):
        if span.kind == "read" and span.end_seconds > covered_until:
            reading += span.end_seconds - max(span.start_seconds, covered_until)
            covered_until = span.end_seconds
    compute = timeline.seconds * (1 - timeline.share(DISK_STALL))
    return max(timeline.seconds, compute + reading)


def _links(count: int) -> str:
    """CSS alone: pointing at anything dims all that does not share its number."""
    pointed = '.cf-linked:has([data-link="{0}"]:hover) [data-link="{0}"]'
    lit = ",".join(map(pointed.format, range(count)))
    dim = ".cf-linked:has([data-link]:hover) [data-link]"
    return f"<style>{dim}{{opacity:.25}} {lit}{{opacity:1!important}}</style>"


def _joined(spans: tuple[Span, ...], pixel_seconds: float) -> list[Span]:
    """A task's shards follow each other closely, and are drawn as one."""
    task_of = attrgetter("thread", "node", "operator")
    joined = [spans[0]]
    for span in spans[1:]:
        last = joined[-1]
        if task_of(last) == task_of(span) and span.start_seconds - last.end_seconds < pixel_seconds:
            joined[-1] = dataclasses.replace(last, end_seconds=span.end_seconds)
        else:
            joined.append(span)
    return joined
