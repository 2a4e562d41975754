"""`recommend`, on the shipped models. Speeds are predicted for a described machine with a slow
disk, so the path of a search does not depend on this computer."""

import json
import math
import shlex
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import cflow
import cflow_lab
from cflow.measure.routing import choices, logits_and_choices
from cflow.runtime.footprint import program_bytes
from cflow.studies.recommending import api, formats, trials
from cflow.studies.recommending.formats import Budget, nearest_that_fits
from cflow.studies.recommending.search import front
from cflow.weights.sources import Arrays
from cflow_lab.cli import main
from cflow_lab.views.hardware.recommend import front_answer
from lab import click, markup, open_view, press, settled, until, words

LAPTOP = cflow.machine(cores=2, ghz=3, ram_gb=8, memory="DDR4-3200", disk_gb_per_second=0.05)
MAX_KL = 0.05


@pytest.fixture(scope="module", autouse=True)
def on_the_laptop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("searches")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "predict", partial(cflow.predict, machine=LAPTOP))
        patch.setattr(api, "cache_folder", lambda: folder)
        yield folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The shipped mixture in floats. Its weights are shaken, so that rounding them costs again."""
    model, random = cflow.load("standard"), np.random.default_rng(0)
    weights = {name: model.weights.source.floats(t) for name, t in model.spec.graph.tensors.items()}
    shaken = {name: w * random.normal(1, 0.05, w.shape).astype("f4") for name, w in weights.items()}
    path = tmp_path_factory.mktemp("model") / "floats.cflow"
    cflow.save(model.with_weights(Arrays(shaken)), path)
    return path


@pytest.fixture(scope="module")
def tight(source, story):
    """Limits within which even Q4_0 has to leave its experts on the disk."""
    model, fixed = cflow.load(source, quant="q4_0"), {"context": 64, "threads": 1}
    whole = formats.Budget(10**9, fixed).place(model).least_bytes
    ram_bytes = whole - model.layout().bank_bytes // 16
    return {"ram_bytes": ram_bytes, "max_kl": MAX_KL, "text": [story[:1500]], **fixed}


@pytest.fixture(scope="module")
def search(source, tight, on_the_laptop):
    """A search that was interrupted once: what it had saved then and at its end, its progress after
    that, and its table."""

    def saved():
        lines = [
            line for f in on_the_laptop.rglob("*.jsonl") for line in f.read_text().splitlines()
        ]
        return lines[1:]

    def interrupt(done, total):
        if len(saved()) == 4:
            raise KeyboardInterrupt

    def watch(done, total):
        last[:] = saved() or last
        shares.append(done / total)

    with pytest.raises(KeyboardInterrupt):
        cflow.recommend(source, **tight, progress=interrupt)
    first, last, shares = saved(), [], []
    table = cflow.recommend(source, **tight, progress=watch)
    return SimpleNamespace(first=first, last=last, shares=shares, left=saved(), table=table)


def test_the_rows_are_a_front_within_the_limits(search, tight):
    table = search.table
    assert table.tokens_per_second.is_monotonic_decreasing
    assert table.kl.is_monotonic_decreasing and table.kl.is_unique and table.kl.max() <= MAX_KL
    assert table.resident_bytes.max() <= tight["ram_bytes"]
    assert {options["storage"] for options in table.engine_options} == {"disk"}
    assert set(table.reference) == {"the model as it is stored"}


def test_a_slower_row_is_kept_only_if_it_is_better():
    points = [(5, 0.03), (9, 0.04), (7, 0.05), (2, 0.0), (4, 0.03)]
    rows = front([{"tokens_per_second": speed, "kl": kl} for speed, kl in points])
    assert [row["tokens_per_second"] for row in rows] == [9, 5, 2]


def test_the_kl_is_that_of_text_which_the_search_did_not_read(search, source, tight):
    stored = cflow.load(source)
    parts = trials.split_text(stored, tight["text"])
    assert not {*map(tuple, parts[trials.SEARCH])} & {*map(tuple, parts[trials.HELD_OUT])}

    def log_p(model):
        with cflow.Engine(model) as engine:
            logits = np.vstack([engine.logits(ids[:-1]) for ids in parts[trials.HELD_OUT]])
        return logits - np.logaddexp.reduce(logits.astype(float), axis=1, keepdims=True)

    p = log_p(stored)
    for row in search.table.itertuples():
        q = log_p(cflow.load(source, **row.load_options))
        assert row.kl == pytest.approx((np.exp(p) * (p - q)).sum(axis=1).mean(), abs=1e-5)


@pytest.mark.parametrize("storage", ["ram", "disk"])
def test_long_steps_give_the_routing_of_single_tokens(storage):
    model, ids = cflow.load("standard", cache_bias=0.2), list(range(5, 105))
    with cflow.Engine(model, storage=storage) as engine:
        assert [chosen for _, chosen in logits_and_choices(engine, ids)] == choices(engine, ids)


def test_an_interrupted_search_repeats_no_measurement(search):
    points = [json.dumps(json.loads(line)["point"], sort_keys=True) for line in search.last]
    assert search.last[:4] == search.first and len(set(points)) == len(points) > 4
    assert search.shares == sorted(search.shares) and search.shares[-1] == 1
    assert not search.left
    for knob in ("cache_bias", "top_k", "expert_delay", "expert_quant"):
        assert any(knob in point for point in points)


def test_a_damaged_file_of_results_is_begun_anew(tmp_path):
    path = tmp_path / "results.jsonl"
    path.write_text('{"point": {}, "result": {}}\n')
    assert trials._resumed(path) == [] and cflow.load_sweep(path).empty


def test_experts_are_never_given_more_bits_than_they_have(source):
    smaller = formats.roundings(cflow.load(source, expert_quant="q4_0"), ("q5_0", "q4_0"))[1:]
    kept = [{"quant": quant, "expert_quant": "q4_0"} for quant in ("q8_0", "q5_0")]
    assert smaller == [*kept, {"quant": "q4_0"}]


def test_coarse_formats_are_tried_for_a_loose_limit_or_if_nothing_else_fits(monkeypatch):
    def by_size(model, **_):
        return SimpleNamespace(tokens_per_second=1 / model.layout().size_bytes)

    monkeypatch.setattr(formats, "predict", by_size)
    shape = {"width": 512, "layers": 2, "heads": 8, "dense_width": 8192, "vocab_size": 256}
    model = cflow.random_model(cflow.ModelSpec(**shape), quant="q8_0")
    fixed = {"context": 64, "threads": 1}

    def tried(ram_bytes, max_kl):
        found = formats.worth_trying(model, Budget(ram_bytes, fixed), max_kl)
        return [rounding.get("quant") for rounding, _ in found]

    strict, loose = tried(10**9, MAX_KL), tried(10**9, 1)
    assert strict[0] is None and loose[: len(strict)] == strict
    assert {"q3_k", "q2_k"} & set(loose) and not {"q3_k", "q2_k"} & set(strict)
    for_q3 = Budget(10**9, fixed).place(model.replace(quant="q3_k")).least_bytes
    assert tried(for_q3, MAX_KL) == ["q3_k"]


@pytest.mark.slow
def test_with_little_free_ram_the_kl_is_from_the_nearest_format(source, tight, monkeypatch):
    for name in ("_free_bytes", "_default_bytes"):
        monkeypatch.setattr(api, name, lambda _: tight["ram_bytes"])
    with pytest.warns(UserWarning, match="Less than .* is free, so the search keeps within"):
        (row,) = cflow.recommend(source, **tight | {"max_kl": 0, "ram_bytes": "9 TB"}).itertuples()
    assert row.kl == 0 and row.engine_options["ram_bytes"] == tight["ram_bytes"]
    assert row.reference == f"{formats.in_words(row.load_options)}, the nearest format that fits"
    assert row.reference in row.basis


@pytest.mark.slow
def test_what_is_nearest_is_named_if_nothing_meets_the_limits(source, tight):
    with pytest.raises(cflow.CflowError, match=r"in any format\. The nearest is .* which needs"):
        cflow.recommend(source, **tight | {"ram_bytes": "100 MB"})
    with pytest.raises(cflow.CflowError, match=r"The nearest is quant=.*, with a KL of 0\.0"):
        cflow.recommend(source, **tight | {"max_kl": 0})


def test_the_command_answers_for_a_dense_model_with_lines_that_run(story_file, capsys):
    question = ["recommend", "arch1", "--ram-bytes=2GB", f"--text={story_file}", "--threads=1"]
    assert main(question) == 0
    printed = capsys.readouterr().out
    commands = [line for line in printed.splitlines() if "cflow-lab generate" in line]
    assert "KL 0.000" in printed and "tokens that the search did not use" in words(printed)
    assert main([*shlex.split(commands[0])[1:], "--max-tokens=3", "--ram-bytes=64GB"]) == 0


def test_without_weights_there_is_a_range_of_speeds_and_no_quality():
    spec = cflow.preset("standard", size="tiny", experts=32, expert_width=2048)  # 64 MB of experts
    (row,) = cflow.recommend(spec, ram_bytes="230 MB", threads=2).itertuples()
    assert math.isnan(row.kl) and "The quality is unknown" in row.basis
    assert row.load_options == {} and row.engine_options["storage"] == "disk"
    assert row.slowest < row.fastest and row.resident_bytes <= 230e6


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
        ({"ram_bytes": 8}, "Add a unit"),
        ({"text": ["Too short."]}, "has to be held out"),
        ({"context": 8}, "context must be at least"),
    ],
)
def test_bad_input_is_refused(given, message):
    with pytest.raises(cflow.CflowError, match=message):
        cflow.recommend("standard", **given)


def test_a_click_on_a_point_opens_its_settings(search, source, monkeypatch):
    table = search.table
    monkeypatch.setattr(cflow, "recommend", lambda *_, **__: table)
    bench = cflow_lab.Workbench(source, start=False)
    try:
        settled(bench)
        view = open_view(bench, "recommend")
        press(view, "Search")
        settled(bench)
        click(bench, "go:1")
        settled(bench)
        subject, wanted = bench._session.current, cflow.load(source, **table.load_options[0])
        assert (subject.spec.graph, subject.model.quant) == (wanted.spec.graph, wanted.quant)
        assert subject.engine_options["storage"] == "disk"
        share = subject.engine_options["expert_cache_bytes"] / subject.layout.bank_bytes
        assert share == pytest.approx(table.cached_share[0], abs=0.01)
        assert 'class="cf-here" data-click="go:1' in markup(view)
    finally:
        bench.close()


@pytest.mark.parametrize("ram_bytes", [800e6, 1000e6])
def test_a_row_leaves_room_to_round_a_large_embedding(ram_bytes):
    spec = cflow.preset("standard", size="tiny", vocab_size=262144, width=768, layers=2)
    rounding, placed = nearest_that_fits(
        cflow.random_model(spec, quant="f32"), Budget(ram_bytes, {})
    )
    loading = program_bytes(spec.vocab_size) + placed.footprint.loading_bytes
    assert rounding and loading <= placed.resident_bytes <= ram_bytes


def test_a_search_stays_in_sight_when_its_budget_changes(search, source, monkeypatch):
    budgets = []

    def slow_search(*_, ram_bytes, progress, **__):
        budgets.append(ram_bytes)
        while ram_bytes == 1e9:  # until it is cancelled
            progress(1, 4)
            time.sleep(0.01)
        return search.table

    monkeypatch.setattr(cflow, "recommend", slow_search)
    bench = cflow_lab.Workbench(source, start=False)
    try:
        view = open_view(bench, "recommend")
        view.limit_to("1 GB")
        press(view, "Search")
        until(lambda: budgets)
        view.limit_to("2 GB")
        assert "Searching for the fastest settings" in words(view) and "Cancel" in words(view)
        press(view, "Search")
        assert "The fastest setting" in settled(bench) and budgets == [1e9, 2e9]
    finally:
        bench.close()


def test_a_lead_within_the_timings_noise_is_not_called_one(search):
    row = search.table.to_dict("records")[0]
    first = row | {"tokens_per_second": 28, "slowest": 25, "fastest": 30}
    close, far = (
        row | {"tokens_per_second": n, "slowest": n - 2, "fastest": n + 2} for n in (27, 9)
    )
    unclear, clear = (front_answer([first, other], [False, False]) for other in (close, far))
    assert "too close to tell apart" in unclear.html() and "too close" not in clear.html()
    assert "25.0 to 30.0" in clear.html()
