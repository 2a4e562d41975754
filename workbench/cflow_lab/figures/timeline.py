"""One token's tasks on each thread. Pointing at one lights its node in the DAG, and the reverse."""

from html import escape

from cflow.measure.timeline import DISK_STALL, WAIT, Span, Timeline
from cflow.model.graph import Graph
from cflow_lab.figures.dag import dag
from cflow_lab.figures.style import colour, drawing, heading, key

_LEFT, _WIDTH, _ROW = 60, 880, 24


def timeline_panel(
    timeline: Timeline,
    graph: Graph,
    critical_path: tuple[str, ...],
    bits: int,
    predicted_seconds: float,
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
    threads = list(dict.fromkeys(span.thread for span in timeline.spans))
    scale = (_WIDTH - _LEFT - 24) / timeline.seconds
    numbers = {node.name: n for n, node in enumerate(graph.nodes)}
    parts = [
        f'<text x="0" y="{_ROW * row + 15}">{escape(thread)}</text>'
        for row, thread in enumerate(threads)
    ]
    for span in _joined(timeline.spans, 1 / scale):
        box = (
            f'x="{_LEFT + scale * span.start_seconds:.2f}" '
            f'y="{_ROW * threads.index(span.thread)}" width="{scale * span.seconds:.2f}" '
            f'height="{_ROW - 3}"'
        )
        words = escape(f"{span.node}, {span.operator}: {1e6 * span.seconds:,.1f} µs")
        parts.append(
            f'<rect data-link="{numbers[span.node]}" {box} '
            f'fill="{colour(span.kind)}"><title>{words}</title></rect>'
        )
    bottom = _ROW * len(threads) + 12
    for tick in range(6):
        seconds = timeline.seconds * tick / 5
        parts.append(
            f'<text x="{_LEFT + scale * seconds:.0f}" y="{bottom}" '
            f'text-anchor="middle">{1e3 * seconds:.3g} ms</text>'
        )
    links = ",".join(
        f'.cf-linked:has([data-link="{n}"]:hover) [data-link="{n}"]' for n in numbers.values()
    )
    style = (
        f"<style>.cf-linked:has([data-link]:hover) [data-link]{{opacity:.25}} "
        f"{links}{{opacity:1!important}}</style>"
    )
    kinds = [
        kind
        for kind in dict.fromkeys(span.kind for span in timeline.spans)
        if kind not in ("embedding", "sum")
    ]
    pictures = (
        drawing("".join(parts), _WIDTH, bottom + 6) + key(kinds) + dag(graph, critical_path, bits)
    )
    return f'{heading(answer, detail)}{style}<div class="cf-linked">{pictures}</div>'


def _joined(spans: tuple[Span, ...], pixel_seconds: float) -> list[Span]:
    """A task's shards follow each other closely, and are drawn as one."""
    joined: list[Span] = []
    for span in spans:
        last = joined[-1] if joined else None
        same = last and (last.thread, last.node, last.operator) == (
            span.thread,
            span.node,
            span.operator,
        )
        if last and same and span.start_seconds - last.end_seconds < pixel_seconds:
            joined[-1] = Span(
                span.thread,
                span.node,
                span.kind,
                span.operator,
                last.start_seconds,
                span.end_seconds,
            )
        else:
            joined.append(span)
    return joined
