"""Saved states, and the Python that reproduces them."""

import html
import json
import re
from pathlib import Path

import pytest

import cflow
from cflow_lab.session.saved import load_state, state_text
from cflow_lab.session.settings import Settings
from cflow_lab.session.shelf import OWN, Shelf
from lab import MARKUP, control, settled

FIXTURES = Path(__file__).parents[1] / "fixtures"
FINER = {
    "dense_delay": [0, 1, 0, 2, 0, 0],
    "expert_delay": [0, 0, 1, 1, 1, 0],
    "top_k": [2, 2, 3, 3, 3, 1],
    "on_time_experts": 1,
    "skip_layers": [5],
    "routing": "layer_input",
    "wiring": "parallel",
}


def ladder(net):
    x = [net.embedding()] * (net.spec.dense_delay + 1)
    for layer in net.layers():
        x.append(x[-1] + net.attention(x[layer], window=16) + 0.5 * net.dense(x[-1], hidden=64))
    return net.head(x[-1])


MODELS = {
    "a preset": lambda: None,
    "a spec": lambda: cflow.preset("arch1", size="tiny", layers=2),
    "an own wiring": lambda: cflow.preset("standard", size="tiny", wiring=ladder),
    "a loaded model": lambda: cflow.load("standard"),
    "a rewired model": lambda: cflow.load("standard", expert_delay=1, quant="q8_0"),
    "random weights": lambda: cflow.random_model(cflow.preset("arch5", size="tiny")),
    "the parallel reading": lambda: cflow.preset("parallel_block", size="tiny", dense_delay=0),
    "finer knobs of its own": lambda: cflow.load("standard", **FINER),
    "a scan": lambda: cflow.load("ssm_ternary_moe"),
}


def model_in_report(bench):
    scope = {}
    exec(html.unescape(re.search("<pre>(.*?)</pre>", bench.report(), re.S)[1]), scope)
    return scope["model"], scope["engine"]


@pytest.mark.parametrize("kind", MODELS)
def test_a_state_opens_in_another_workbench_and_its_code_runs(workbench, tmp_path, kind):
    knobs = {} if kind == "a scan" else {"dense_delay": 2}
    bench = workbench(MODELS[kind](), tile_rows=24, position=9, **knobs, prompt=f"Zoë {MARKUP}")
    bench.save(tmp_path / "état.json")
    other = workbench()
    other.load(tmp_path / "état.json")
    assert "unknown" not in settled(other)
    assert other._session.settings == bench._session.settings
    assert control(other, "tile_rows").value == 24
    original = bench._session.subject.model
    copy, engine = model_in_report(bench)
    assert engine._options.tile == (24, 256)
    for model in (other._session.subject.model, copy):
        assert model.spec.graph == original.spec.graph
        with cflow.Engine(model) as ours, cflow.Engine(original) as theirs:
            assert (ours.logits([1, 2]) == theirs.logits([1, 2])).all()


def test_weights_that_were_only_in_memory_are_said_to_be_lost(workbench, tmp_path, story_file):
    calibrated = cflow.calibrate(cflow.load("standard", quant="f32"), story_file)
    bench = workbench(calibrated)
    bench.save(tmp_path / "state.json")
    bench.load(tmp_path / "state.json")
    assert "Measured on this model" in settled(bench)
    other = workbench()
    other.load(tmp_path / "state.json")
    assert "only in its notebook's memory" in settled(other)
    assert model_in_report(bench)[0].origin == "random"


def test_version_1_states_open_for_ever():
    loaded, _ = load_state(FIXTURES / "version1_state.json", Shelf(), Settings())
    assert loaded == Settings(
        preset="standard", size="paper", dense_delay=2, tile_rows=64, tile_columns=512, prompt="Zoë"
    ).replace(storage="ram")


def test_a_version_1_state_of_a_notebooks_model_applies_to_the_open_one(bench, tmp_path):
    state = json.loads((FIXTURES / "version1_state.json").read_text())
    state["settings"]["model"] = OWN
    (tmp_path / "state.json").write_text(json.dumps(state))
    bench.load(tmp_path / "state.json")
    assert "applied to the model that was open" in settled(bench)
    assert (bench._session.settings.size, bench._session.settings.tile) == ("tiny", (64, 512))


def test_version_2_states_open_for_ever():
    shelf = Shelf()
    loaded, remark = load_state(FIXTURES / "version2_state.json", shelf, Settings())
    subject = shelf.subject(loaded)
    assert (loaded.position, subject.spec.layers, subject.spec.top_k, remark) == (1024, 1, 3, "")


def test_version_3_states_open_for_ever():
    shelf = Shelf()
    subject = shelf.subject(load_state(FIXTURES / "version3_state.json", shelf, Settings())[0])
    assert subject.spec.graph == cflow.preset("standard", size="tiny", **FINER).graph
    assert (subject.settings.expert_cache, subject.engine_options["lookahead"]) == (0.25, 2)


def test_a_version_3_state_keeps_its_draft():
    shelf = Shelf()
    loaded, _ = load_state(FIXTURES / "version3_draft_state.json", shelf, Settings())
    assert loaded == Settings(
        preset="standard", draft="lookup", prompt="Zoë, Zoë, Zoë", storage="ram"
    )
    assert shelf.subject(loaded).draft == "lookup"


def test_version_4_states_open_for_ever():
    shelf = Shelf()
    subject = shelf.subject(load_state(FIXTURES / "version4_state.json", shelf, Settings())[0])
    assert (subject.settings.storage, subject.settings.ram_bytes) == ("auto", 4_000_000_000)
    knobs = {"cache_bias": 0.2, "cached_experts": 3, "expert_quant": "q4_0"}
    loaded = cflow.load("standard", quant="q8_0", **knobs)
    assert (subject.spec.graph, subject.model.quant) == (loaded.spec.graph, loaded.quant)


def test_a_state_is_written_in_the_latest_version_with_every_setting():
    latest = json.loads((FIXTURES / "version4_state.json").read_text())
    saved = json.loads(state_text(Settings(), Shelf()))
    assert (saved["version"], saved["settings"].keys()) == (4, latest["settings"].keys())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 5}, "newer"),
        ({"format": "x"}, "not a saved"),
        ({"settings": {"size": 3}}, "size"),
        ({"settings": {"position": -1}}, "position"),
        ({"settings": []}, "not a valid"),
        ({"notebook_model": {}}, "not a valid"),
    ],
)
def test_a_bad_state_is_refused(tmp_path, change, cause):
    state = json.loads((FIXTURES / "version2_state.json").read_text()) | change
    (tmp_path / "state.json").write_text(json.dumps(state))
    with pytest.raises(cflow.CflowError, match=cause):
        load_state(tmp_path / "state.json", Shelf(), Settings())
