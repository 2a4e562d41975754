import re
from xml.etree import ElementTree

import pytest

import cflow
from cflow.measure.timeline import DISK_STALL, WAIT, Span, Timeline
from cflow_lab.drawing.answer import Picture
from cflow_lab.drawing.colours import GREEN, colour
from cflow_lab.views.token.routing_figure import routing_answer
from cflow_lab.views.token.timeline_figure import timeline_answer
from cflow_lab.widgets.download import Download
from cflow_lab.widgets.frame import descendants
from lab import open_view, settled, words

SPEC = cflow.preset("standard", size="paper", dense_delay=1, expert_delay=2)


GRAPH = SPEC.graph


NODE = next(node.name for node in GRAPH.nodes if node.kind == "dense")


NO_DAG = Picture("", 600, 150)


def svg(picture):
    return ElementTree.fromstring(picture.html())


def texts(picture):
    return [text.text for text in svg(picture).iter("text")]


def recording(seconds, workers=1, *, disk=False):
    spans = [
        span
        for thread in (f"worker {number}" for number in range(workers))
        for span in (
            Span(thread, NODE, "dense", "up", 0, seconds / 2),
            Span(thread, NODE, DISK_STALL if disk else WAIT, "stop", seconds / 2, seconds),
        )
    ]
    if disk:
        spans += [Span(f"reader {n}", NODE, "read", "read", seconds / 2, seconds) for n in (0, 1)]
    return Timeline(tuple(spans), seconds, workers)


def test_one_worker_in_ram_waits_neither_for_others_nor_for_a_disk():
    def shown(timeline, mode):
        return timeline_answer([("δe 0", timeline)], GRAPH, NO_DAG, None, mode).html()

    assert not re.search("each other|disk", shown(recording(0.01), "RAM"))
    assert "waited 50% of that time for the disk" in shown(recording(0.01, disk=True), "direct I/O")
    assert "each other" not in shown(recording(0.01, disk=True), "direct I/O")
    assert "50% of that time for each other" in shown(recording(0.01, 2), "RAM")


def test_timelines_share_one_scale_and_only_the_current_one_is_linked():
    current = recording(0.01)
    recordings = [("δe 2", current), ("δe 0", recording(0.03, disk=True))]
    answer = timeline_answer(recordings, GRAPH, NO_DAG, 0.01, "RAM")
    picture = answer.pictures[0]
    tasks = svg(picture).findall(f".//rect[@fill='{colour('dense')}'][title]")
    now, earlier = tasks
    assert float(earlier.get("width")) == pytest.approx(3 * float(now.get("width")), abs=0.1)
    assert now.get("x") == earlier.get("x")
    assert GRAPH.nodes[int(now.get("data-link"))].name == NODE and not earlier.get("data-link")
    assert "Earlier: δe 0 (30 ms)" in texts(picture)
    assert len(answer.rows) == len(current.spans)
    selectors = re.split(r",|\{.*?\} ?", answer.table_html.removeprefix("<style>"))[:-1]
    assert all(selector.startswith(".cf-panel:has(.cf-timeline)") for selector in selectors)


def cached_recording():
    """Experts that arrive in every way, for both nodes of a split layer."""
    ways = {
        "experts.0": ["hit"] * 3 + ["guess", "wasted"],
        "late_experts.0": ["hit", "read", "guess"],
    }
    spans = [
        Span("reader 0", node, "read", way, 0.001 * n, 0.001 * (n + (way != "hit")))
        for node in ways
        for n, way in enumerate(ways[node])
    ]
    spans.append(Span("worker 0", "experts.0", "experts", "guess router", 0, 0.001))
    return Timeline((*recording(0.01).spans, *spans), 0.01, 1)


def test_the_timeline_counts_and_draws_each_way_in_which_an_expert_arrives():
    graph = SPEC.replace(on_time_experts=1).graph
    answer = timeline_answer([("", cached_recording())], graph, NO_DAG, None, "direct I/O")
    assert answer.title.endswith(
        "It needed 7 experts: 4 found in the cache, 2 guessed and 1 read on demand, "
        "with 1 wasted read"
    )
    picture = answer.pictures[0]
    key = {"found in the cache", "right guess", "wasted read", "read on demand", "guessing"}
    assert key <= set(texts(picture))
    drawn = {
        way: svg(picture).findall(f".//rect[@fill='{colour(way)}'][title]")
        for way in ("hit", "guess", "wasted", "read")
    }
    assert [len(rects) for rects in drawn.values()] == [2, 2, 1, 1]
    three, one = (float(bar.get("height")) for bar in drawn["hit"])
    assert three == pytest.approx(3 * one, abs=0.2)
    places = {(rects[0].get("y"), rects[0].get("height")) for rects in drawn.values()}
    assert len(places) == 4  # so they can be told apart without their colours


def test_split_experts_share_a_band_and_keep_their_ranks():
    chosen = [{"e0": [3], "late": [1, 2], "e1": [0]}, {"e0": [1], "late": [3, 2], "e1": [0]}]
    answer = routing_answer(None, chosen, {"e0": 8, "e1": 8}, "random", {"e0": "late"})
    assert answer.title == "A token reads 4 of the 16 experts, but 2 tokens together read 4"
    assert answer.rows[2] == {"position": 0, "node": "late", "rank": 3, "expert": 2}
    assert {"added late", "top-3", "top-1"} <= set(texts(answer.pictures[0]))


def test_without_a_tokenizer_the_columns_are_positions():
    answer = routing_answer(None, [{"e0": [3, 1]}] * 12, {"e0": 8}, "random")
    assert {"position in the text", "0", "5", "10"} <= set(texts(answer.pictures[0]))
    assert answer.rows[0] == {"position": 0, "node": "e0", "rank": 1, "expert": 3}
    assert len(svg(answer.pictures[0]).findall(f"rect[@fill='{GREEN}']")) == 12


def downloaded(view, label):
    buttons = (w for w in descendants(view) if isinstance(w, Download))
    return next(one for one in buttons if label in one.label).content()


def test_the_timeline_keeps_earlier_recordings(workbench):
    bench = workbench(storage="disk", expert_delay=0, threads=1)
    view = open_view(bench, "timeline")
    settled(bench, expert_delay=2)
    assert re.search("Now: δe 2.*Earlier: δe 0", words(view))
    assert "each other" not in words(view)
    assert "traceEvents" in downloaded(view, "Perfetto")
