import re
from itertools import pairwise

import numpy as np
import pytest

import cflow
import cflow_lab
from cflow.studies import small_studies
from cflow_lab.drawing.colours import colour
from cflow_lab.views.caches import l1_walk, misses
from cflow_lab.views.caches.traffic import traffic_answer
from lab import figures, markup, open_view, settled
from made_up import GRAPH, MISSES, SPEC


def test_the_walk_follows_both_sliders():
    def activation_misses(tile):
        return l1_walk.snapshots(tile)[-1][1].misses[1]

    def drawn(tile):
        return l1_walk.walk_answer(l1_walk.snapshots(tile), 20, tile).pictures[0]

    taller = [(rows, 256) for rows in (8, 32, 128, 1024)]
    wider = [(128, columns) for columns in (32, 128, 512, 2048, 16384)]
    for tiles in (taller, wider):
        assert all(drawn(a) != drawn(b) for a, b in pairwise(tiles))
    usual = activation_misses((128, 256))
    assert activation_misses((1024, 256)) < usual < activation_misses((8, 256)) / 2
    assert activation_misses((128, 16384)) > 1.5 * usual
    frames = l1_walk.snapshots((128, 256))
    assert len(frames) == l1_walk.SNAPSHOTS and all(frame.done.all() for frame in frames[-1])
    assert frames[-1][0].misses[1] > 10 * usual


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("misses", "l1"),
        ("tiles_against_rows", "misses"),
        ("l1_walk", "activation_misses"),
        ("tile_map", "l1_misses"),
        ("panels_and_tiles", "l1_misses"),
    ],
)
def test_a_view_of_misses_simulates_the_machine_that_it_is_given(name, column, monkeypatch):
    compare = small_studies.compare
    monkeypatch.setattr(small_studies, "compare", lambda a, b, seconds: compare(a, b, seconds=0.01))
    monkeypatch.setattr(small_studies, "_GRID", [(16, 64)])
    monkeypatch.setattr(small_studies, "ROWS", 128)
    monkeypatch.setattr(small_studies, "COLUMNS", 4096)
    monkeypatch.setattr(small_studies, "_MATRIX", (128, 1024))

    def counted(**changes):
        machine = cflow.machine("xeon-e5-2650").replace(name="<my> CPU", **changes)
        view = cflow_lab.view(name, machine=machine)
        assert "&lt;my&gt; CPU" in markup(view)
        assert f"{machine.caches[0].ways}-way" in markup(view)
        return view.data[column].sum()

    monkeypatch.setattr(misses, "ask_papers_matrix", lambda _: "")  # it is always the paper's Xeon
    usual = counted()
    assert 0.4 * usual < counted(line_bytes=128) < 0.7 * usual  # a miss brings twice as many bytes
    assert counted(l1_ways=1) != usual


def test_a_block_of_the_dag_has_the_misses_of_the_given_machine():
    def details(line_bytes):
        machine = cflow.machine("xeon-e5-2650").replace(line_bytes=line_bytes)
        view = cflow_lab.view("dag", machine=machine)
        view.click("node", "head")
        view.wait()
        assert f"8-way, {line_bytes}-byte lines" in markup(view)
        return re.search("; ([^;]*) L1 misses", markup(view))[1]

    assert details(64) != details(128)


def test_a_view_without_misses_refuses_a_machine():
    with pytest.raises(cflow.CflowError, match=r"machine applies only to .*l1_walk"):
        cflow_lab.view("traffic", machine="xeon-e5-2650")


def test_traffic_counts_the_kv_cache_beside_the_weights():
    traffic = cflow.traffic(SPEC)
    plain = cflow.traffic(SPEC.replace(dense_delay=0, expert_delay=0))
    answer = traffic_answer(GRAPH, traffic, plain, 4, 3 << 20, 512)
    totals = {row["count"]: row["total_bytes"] for row in answer.rows}
    assert totals == {
        "streamed": traffic.streamed_bytes + (3 << 20),
        "layers": traffic.layer_bytes,
        "path": traffic.path_bytes,
        "law": 4.5 * 2**20,
    }
    assert "position 512, 3 MiB of KV cache" in answer.title and "2.00×" in answer.table_html
    (figure,) = figures(answer.html())
    *parts, ticks = figure.data
    assert figure.layout.xaxis.title.text.endswith("(MiB)")
    lengths = np.sum([part.x for part in parts], axis=0)
    assert 2**20 * lengths == pytest.approx(list(totals.values()))
    assert ticks.x == (plain.path_bytes / 2**20, 9)
    assert "KV cache: 3 MiB" in next(p for p in parts if p.name == "KV cache").hovertext[0]
    kinds = "attention", "scan", "dense", "experts", "the rest", "KV cache", "the paper's formula"
    assert len(set(map(colour, kinds))) == len(kinds)


def test_the_breakdown_has_a_row_for_each_operator():
    assert misses.breakdown_answer(MISSES, cflow.machine()).rows == [
        {"operator": "up", "l1": 700, "l2": 200, "l3": None},
        {"operator": "down", "l1": 200, "l2": 100, "l3": None},
    ]


def test_the_l1_walk_follows_the_tile_sliders(bench):
    view, pictures = open_view(bench, "l1_walk"), set()
    for tile in ({}, {"tile_rows": 8}, {"tile_columns": 4096}):
        settled(bench, **tile)
        pictures.add(re.search("<svg.*</svg>", markup(view))[0])
    assert len(pictures) == 3


def test_every_piece_of_a_file_is_drawn_at_its_offset():
    view = cflow_lab.view("layout", "standard")
    figure, data = view.figure, view.data
    view.close()
    unit = {"KiB": 2**10, "MiB": 2**20}[figure.layout.xaxis.title.text[-4:-1]]
    files = [text.strip() for text in figure.layout.yaxis.ticktext]
    drawn = [
        (files[row], trace.name, unit * offset, unit * size)
        for trace in figure.data
        for row, offset, size in zip(trace.y, trace.base, trace.x, strict=True)
    ]
    columns = data[["file", "kind", "offset_bytes", "size_bytes"]]
    assert sorted(drawn) == sorted(columns.itertuples(index=False, name=None))
