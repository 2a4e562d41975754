"""`recommend`, on the shipped models. Speeds are predicted for a described machine with a slow
disk, so the path of a search does not depend on this computer."""

import json
import math
import shlex
from functools import partial

import numpy as np
import pytest

import cflow
import cflow_lab
from cflow.studies.recommending import formats, trials
from cflow.studies.recommending.search import front
from cflow_lab.cli import main
from lab import click, markup, open_view, press, settled, words

LAPTOP = cflow.machine(cores=2, ghz=3, ram_gb=8, memory="DDR4-3200", disk_gb_per_second=0.05)
MAX_KL = 0.05


@pytest.fixture(scope="module", autouse=True)
def on_the_laptop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("searches")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "predict", partial(cflow.predict, machine=LAPTOP))
        patch.setattr("cflow.studies.recommending.api.cache_folder", lambda: folder)
        yield folder


@pytest.fixture(scope="module")
def tight(story):
    """Limits within which the shipped mixture has to leave its experts on the disk."""
    model = cflow.load("standard", quant="q4_0")
    whole = formats.Budget(10**9, {"context": 128}).place(model).resident_bytes
    ram_bytes = whole - model.layout().bank_bytes // 2
    return {"ram_bytes": ram_bytes, "max_kl": MAX_KL, "text": [story], "context": 128, "threads": 1}


@pytest.fixture(scope="module")
def table(tight):
    return cflow.recommend("standard", **tight)


def test_the_rows_are_a_front_within_the_limits(table, tight, on_the_laptop):
    assert table.tokens_per_second.is_monotonic_decreasing
    assert table.kl.is_monotonic_decreasing and table.kl.is_unique and table.kl.max() <= MAX_KL
    assert table.resident_bytes.max() <= tight["ram_bytes"]
    assert set(table.reference) == {"the model as it is stored"}
    assert not list(on_the_laptop.rglob("*.jsonl"))


def test_a_slower_row_is_kept_only_if_it_is_better():
    points = [(5, 0.03), (9, 0.04), (7, 0.05), (2, 0.0), (4, 0.03)]
    rows = front([{"tokens_per_second": speed, "kl": kl} for speed, kl in points])
    assert [row["tokens_per_second"] for row in rows] == [9, 5, 2]


def test_the_kl_is_that_of_text_which_the_search_did_not_read(table, tight):
    stored = cflow.load("standard")
    parts = trials.split_text(stored, tight["text"])
    assert not {*map(tuple, parts[trials.SEARCH])} & {*map(tuple, parts[trials.HELD_OUT])}

    def log_p(model):
        with cflow.Engine(model) as engine:
            logits = np.vstack([engine.logits(ids[:-1]) for ids in parts[trials.HELD_OUT]])
        return logits - np.logaddexp.reduce(logits.astype(float), axis=1, keepdims=True)

    p = log_p(stored)
    for row in table.itertuples():
        q = log_p(cflow.load("standard", **row.load_options))
        assert row.kl == pytest.approx((np.exp(p) * (p - q)).sum(axis=1).mean(), abs=1e-5)


def test_an_interrupted_search_repeats_no_measurement(tight, on_the_laptop):
    def saved():
        return [line for file in on_the_laptop.rglob("*.jsonl") for line in file.open()][1:]

    def interrupt(done, total):
        if len(saved()) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cflow.recommend("standard", **tight, progress=interrupt)
    first, seen, shares = saved(), [], []

    def watch(done, total):
        seen[:] = saved() or seen
        shares.append(done / total)

    cflow.recommend("standard", **tight, progress=watch)
    points = [json.dumps(json.loads(line)["point"], sort_keys=True) for line in seen]
    assert seen[:4] == first and len(set(points)) == len(points) > 4
    assert shares == sorted(shares) and shares[-1] == 1
    for knob in ("cache_bias", "top_k", "expert_quant"):
        assert any(knob in point for point in points)


def test_with_little_free_ram_the_kl_is_from_the_nearest_format(tight, monkeypatch):
    monkeypatch.setattr("cflow.studies.recommending.api._free_bytes", lambda: tight["ram_bytes"])
    table = cflow.recommend("standard", **tight | {"max_kl": 0.001})
    assert "the nearest format that fits" in table.reference[0]
    assert table.reference[0] in table.basis[0]


def test_what_is_nearest_is_named_if_nothing_meets_the_limits(tight):
    with pytest.raises(cflow.CflowError, match=r"in any format\. The nearest is .* which needs"):
        cflow.recommend("standard", **tight | {"ram_bytes": "100 MB"})
    with pytest.raises(cflow.CflowError, match=r"The nearest is quant=.*, with a KL of 0\.0"):
        cflow.recommend("standard", **tight | {"max_kl": 0})


def test_the_command_answers_for_a_dense_model_with_lines_that_run(story_file, capsys):
    question = ["recommend", "arch1", "--ram-bytes=2GB", f"--text={story_file}", "--threads=1"]
    assert main(question) == 0
    printed = capsys.readouterr().out
    commands = [line for line in printed.splitlines() if "cflow-lab generate" in line]
    assert "KL 0.000" in printed and "tokens that the search did not use" in words(printed)
    assert main([*shlex.split(commands[0])[1:], "--max-tokens=3", "--ram-bytes=64GB"]) == 0


def test_without_weights_there_is_a_range_of_speeds_and_no_quality():
    spec = cflow.preset("standard", size="deep")
    (row,) = cflow.recommend(spec, ram_bytes="700 MB", threads=2).itertuples()
    assert math.isnan(row.kl) and "The quality is unknown" in row.basis
    assert row.load_options == {} and row.engine_options["storage"] == "disk"
    assert row.slowest < row.fastest and row.resident_bytes <= 700e6


def test_a_hub_model_is_not_downloaded_if_that_is_asked(tmp_path):
    from slow_hub import slow_hub

    with slow_hub(tmp_path) as hub:
        hub.release()
        table = cflow.recommend(hub.repository, download=False, threads=1)
        assert not list(tmp_path.rglob("*.safetensors"))
    assert math.isnan(table.kl[0]) and hub.repository in table.command[0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_kl": -1}, "max_kl must be"),
        ({"ram_bytes": "lots"}, "ram_bytes must be"),
        ({"ram_bytes": "900 TB"}, "cannot be timed here"),
        ({"text": ["Too short."]}, "has to be held out"),
        ({"context": 8}, "context must be at least"),
    ],
)
def test_bad_input_is_refused(given, message):
    with pytest.raises(cflow.CflowError, match=message):
        cflow.recommend("standard", **given)


def test_a_click_on_a_point_opens_its_settings(table, monkeypatch):
    monkeypatch.setattr(cflow, "recommend", lambda *_, **__: table)
    bench = cflow_lab.Workbench("standard", start=False)
    try:
        settled(bench)
        view = open_view(bench, "recommend")
        press(view, "Search")
        settled(bench)
        click(bench, "go:1")
        settled(bench)
        subject, wanted = bench._session.current, cflow.load("standard", **table.load_options[0])
        assert (subject.spec.graph, subject.model.quant) == (wanted.spec.graph, wanted.quant)
        assert subject.engine_options["storage"] == table.engine_options[0].get("storage", "ram")
        assert 'class="cf-here" data-click="go:1' in markup(view)
    finally:
        bench.close()
