"""Sweeps: tidy, resumable, and never two timings at once on one host."""

import shutil
from itertools import pairwise
from pathlib import Path

import pytest

import cflow
from cflow.studies.sweeps.api import run_point
from cflow.studies.sweeps.records import append, resume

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

    path, ran, grid = tmp_path / "sweep.jsonl", [], GRID | {"top_k": [9, 1, 2]}
    with pytest.raises(KeyboardInterrupt):
        cflow.sweep(TINY, grid, measure="misses", out=path, progress=kill)
    with path.open("a") as file:
        file.write('{"point": {"top_')  # a line that the crash cut short
    assert cflow.load_sweep(path).l1.count() == 3
    monkeypatch.setattr(
        "cflow.studies.sweeps.api.run_point", lambda *job: ran.append(job[2]) or run_point(*job)
    )
    assert cflow.sweep(TINY, grid, measure="misses", out=path).l1.count() == 4
    assert [(point["top_k"], point["tile"]) for point in ran] == [(2, "row_major")]
    with pytest.raises(cflow.CflowError, match="something else"):
        cflow.sweep(TINY.replace(activation="swiglu"), GRID, measure="misses", out=path)
    assert len(cflow.load_sweep(path)) == 6


@pytest.mark.slow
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


@pytest.mark.slow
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
        ({"depth": range(1000), "top_k": range(1000), "width": range(100)}, "over 100,000 points"),
        ({"depth": range(10**30)}, "over 100,000 points"),
        ({"top_k": {(1, 2): 3}}, "cannot be stored"),
    ],
)
def test_a_bad_grid(grid, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.sweep(TINY, grid)


def test_version_1_sweeps_open_for_ever():
    table = cflow.load_sweep(Path(__file__).parents[2] / "fixtures" / "version1_sweep.jsonl")
    assert list(table.top_k) == [1, 2]
    assert list(table.tile) == [(8, 32), (8, 32)]
    assert list(table.basis) == ["simulated", "simulated"]


def test_rows_of_an_older_method_are_kept_and_never_joined_by_new_ones(tmp_path):
    released = Path(__file__).parents[2] / "fixtures" / "version1_sweep.jsonl"
    path = shutil.copy(released, tmp_path / "sweep.jsonl")
    with pytest.raises(cflow.CflowError, match="another release's method"):
        cflow.sweep("standard", {"top_k": [1, 2, 3], "tile": (8, 32)}, measure="misses", out=path)
    assert path.read_bytes() == released.read_bytes()


def save_model(path, seed):
    cflow.save(cflow.random_model(TINY.replace(layers=1), seed=seed), path)


@pytest.mark.parametrize("base", [str, cflow.load])
def test_a_sweep_does_not_resume_on_a_replaced_model(tmp_path, base):
    model, out = tmp_path / "model.cflow", tmp_path / "sweep.jsonl"

    def sweep():
        return cflow.sweep(base(model), {"top_k": 1}, measure="misses", out=out)

    save_model(model, seed=0)
    first, saved = sweep(), out.read_bytes()
    save_model(model, seed=0)  # a new file, with the same contents
    assert sweep().equals(first)
    save_model(model, seed=1)
    with pytest.raises(cflow.CflowError, match="the model have changed since"):
        sweep()
    assert out.read_bytes() == saved


def test_a_sweep_stops_when_its_model_is_replaced_under_it(tmp_path):
    model, out = tmp_path / "model.cflow", tmp_path / "sweep.jsonl"
    save_model(model, seed=0)

    def replace(done, total):
        if done == 1:
            save_model(model, seed=1)

    with pytest.raises(cflow.CflowError, match="changed during the sweep"):
        cflow.sweep(model, {"top_k": [1, 2]}, measure="misses", out=out, progress=replace)
    assert list(cflow.load_sweep(out).top_k) == [1]


def test_a_sweep_does_not_resume_on_an_edited_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr("cflow.studies.sweeps.point._train", lambda *_: {"validation_loss": 1.0})
    corpus, out = tmp_path / "corpus.txt", tmp_path / "sweep.jsonl"
    corpus.write_text("One text.")
    cflow.sweep(TINY, {"corpus": corpus}, measure="training", out=out)
    corpus.write_text("Another text.")
    with pytest.raises(cflow.CflowError, match=r"corpus\.txt have changed"):
        cflow.sweep(TINY, {"corpus": corpus}, measure="training", out=out)


def test_a_sweep_knows_a_model_by_the_weights_that_it_holds(tmp_path):
    path, out, grid = tmp_path / "model.cflow", tmp_path / "out.jsonl", {"top_k": 1}
    save_model(path, 0)
    old = cflow.load(path)
    save_model(path, 1)
    cflow.sweep(old, grid, measure="misses", out=out)
    with pytest.raises(cflow.CflowError, match="have changed"):
        cflow.sweep(cflow.load(path), grid, measure="misses", out=out)


def test_a_file_that_no_kept_row_used_may_be_mended(tmp_path):
    out, subject = tmp_path / "out.jsonl", {"measure": "training", "method": 2}
    resume(out, subject, {"a.txt": "1", "b.txt": "2"})
    append(out, {"point": {"corpus": "a.txt"}, "result": {"perplexity": 3}})
    append(out, {"point": {"corpus": "b.txt"}, "result": {"error": "It is empty."}})
    assert len(resume(out, subject, {"a.txt": "1", "b.txt": "mended"})) == 1
    with pytest.raises(cflow.CflowError, match=r"a\.txt have changed"):
        resume(out, subject, {"a.txt": "edited", "b.txt": "mended"})
