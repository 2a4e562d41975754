"""Knobs that differ between layers, clicks on the DAG, and experts that are kept in a cache."""

import html
import re

import numpy as np
import pytest

import cflow
import cflow_lab
from cflow.text.corpus import read_documents
from cflow.text.prompts import document_ids
from cflow_lab.drawing.dag import dag, steps_of
from cflow_lab.session.layers import layers_text, parse_layers
from cflow_lab.session.live.timers import expert_use, timer_for
from cflow_lab.session.scenarios import SCENARIOS
from cflow_lab.session.settings import Settings
from cflow_lab.session.shelf import Shelf
from lab import button, click, control, open_view, press, settled, words


def subject_of(**settings):
    return Shelf().subject(Settings(**{"preset": "standard"} | settings))


def spec_of(bench):
    settled(bench)
    return bench._session.subject.spec


def test_the_range_limits_the_delays_in_either_order(workbench):
    bench = workbench(preset="standard")
    opening = bench._session.subject.configuration
    control(bench, "layer_range").value = "2-4"
    assert spec_of(bench).dense_delay == 0
    assert bench._session.subject.configuration.same_as(opening)
    control(bench, "dense_delay").value = 2
    assert spec_of(bench).dense_delay == (0, 0, 2, 2, 2, 0)
    assert "δd 0 → 2 in layers 2–4" in words(bench)
    control(bench, "layer_range").value = "1, 3"
    assert "one run of layers" in settled(bench)
    assert control(bench, "layer_range").value == "2–4"
    control(bench, "layer_range").value = ""
    assert (spec_of(bench).dense_delay, bench._session.settings.layer_range) == (2, None)


def test_a_list_stands_until_a_slider_moves(workbench):
    bench = workbench(preset="standard", layer_range=(0, 1))
    assert "δd is 1 in layer 1 and 2 in layers 4–5." in settled(
        bench, dense_delay=np.array([0, 1, 0, 0, 2, 2])
    )
    assert bench.measure()["dense_delay"] == (0, 1, 0, 0, 2, 2)
    assert control(bench, "dense_delay").value == 2
    control(bench, "layer_range").value = "1–2"
    assert spec_of(bench).dense_delay == (0, 2, 2, 0, 0, 0)


def test_chosen_layers_are_dropped_only_at_another_depth():
    chosen = Settings(dense_delay=[0, 2, 0, 0, 0, 0], layer_range=(1, 2), skip_layers=[3])
    assert chosen.moved(size="paper") == chosen.replace(size="paper")
    assert chosen.moved(size="deep") == Settings(size="deep", dense_delay=2)
    assert chosen.moved(preset="arch1") == Settings(preset="arch1")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dense_delay": [1, 0]}, "there are 6 layers"),
        ({"dense_delay": [0, 0, 0, 0, 0, 0.5]}, r"dense_delay\[5\]"),
        ({"layer_range": (4, 2)}, "last layer"),
        ({"layer_range": (2, 6)}, "last layer"),
        ({"layer_range": [1, 2, 3]}, "a first and a last"),
        ({"skip_layers": 3}, "list"),
        ({"skip_layers": [6]}, "skip_layers"),
        ({"expert_cache": 340e6}, "expert_cache"),
        ({"lookahead": -1}, "lookahead"),
        ({"preset": "arch1", "wiring": "parallel"}, "wiring of its own"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        subject_of(**settings)


def test_layers_are_read_as_they_are_written():
    dice = np.random.default_rng(0)
    for _ in range(50):
        layers = tuple(np.flatnonzero(dice.random(30) < dice.random()).tolist())
        assert parse_layers("it", layers_text(layers)) == layers
    assert parse_layers("it", " 7 2 - 4,3") == (2, 3, 4, 7)
    for bad in ("two", "4-2", "-1", "1.5", "0-999999"):
        with pytest.raises(cflow.CflowError):
            parse_layers("it", bad)


def test_clicks_show_delay_and_undo(workbench):
    bench = workbench(preset="standard", expert_delay=2, layer_range=(1, 1))
    before = bench._session.settings
    click(bench, "node:experts.4")
    assert "experts.4 : 2 of 8" in settled(bench) and bench._session.settings == before
    click(bench, "node:experts.4")
    assert spec_of(bench).expert_delay == (0, 2, 0, 0, 2, 0)
    assert "Undo" in words(bench)
    click(bench, "delay:experts.4")
    assert spec_of(bench) and bench._session.settings == before
    for _ in range(3):  # the third does not wait for the second to be drawn
        bench._shown.click("node", "experts.1")
    assert spec_of(bench).expert_delay == (0, 2, 0, 0, 0, 0)
    for _ in range(2):
        click(bench, "node:attention.2")
    assert "Click a block" in settled(bench) and bench._session.settings == before


def test_late_experts_that_a_click_took_away_can_be_brought_back(workbench):
    bench = workbench(expert_delay=2, on_time_experts=1)
    for _ in range(2):
        click(bench, "node:late_experts.3")
    assert "δe 2 → 0 in layer 3" in settled(bench)
    click(bench, "delay:")
    assert spec_of(bench).expert_delay == 2


def test_a_file_with_knobs_of_its_own_works_in_every_view(workbench, tmp_path):
    knobs = {"dense_delay": [0, 1, 1, 0, 0, 1], "expert_delay": 1, "top_k": [2, 2, 3, 3, 3, 1]}
    model = cflow.load("standard", **knobs, on_time_experts=1, skip_layers=[3])
    cflow.save(model, tmp_path / "a.cflow")
    bench = workbench(tmp_path / "a.cflow")
    assert "δd is 1 in layers 1–2, 5." in words(bench)
    assert control(bench, "skip_layers").value == "3"
    for name in ("tried", "share", "traffic", "misses", "layout", "timeline", "experts", "quality"):
        assert "cf-error" not in "".join(p.value for p in open_view(bench, name)._panels), name
    settled(bench, layer_range=(2, 4), skip_layers=[4, 3], storage="disk", expert_cache=0.5)
    assert spec_of(bench).dense_delay == (0, 0, 1, 0, 0, 0)
    scope = {}
    exec(html.unescape(re.search("<pre>(.*?)</pre>", bench.report(), re.S)[1]), scope)
    assert scope["model"].spec.graph == spec_of(bench).graph
    assert scope["engine"].options.expert_cache_bytes == scope["model"].layout().bank_bytes // 2


def test_the_scenario_leads_through_the_three_readings():
    scenario = SCENARIOS["three readings"]
    third = {"wiring": "parallel", "routing": "layer_input", "dense_delay": 2}
    for changes, word, dense_input in [
        ({}, "first reading", "h[2]"),
        ({"wiring": "parallel"}, "Second", "x[3]"),
        (third, "Third", "x[2]"),
    ]:
        subject = subject_of(**scenario.settings | changes)
        assert word in scenario.hint(subject.configuration)
        assert subject.graph["dense.3"].inputs == (dense_input,)
    assert subject.graph["experts.3"].inputs == ("x[3]",)


def test_the_dag_marks_what_differs_between_layers():
    delays = [1, 0] * 12
    spec = cflow.preset("standard", size="deep", expert_delay=delays, on_time_experts=1)
    spec = spec.replace(dense_delay=[0] * 23 + [2], skip_layers=[3, 4, 9])
    body = dag(spec.graph, (), spec=spec).body
    late = [f"late_experts.{n}" for n in range(0, 24, 2) if n != 4]
    assert re.findall(r'aria-label="(\S+), delayed by', body) == [*late, "dense.23"]
    assert re.findall("Left out: ([^<]*)", body) == ["layers 3–4", "layer 9"]
    assert re.findall(r"<title>(dense\S+) reads \S+ .delayed", body) == ["dense.23"]
    steps = steps_of(spec.graph)
    assert steps["late_experts.6"] == steps["experts.6"]


def test_the_dag_alone_answers_to_clicks():
    view = cflow_lab.view("dag", preset="standard")
    for _ in range(2):
        view.click("node", "dense.2")
    assert view.data.set_index("node").inputs["dense.2"] == "h[1]"
    view.close()


def test_the_cache_needs_the_disk_and_one_button_leads_there(workbench):
    bench = workbench(cflow.load("standard"), expert_cache=0.25)
    for name in ("expert_cache", "lookahead"):
        assert control(bench, name).disabled
        assert "Nothing is on disk" in bench._session.subject.why_disabled[name]
    assert bench.measure()["expert_cache"] is None
    press(bench, "Put the experts on disk")
    assert bench.measure()["timed_tokens"] == "random"
    press(bench, "Add a cache and lookahead")
    row = bench.measure()
    assert (row["expert_cache"], row["lookahead"], row["timed_tokens"]) == (0.5, 1, "text")
    assert f"real text, {row['expert_hit_rate']:.0%} cache hits" in words(bench)
    assert control(bench, "expert_cache").label == "50%, 384 KiB"  # of 48 records of 16 KiB
    press(bench, "Add a cache bias")
    biased = bench.measure()
    assert (biased["cache_bias"], biased["cached_experts"]) == (0.2, 4)
    assert biased["expert_hit_rate"] > row["expert_hit_rate"]
    assert button(bench, "Try ordinary")


def test_a_comparison_with_a_cache_is_made_on_text(workbench, monkeypatch):
    monkeypatch.setattr("cflow_lab.views.results.compare._COMPARE_SECONDS", 0.01)
    bench = workbench(storage="disk")
    press(open_view(bench, "compare"), "Pin")
    settled(bench, expert_cache=1.0)
    press(bench._shown, "Compare")
    assert "the pinned speed" in settled(bench)
    assert list(bench.results.timed_tokens) == ["random", "text"]
    assert bench.results.expert_hit_rate[1] > 0.5


def test_a_cached_run_decodes_new_text_and_counts_only_the_warm_tokens():
    subject = subject_of(storage="disk", expert_cache=0.25, position=40)
    with subject.engine(lambda *_: None) as engine:
        seen, decode = [], engine.executor.decode
        engine.executor.decode = lambda *step: seen.append(step) or decode(*step)
        timer = timer_for(subject, engine, lambda *_: None)
        warm, before = len(seen), engine.expert_counts.hits
        for _ in range(100):
            timer.step()
        hits = engine.expert_counts.hits - before
        assert expert_use(timer).cached == hits / (100 * 6 * 2) and 0 < hits < 100 * 6 * 2
    text = list(document_ids(subject.model, read_documents("stories")[0]))
    assert warm and [token for token, _ in seen] == text[9 : 9 + len(seen)]
    assert [position for _, position in seen] == [9 + n % 32 for n in range(len(seen))]


@pytest.mark.parametrize("position", [0, 1, 400])
def test_a_cached_run_works_at_any_position(position):
    subject = subject_of(storage="disk", lookahead=1, position=position)
    with subject.engine(lambda *_: None) as engine:
        assert timer_for(subject, engine, lambda *_: None).speed(0) > 0


def test_a_typed_model_leaves_the_scenarios_conditions_behind(workbench, tmp_path):
    first, second = tmp_path / "first.cflow", tmp_path / "second.cflow"
    for path in (first, second):
        cflow.save(cflow.load("standard"), path)
    bench = workbench(scenario="past the roof")
    control(bench, "model").value = str(first)
    settled(bench)
    now = bench._session.settings
    assert (now.model, now.threads) == (str(first), 0)
    assert (now.storage, now.disk_gb_per_second) == ("auto", 0)

    settled(bench, threads=1)  # the user's own choice stays
    control(bench, "model").value = str(second)
    settled(bench)
    assert (bench._session.settings.model, bench._session.settings.threads) == (str(second), 1)


def test_a_hybrid_without_a_tokenizer_is_described_as_it_is(workbench):
    spec = cflow.ModelSpec(width=64, layers=2, heads=2, dense_width=64, vocab_size=64)
    model = cflow.random_model(spec.replace(layer_kinds=("delta_net", "attention")))
    model.card = cflow.load("standard").card  # as if it had been trained
    text = words(workbench(model))
    assert "This model has no tokenizer" in text and "No trained model" not in text
    assert "cache and state" in text
    assert [len(re.findall(rf"\b{label}\b", text)) for label in ("Δ0", "D0", "A1")] == [1, 1, 1]
