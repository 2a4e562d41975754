"""The compact timeline: several tokens on one time axis."""

import numpy as np
import pytest

from cflow.measure.timeline import DISK_STALL, READ, WAIT, Span, Timeline
from cflow_lab.drawing.timeline import token_chart
from lab import figures


def bars(chart):
    """(row, name, start in ms, length in ms) of every bar."""
    (figure,) = figures(chart.html())
    return sorted(
        (row, trace.name, start, length)
        for trace in figure.data
        for row, start, length in zip(trace.y, trace.base, trace.x, strict=True)
    )


def test_a_read_is_seen_to_slide_under_the_computing():
    dense = Span("worker 0", "ffn", "dense", "up", 0, 0.004)
    waiting = Timeline(
        (
            dense,
            Span("worker 0", "e", DISK_STALL, DISK_STALL, 0.004, 0.007),
            Span("worker 0", "e", "experts", "up", 0.007, 0.008),
            Span("reader 0", "e", READ, READ, 0.004, 0.007),
        ),
        0.008,
        1,
    )
    experts = Span("worker 0", "e", "experts", "up", 0.004, 0.005)
    hidden = Timeline((dense, experts, Span("reader 0", "e", READ, READ, 0, 0.003)), 0.005, 1)
    chart = token_chart([("before", waiting), ("now", hidden)], height=130)
    rows = chart.layout["yaxis"]["tickvals"]
    assert bars(chart) == [
        (rows[0], "dense FFN", 0, 4),
        (rows[0], "experts", 7, 1),
        (rows[0], "waiting", 4, 3),
        (rows[1], "disk read", 4, 3),
        (rows[2], "dense FFN", 0, 4),
        (rows[2], "experts", 4, 1),
        (rows[3], "disk read", 0, 3),
    ]
    assert chart.layout["xaxis"]["range"] == [0, 8]


def test_a_row_shows_waiting_only_while_no_worker_computes():
    spans = (
        Span("worker 0", "ffn", "dense", "up", 0, 0.006),
        Span("worker 1", "ffn", WAIT, WAIT, 0.001, 0.010),
    )
    chart = token_chart([("now", Timeline(spans, 0.010, 2))], height=130)
    dense, idle = bars(chart)
    assert dense[1:] == ("dense FFN", 0, pytest.approx(6, abs=0.04))
    assert idle[1:] == ("waiting", pytest.approx(6, abs=0.04), pytest.approx(4, abs=0.04))
    assert len(chart.layout["yaxis"]["tickvals"]) == 1  # nothing was read


def test_a_long_token_on_many_threads_stays_small_and_keeps_its_proportions():
    random = np.random.default_rng(0)
    edges = np.sort(random.uniform(0, 0.05, 2001)).tolist()
    kinds = random.choice(["attention", "dense"], 2000, p=[0.25, 0.75]).tolist()
    spans = tuple(
        Span(f"worker {worker}", f"node {n}", kind, "up", edges[n], edges[n + 1])
        for worker in range(16)
        for n, kind in enumerate(kinds)
    )
    chart = token_chart([("now", Timeline(spans, 0.05, 16))], height=130)
    assert len(chart.html()) < 20_000
    drawn = sum(length for _, name, _, length in bars(chart) if name == "attention")
    true = sum(span.seconds for span in spans[:2000] if span.kind == "attention")
    assert drawn == pytest.approx(1e3 * true, rel=0.15)


def test_layers_that_repeat_at_the_pace_of_the_samples_keep_their_proportions():
    step = 0.06 / 1200
    spans = tuple(
        Span("worker 0", f"node {n}", kind, "up", n * step, (n + 1) * step)
        for n, kind in enumerate(["attention", "dense"] * 600)
    )
    chart = token_chart([("now", Timeline(spans, 0.06, 1))], height=130)
    drawn = sum(length for _, name, _, length in bars(chart) if name == "attention")
    assert drawn == pytest.approx(30, rel=0.15)
