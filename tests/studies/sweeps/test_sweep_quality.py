"""Sweeps over quality, over predictions and over wirings."""

import json

import pytest

import cflow
from cflow.measure.windows import scored_windows
from cflow.runtime.executor import Executor
from cflow.studies.sweeps import measured
from cflow.text.corpus import read_documents

SHORT = {"max_tokens": 24, "tokens": 2}
TINY = cflow.preset("standard", size="tiny")
LAPTOP = cflow.machine("laptop", cores=4, ghz=3, ram_gb=8, memory="DDR4-3200")


@pytest.fixture
def scorings(monkeypatch):
    calls, side_by_side = [], measured.side_by_side
    monkeypatch.setattr(
        measured, "side_by_side", lambda *job: calls.append(job) or side_by_side(*job)
    )
    return calls


def ordinary(net, scale=1):
    x = net.embedding()
    for _ in net.layers():
        x = x + net.attention(x)
        x = x + scale * net.dense(x)
        x = x + net.experts(x)
    return net.head(x)


def halved(net):
    return ordinary(net, 0.5)


@pytest.mark.parametrize("base", [str, cflow.load])
def test_each_row_has_the_divergence_from_the_unchanged_model(base):
    grid = {"dense_delay": [0, [0, 0, 0, 1, 1, 1]], "skip_layers": [[], range(1, 2)]}
    table = cflow.sweep(base("standard"), grid | SHORT, measure="quality", text="stories")
    original = cflow.load("standard")
    for row in table.itertuples():
        model = original.replace(dense_delay=row.dense_delay, skip_layers=row.skip_layers)
        alone = cflow.divergence(model, original, "stories", max_tokens=24)
        assert (row.kl, row.kl_low, row.kl_high) == (alone.kl, alone.low, alone.high)
        assert (row.same_argmax, row.perplexity) == (alone.same_argmax, alone.perplexity)
    assert (table.kl.nunique(), table.kl[0], table.scored_tokens[0]) == (4, 0, 24)
    assert list(table.ms_per_token * table.tokens_per_second) == pytest.approx([1000] * 4)


def test_the_window_stops_at_the_trained_length():
    model = cflow.load("standard").replace(trained_context=8)
    table = cflow.sweep(model, SHORT, measure="quality", text="stories")
    alone = cflow.perplexity(model, "stories", context=8, max_tokens=24)
    assert table.perplexity[0] == pytest.approx(alone.perplexity, rel=1e-6)


def test_points_with_the_same_logits_are_scored_once_even_after_resuming(tmp_path, scorings):
    def sweep(threads, text="stories"):
        grid = {"activations": ["int8", "f32"], "threads": threads} | SHORT
        return cflow.sweep("standard", grid, measure="quality", text=text, out=tmp_path / "out")

    sweep([1])
    table = sweep([1, 2])
    assert len(scorings) == 2
    assert table.kl[0] == table.kl[1] == 0 < table.kl[2] == table.kl[3]
    with pytest.raises(cflow.CflowError, match="the text have changed"):
        sweep([1, 2], "mixed")
    assert len(cflow.load_sweep(tmp_path / "out")) == 4


def test_an_8_bit_kv_cache_counts_as_a_change_and_is_not_given_to_the_reference():
    grid = {"kv_cache": ["float", "int8"]} | SHORT
    table = cflow.sweep("standard", grid, measure="quality", text="stories")
    model = cflow.load("standard")
    plain, rounded = (
        cflow.perplexity(model, "stories", max_tokens=24, kv_cache=kind).perplexity
        for kind in grid["kv_cache"]
    )
    assert table.kl[0] == 0 < table.kl[1]
    assert rounded != pytest.approx(plain, rel=1e-5)
    assert list(table.perplexity) == pytest.approx([plain, rounded], rel=1e-6)
    assert list(table.reference_perplexity) == pytest.approx([plain, plain], rel=1e-6)


def test_the_time_and_the_hit_rate_are_those_of_the_text_read_once(monkeypatch, scorings):
    decoded, decode = [], Executor.decode
    monkeypatch.setattr(Executor, "decode", lambda e, *at: decoded.append(at) or decode(e, *at))
    model, text = cflow.load("standard"), read_documents("stories")[:1]
    grid = {"storage": "disk", "expert_cache_bytes": [0, 2e5, 1e8], "tokens": 8, "max_tokens": 8}
    table = cflow.sweep(model, grid, measure="quality", text=text)
    ids = scored_windows(model, text, 48, 48)[0]
    assert decoded[:48] == decoded[-48:] == list(zip(ids[:48], range(48), strict=True))
    assert len(scorings) == 1
    # A cache that holds everything misses only the first use of each expert.
    routing = cflow.trace(model, ids[:48]).routing.sort_values("position", kind="stable")
    seen_before = routing.duplicated(["layer", "expert"])[routing.position >= 8]
    assert table.hit_rate[2] == pytest.approx(seen_before.mean())
    assert table.hit_rate[0] == 0
    assert table.disk_bytes_per_token[0] > 5 * table.disk_bytes_per_token[2]


@pytest.mark.parametrize("base", [str, cflow.load])
def test_wirings_by_name_and_by_function(base):
    grid = {"wiring": ["delayed", ordinary, halved]} | SHORT
    table = cflow.sweep(base("standard"), grid, measure="quality", text="stories")
    assert list(table.wiring) == ["delayed", "ordinary", "halved"]
    assert table.kl[0] == 0 <= table.kl[1] < 0.01 < table.kl[2]
    assert list(table.weights.str.contains("another")) == [False, False, True]


@pytest.mark.parametrize("base", ["standard", TINY])
def test_a_sweep_does_not_resume_with_an_edited_wiring(tmp_path, base):
    def sweep(scale):
        def mine(net):
            return ordinary(net, scale)

        grid = {"wiring": [mine, "parallel"], "machine": "xeon-e5-2650", "warm": False}
        return cflow.sweep(base, grid, measure="misses", out=tmp_path / "out.jsonl")

    first, saved = sweep(1), (tmp_path / "out.jsonl").read_text()
    assert sweep(1).equals(first)
    with pytest.raises(cflow.CflowError, match="wiring 'mine' has changed"):
        sweep(2)
    assert (tmp_path / "out.jsonl").read_text() == saved
    assert json.loads(saved.splitlines()[0])["version"] == 1  # its first reader misreads nothing


def test_predictions_are_those_of_predict():
    grid = {"top_k": [1, [1, 1, 1, 4, 4, 4]], "position": 8, "machine": LAPTOP}
    table = cflow.sweep(TINY, grid, measure="predict")
    for row in table.itertuples():
        alone = cflow.predict(TINY.replace(top_k=row.top_k), machine=LAPTOP, position=8)
        assert (row.tokens_per_second, row.basis) == (alone.tokens_per_second, "predicted")
    assert table.ms_per_token[0] < table.ms_per_token[1]


@pytest.mark.slow
def test_a_cluster_scores_each_model_once(scorings):
    from distributed import Client, LocalCluster

    grid = {"wiring": ["delayed", halved], "threads": [1, 2]} | SHORT
    with (
        LocalCluster(n_workers=2, processes=False, dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        table = cflow.sweep("standard", grid, measure="quality", text="stories", client=client)
    assert table.kl[0] == table.kl[1] < table.kl[2] == table.kl[3]
    assert len(scorings) == 2


@pytest.mark.parametrize(
    ("base", "grid", "keywords", "cause"),
    [
        ("standard", SHORT, {"measure": "quality"}, "needs a text"),
        (TINY, SHORT, {"measure": "quality", "text": "stories"}, "spec has no weights"),
        ("standard", SHORT, {"measure": "quality", "text": ["Hi"]}, "too short to time"),
        (TINY, {"top_k": 1}, {"text": "stories"}, "Only measure"),
        (TINY, {"skip_layers": [2, 3]}, {}, "a list of lists"),
        (TINY, {"wiring": "ladder"}, {}, "must be one of 'delayed'"),
        (TINY, {"wiring": [lambda net: 1, lambda net: 2]}, {}, "Two wirings are called"),
    ],
)
def test_a_wrong_sweep_names_its_cause(base, grid, keywords, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.sweep(base, grid, **keywords)


def test_a_list_for_the_layers_that_is_given_as_an_axis_is_refused():
    with pytest.raises(cflow.CflowError, match="inside another"):
        cflow.sweep(TINY, {"dense_delay": [0, 0, 0, 1, 1, 1], "tokens": 1})


@pytest.mark.parametrize(("measure", "more"), [("predict", {"storage": "disk"}), ("fit", {})])
def test_predictions_take_the_cache_and_a_hit_rate(measure, more):
    grid = {"expert_cache_bytes": 500_000, "hit_rate": [0.2, 0.8], "machine": LAPTOP} | more
    speeds = cflow.sweep(TINY, grid, measure=measure).tokens_per_second
    assert speeds[0] < speeds[1]


def test_a_row_of_fit_has_the_speed_of_the_placement_that_fits():
    spec = cflow.preset("standard", size="8b")
    machines = [LAPTOP.replace(ram_bytes=size) for size in (16e9, 4.5e9, 1e9)]
    table = cflow.sweep(spec, {"machine": machines, "context": 64}, measure="fit")
    roomy, small = (cflow.fit(spec, machine=machine, context=64) for machine in machines[:2])
    assert list(table.storage) == ["ram", "disk", "disk"]
    assert list(table.fits) == [True, True, False]
    assert list(table.fits_in_ram) == [True, False, False]
    for column in ("tokens_per_second", "first_token_seconds", "total_bytes"):
        assert list(table[column][:2]) == [getattr(at, column) for at in (roomy, small.on_disk)]
    assert list(table.tokens_per_second.isna()) == [False, False, True]


def test_a_sweep_of_fit_keeps_the_stored_format_and_takes_the_kv_cache(tmp_path):
    cflow.save(cflow.random_model(TINY, quant="q8_0"), path := tmp_path / "model.cflow")
    grid = {"top_k": 1, "kv_cache": ["float", "int8"], "machine": LAPTOP}
    table = cflow.sweep(path, grid, measure="fit")
    for row in table.itertuples():
        alone = cflow.fit(cflow.load(path, top_k=1), kv_cache=row.kv_cache, machine=LAPTOP)
        assert (row.stored_as, row.total_bytes) == ("q8_0", alone.total_bytes)
    assert table.kv_bytes[1] < table.kv_bytes[0]


def test_a_delay_that_the_wiring_ignores_is_an_error_and_no_result():
    grid = {"dense_delay": [0, 2], "machine": LAPTOP}
    table = cflow.sweep(TINY.replace(wiring=ordinary), grid, measure="predict")
    assert "dense_delay" in table.error[1]
    assert list(table.tokens_per_second.isna()) == [False, True]
