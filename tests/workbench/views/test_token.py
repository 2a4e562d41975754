import re

import pytest

from cflow.measure.timeline import WAIT, Span, Timeline
from cflow_lab.views.token.experts import routing_answer
from cflow_lab.views.token.timeline import timeline_answer
from cflow_lab.widgets.assembly import descendants
from cflow_lab.widgets.download import Download
from lab import figures, open_view, settled, words
from made_up import GRAPH, NO_DAG, SPEC, cached_recording, recording


def drawn(answer):
    """Its figure, and that figure's traces by name."""
    (figure,) = figures(answer.html())
    return figure, {trace.name: trace for trace in figure.data}


def test_one_worker_in_ram_waits_neither_for_others_nor_for_a_disk():
    def shown(timeline, mode):
        return timeline_answer([("δe 0", timeline)], GRAPH, NO_DAG, None, mode).html()

    assert not re.search("each other|disk", shown(recording(0.01), "RAM"))
    assert "waited 50% of that time for the disk" in shown(recording(0.01, disk=True), "direct I/O")
    assert "each other" not in shown(recording(0.01, disk=True), "direct I/O")
    assert "50% of that time for each other" in shown(recording(0.01, 2), "RAM")


def test_timelines_share_one_axis_that_has_room_for_computing_and_reading():
    current = recording(0.01)
    recordings = [("δe 2", current), ("δe 0", recording(0.03, disk=True))]
    answer = timeline_answer(recordings, GRAPH, NO_DAG, 0.01, "RAM")
    figure, traces = drawn(answer)
    assert (traces["dense FFN"].base, traces["dense FFN"].x) == ((0, 0), (5, 15))
    assert traces["dense FFN"].hovertext[1].endswith("up: 15 ms")
    assert (traces["disk read"].base, traces["disk read"].x) == ((15,), (15,))
    assert figure.layout.xaxis.range == (0, 30)
    assert "Earlier: δe 0 (30 ms)" in figure.layout.annotations[1].text
    assert len(answer.rows) == len(current.spans)


def test_a_deep_model_on_many_threads_makes_a_small_chart():
    spans = [
        Span(f"worker {worker}", f"dense.{n // 20}", kind, kind, n * 1e-4, (n + 1) * 1e-4)
        for worker in range(32)
        for n, kind in enumerate(["dense", WAIT] * 300)
    ]
    answer = timeline_answer([("", Timeline(tuple(spans), 0.06, 32))], GRAPH, NO_DAG, None, "RAM")
    figure, _ = drawn(answer)
    assert sum(len(trace.x) for trace in figure.data) <= 3000
    assert "8 of 32 workers" in figure.layout.yaxis.ticktext[0]


def test_the_timeline_counts_and_draws_each_way_in_which_an_expert_arrives():
    graph = SPEC.replace(on_time_experts=1).graph
    answer = timeline_answer([("", cached_recording())], graph, NO_DAG, None, "direct I/O")
    assert answer.title.endswith(
        "It needed 7 experts: 4 found in the cache, 2 guessed and 1 read on demand, "
        "with 1 wasted read"
    )
    _, traces = drawn(answer)
    ways = [
        traces[name] for name in ("found in the cache", "right guess", "wasted read", "disk read")
    ]
    assert [len(trace.x) for trace in ways] == [2, 2, 1, 1]
    assert traces["guessing"].x == pytest.approx([1], abs=0.02)  # within a sample
    hits, *reads = ways
    assert hits.marker.size[0] == pytest.approx(3 * hits.marker.size[1])
    places = {(trace.y[0], trace.width[0]) for trace in reads}
    assert len(places) == 3  # so they can be told apart without their colours
    assert hits.y[0] not in dict(places)


def test_split_experts_share_a_band_and_keep_their_ranks():
    chosen = [{"e0": [3], "late": [1, 2], "e1": [0]}, {"e0": [1], "late": [3, 2], "e1": [0]}]
    answer = routing_answer(None, chosen, {"e0": 8, "e1": 8}, "random", {"e0": "late"})
    assert answer.title == "A token reads 4 of the 16 experts, but 2 tokens together read 4"
    assert answer.rows[2] == {"position": 0, "node": "late", "rank": 3, "expert": 2}
    figure, traces = drawn(answer)
    late = traces["added late"]
    assert (late.x, late.customdata) == ((0, 0, 1, 1), (1, 2, 3, 2))
    assert max(late.base) < 1  # in the first band
    assert re.findall(r"top-\d", "".join(figure.layout.yaxis.ticktext)) == ["top-3", "top-1"]
    assert sum(trace.showlegend for trace in figure.data) == len(traces) == 2


def test_without_a_tokenizer_the_columns_are_positions():
    answer = routing_answer(None, [{"e0": [3, 1]}] * 12, {"e0": 8}, "random")
    figure, traces = drawn(answer)
    assert figure.layout.xaxis.title.text == "position in the text"
    assert answer.rows[0] == {"position": 0, "node": "e0", "rank": 1, "expert": 3}
    first = traces["the router's first choice"]
    assert first.x == tuple(range(12))
    assert first.base == pytest.approx([3 * first.y[0]] * 12)


def test_many_experts_get_rows_that_can_be_seen():
    experts = {f"experts.{layer}": 32 for layer in range(24)}
    answer = routing_answer(None, [dict.fromkeys(experts, (31,))], experts, "")
    layers = [text.strip() for text in drawn(answer)[0].layout.yaxis.ticktext]
    assert (layers[0], layers[-1]) == ("experts.0", "experts.23")
    assert 2.5 * 32 * len(layers) < answer.charts[0].height <= 360


def downloaded(view, label):
    buttons = (w for w in descendants(view) if isinstance(w, Download))
    return next(one for one in buttons if label in one.label).content()


def test_the_timeline_keeps_earlier_recordings(workbench):
    bench = workbench(storage="disk", expert_delay=0, threads=1)
    view = open_view(bench, "timeline")
    settled(bench, expert_delay=2)
    now, earlier = view.figure.layout.annotations
    assert "Now: δe 2" in now.text and "Earlier: δe 0" in earlier.text
    assert "each other" not in words(view)
    assert "traceEvents" in downloaded(view, "Perfetto")


def test_a_click_lights_a_nodes_tasks_and_a_second_one_lights_all(bench):
    view = open_view(bench, "timeline")
    clicks = [click for trace in view.figure.data for click in trace.customdata]
    view.click(*clicks[-1].split(":"))
    lit = [trace.customdata[n] for trace in view.figure.data for n in trace.selectedpoints]
    assert lit == [click for click in clicks if click == clicks[-1]] != clicks
    view.click(*clicks[-1].split(":"))
    assert all(trace.selectedpoints is None for trace in view.figure.data)
