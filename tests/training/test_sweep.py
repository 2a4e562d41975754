"""Sweeps: tidy, resumable, and never two timings at once on one host."""

from itertools import pairwise
from pathlib import Path

import pytest

import cflow
from cflow.studies.sweep import run_point

TINY = cflow.preset("standard", size="tiny")
GRID = {"top_k": [1, 2, 9], "tile": [(8, 32), "row_major"], "machine": "xeon-e5-2650"}


def test_a_sweep_is_a_tidy_table():
    table = cflow.sweep(TINY, GRID, measure="misses")
    assert list(zip(table.top_k, table.tile, strict=True))[:3] == [
        (1, (8, 32)),
        (1, "row_major"),
        (2, (8, 32)),
    ]
    assert table.l1[2] == cflow.misses(TINY, tile=(8, 32), machine="xeon-e5-2650").l1
    assert table.error[4].startswith("top_k must be")
    assert {"cpu", "numba_version", "cflow_lab_version", "basis"} <= set(table.columns)


def test_a_killed_sweep_resumes_and_loses_nothing(tmp_path, monkeypatch):
    def kill(done, total):
        if done == 5:
            raise KeyboardInterrupt

    path, ran = tmp_path / "sweep.jsonl", []
    with pytest.raises(KeyboardInterrupt):
        cflow.sweep(TINY, GRID, measure="misses", out=path, progress=kill)
    with path.open("a") as file:
        file.write('{"point": {"top_')  # a line that the crash cut short
    assert cflow.load_sweep(path).l1.count() == 3
    monkeypatch.setattr(
        "cflow.studies.sweep.run_point", lambda *job: ran.append(job[2]) or run_point(*job)
    )
    assert cflow.sweep(TINY, GRID, measure="misses", out=path).l1.count() == 4
    assert [(point["top_k"], point["tile"]) for point in ran] == [(2, "row_major")]
    with pytest.raises(cflow.CflowError, match="something else"):
        cflow.sweep(TINY.replace(activation="swiglu"), GRID, measure="misses", out=path)
    assert len(cflow.load_sweep(path)) == 6


def test_a_training_sweep(tmp_path, story_file):
    grid = {
        "size": "tiny",
        "layers": 2,
        "dense_delay": [0, 1],
        "corpus": story_file,
        "tokens": 256,
        "batch": 2,
        "sequence": 32,
    }
    table = cflow.sweep("standard", grid, measure="training", out=tmp_path / "sweep.jsonl")
    assert [cflow.load(path).spec.dense_delay for path in table.checkpoint] == [0, 1]
    assert table.validation_loss.between(3, 9).all()


def test_a_cluster_never_times_two_points_at_once():
    from distributed import Client, LocalCluster

    def own(net):
        x = net.embedding()
        return net.head(x + net.experts(x) + net.dense(x, hidden=32 + 32 * net.spec.dense_delay))

    with (
        LocalCluster(
            n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        table = cflow.sweep(
            TINY.replace(wiring=own), {"dense_delay": [0, 1, 2], "top_k": [1, 2]}, client=client
        )
    assert table.streamed_bytes.nunique() == 6
    assert all(a.ended <= b.started for a, b in pairwise(table.sort_values("started").itertuples()))


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ({"topk": [1]}, "not 'topk'"),
        ({"top_k": []}, "no values"),
        ({}, "grid must"),
        ({"top_k": [0]}, "Every point failed"),
    ],
)
def test_a_bad_grid(grid, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.sweep(TINY, grid)


def test_version_1_sweeps_open_for_ever():
    table = cflow.load_sweep(Path(__file__).parents[1] / "fixtures" / "version1_sweep.jsonl")
    assert list(table.top_k) == [1, 2]
    assert list(table.tile) == [(8, 32), (8, 32)]
    assert list(table.basis) == ["simulated", "simulated"]
