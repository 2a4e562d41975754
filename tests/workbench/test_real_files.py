"""Models that cflow did not train: the choice to download them, their formats, and their DAGs."""

import json
import re
import sys

import pytest

import cflow
from cflow.formats.gguf.export import export_gguf
from cflow.formats.loading import is_downloaded
from cflow.quants.formats import QUANTS
from cflow_lab.drawing.dag import dag, step_count
from cflow_lab.session.python_source import python_script, spec_source
from cflow_lab.session.saved import load_state, state_text
from cflow_lab.session.scenarios import SCENARIOS, Hint, Scenario
from cflow_lab.session.settings import Settings
from cflow_lab.session.shelf import Shelf
from cflow_lab.views.overview.node_details import node_details
from lab import button, control, markup, open_view, press, settled, words
from slow_hub import slow_hub


@pytest.fixture
def hub(tmp_path):
    with slow_hub(tmp_path) as hub:
        hub.release()
        yield hub


@pytest.fixture
def large_scenario(hub, monkeypatch):
    """The real mixture's scenario, with the stand-in's model in place of Granite."""
    hint = Hint("It has arrived.", {"model": hub.repository})
    asks = SCENARIOS["a real mixture"].asks_first
    scenario = Scenario({"model": hub.repository}, (hint,), asks_first=asks)
    monkeypatch.setitem(SCENARIOS, "a real mixture", scenario)


@pytest.fixture
def folder(hub, tmp_path):
    (tmp_path / "llama").mkdir()
    for name, data in hub.files.items():
        (tmp_path / "llama" / name).write_bytes(data)
    return str(tmp_path / "llama")


def offer(hub):
    return f"{hub.repository} is a download of {sum(map(len, hub.files.values())) / 1e3:.0f} kB"


def asked_for_weights(hub):
    return any(path.endswith(".safetensors") for path in hub.requests)


def opened(model=None, **settings):
    shelf = Shelf()
    return shelf, shelf.subject(shelf.first_settings(model, Settings(), settings))


def formats(model):
    matrices = (t for t in model.spec.graph.tensors.values() if t.kind == "matrix")
    return {tensor.name: model.weights.source.quant_of(tensor) for tensor in matrices}


def reproduced(subject):
    names = {"cflow": cflow}
    exec(subject.python, names)
    return names["model"]


def test_a_click_states_the_size_and_downloads_nothing(workbench, hub, large_scenario, tmp_path):
    bench = workbench(top_k=1, scenario="top-k and quality")
    before = bench._session.settings
    state, shelf = tmp_path / "state.json", Shelf()
    state.write_text(state_text(Settings(model=hub.repository), shelf))
    described = json.loads(state_text(Settings(model=shelf.add(cflow.load("standard"))), shelf))
    described["notebook_model"]["source"] = hub.repository
    (tmp_path / "own.json").write_text(json.dumps(described))
    upload = open_view(bench, "share")._load
    for ask in (
        lambda: setattr(control(bench, "model"), "value", hub.repository),
        lambda: setattr(bench._sidebar.scenario, "value", "a real mixture"),
        lambda: upload(state),
        lambda: upload(tmp_path / "own.json"),
    ):
        ask()
        bench.stop()
        assert offer(hub) in settled(bench)
        accept = button(bench._notices, "Download")
        press(bench, "Not now")
        accept.click()  # too late
        assert "trained with top-2" in settled(bench)
        assert bench._session.settings == before
        assert bench._sidebar.scenario.value == "top-k and quality"
    assert not asked_for_weights(hub)


@pytest.mark.slow
def test_an_accepted_download_opens_and_says_how_it_is_rounded(workbench, hub):
    bench = workbench()
    control(bench, "model").value = hub.repository
    settled(bench)
    for _ in range(2):
        press(bench._notices, "Download")
    assert "The weights run as they are stored, in f32" in settled(bench)
    assert "rounded to q4_0, but the output head only to q8_0" in settled(bench, quant="q4_0")
    assert "head_quant='q8_0'" in words(open_view(bench, "share"))


@pytest.mark.slow
def test_a_large_scenario_asks_unless_a_program_waits_for_it(workbench, hub, large_scenario):
    bench = workbench(scenario="a real mixture", wait=False)
    assert bench._session.wait(120)
    assert offer(hub) in words(bench)
    assert not asked_for_weights(hub)
    assert "It has arrived." in settled(bench)


@pytest.mark.slow
def test_a_program_that_names_a_model_needs_no_click(workbench, hub):
    bench = workbench(hub.repository, wait=False)
    assert bench._session.wait(120)
    assert is_downloaded(hub.repository)


@pytest.mark.skipif(sys.platform == "win32", reason="Its peak memory cannot be read there")
def test_granite_answers_and_its_knobs_act_within_2_gb(hub_model, run_python):
    hub_model(SCENARIOS["a real mixture"].settings["model"])
    program = """
        import json, cflow_lab
        from cflow.host.limits import peak_resident_bytes
        from lab import settled
        bench = cflow_lab.Workbench(scenario="a real mixture")
        answer = settled(bench)
        for knobs in ({"top_k": 4}, {"top_k": 8, "expert_delay": 1}, {"tile_rows": 64}):
            last = settled(bench, **knobs)
        rows = bench.results[["weight_bytes", "path_bytes", "perplexity"]].to_dict("records")
        print(json.dumps([answer, last, rows, peak_resident_bytes()]))
    """
    printed = run_python(program, MEM_LIMIT=str(2 << 30))  # as Binder sets it
    answer, last, (plain, top_4, delayed, _), peak_bytes = json.loads(printed)
    assert "unpaired because two engines do not fit in memory" in last
    assert "Rayleigh scattering" in answer
    assert top_4["weight_bytes"] < 0.8 * plain["weight_bytes"]
    assert delayed["path_bytes"] < 0.6 * plain["path_bytes"]
    assert plain["perplexity"] < top_4["perplexity"] < delayed["perplexity"]
    assert peak_bytes < 1.8e9  # Binder's 2 GB also hold the Jupyter server


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("quant", "head"), [("q4_0", "q8_0"), ("q8_0", "q8_0"), ("bf16", "bf16")])
def test_an_imported_head_is_never_rounded_below_8_bits(folder, quant, head):
    _, subject = opened(folder, quant=quant)
    found = formats(subject.model)
    assert found == formats(reproduced(subject))
    assert found.pop("embedding") == head
    assert set(found.values()) == {quant}
    assert (
        ("head_quant" in python_script(subject)) == bool(subject.formats_remark) == (quant != head)
    )


def test_our_own_checkpoints_are_rounded_whole(tmp_path):
    cflow.save(cflow.load("standard", quant="f32"), tmp_path / "own.safetensors")
    assert opened(tmp_path / "own.safetensors")[1].model.quant == "q4_0"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("head", ["q4_0", "q8_0"])
def test_a_notebooks_own_rounding_survives_a_state_and_its_python(folder, tmp_path, head):
    model = cflow.load(folder, quant="q4_0", head_quant=head)
    shelf, subject = opened(model)
    (tmp_path / "state.json").write_text(state_text(subject.settings, shelf))
    other = Shelf()
    restored = other.subject(load_state(tmp_path / "state.json", other, Settings())[0])
    for copy in (subject.model, reproduced(subject), restored.model):
        assert formats(copy) == formats(model)


def test_a_gguf_runs_as_it_is_stored_until_the_user_chooses(folder, tmp_path):
    path = tmp_path / "one" / "model.gguf"
    path.parent.mkdir()
    export_gguf(cflow.load(folder, quant="q8_0", head_quant="f32"), path)
    stored = cflow.load(path)
    for source in (path, path.parent):
        _, subject = opened(source)
        assert formats(subject.model) == formats(reproduced(subject)) == formats(stored)
        assert "as they are stored, in f32 + q8_0" in subject.formats_remark
        assert (subject.configuration.values["quant"], subject.bits) == ("f32+q8_0", 8)
        # The tied table is read whole as the head, and so is every other weight.
        assert subject.traffic.streamed_bytes == pytest.approx(stored.layout().size_bytes, rel=0.02)
    assert opened(path, quant="q4_0")[1].model.quant == "q4_0+q8_0"
    assert subject.settings.moved(model="").quant == "q4_0"


@pytest.mark.parametrize(
    "name",
    [
        "a/b",
        "a/b-GGUF:Q4_K_M",
        "a/b/c.gguf",
        "hf.co/a/b:Q8_0",
        "https://huggingface.co/a/b/resolve/main/c.gguf?download=true",
    ],
)
def test_the_model_box_takes_hub_ids_and_runs_them_as_they_are_stored(name):
    assert Settings().moved(model=f" {name}") == Settings(model=name, quant="stored", chat=True)


def test_a_mix_is_a_setting_in_any_spelling():
    _, subject = opened(quant="q4_k_m", size="paper")
    assert (subject.settings.quant, subject.main_quant) == ("Q4_K_M", "q4_k")
    assert "gives this model matrices in q4_k + q5_k + q6_k + q8_0" in subject.formats_remark
    assert formats(reproduced(subject)) == formats(subject.model)


def test_what_a_k_quant_does_to_tiles_and_to_narrow_rows_is_said():
    spec = cflow.preset("standard", size="tiny", layers=1, width=256, heads=4, dense_width=256)
    wide, narrow, rows = (
        opened(spec, quant="q4_k", **tile)[1]
        for tile in ({}, {"tile_columns": 64}, {"row_major": True})
    )
    assert wide.formats_remark == "Matrices whose rows do not suit q4_k are in q5_0."
    assert "Tiles of q4_k are widened to 256 columns." in narrow.formats_remark
    assert "Row-major has no kernel for q4_k" in rows.formats_remark
    assert rows.configuration.sizes.weight_bytes > 1.5 * wide.configuration.sizes.weight_bytes


@pytest.mark.slow
@pytest.mark.parametrize("quant", [*QUANTS, "Q3_K_M", "stored"])
def test_every_format_works_in_the_views_that_depend_on_it(workbench, quant):
    bench = workbench(size="paper", quant=quant, tile_columns=64)
    bench.measure()
    for name in (
        "overview",
        "traffic",
        "tiles_against_rows",
        "layout",
        "machine",
        "what_if",
        "fit",
    ):
        assert "cf-error" not in markup(open_view(bench, name)), name


def test_sandwich_norms_add_no_step_and_hide_no_delay():
    def delayed(spec):
        found = re.findall(r"<title>(\S+) reads (\S+) .delayed", dag(spec.graph, ()).body)
        return {(reader, source.removeprefix("post_")) for reader, source in found}

    for delay in (0, 1):
        plain = cflow.preset("standard", size="tiny", experts=0, dense_delay=delay)
        sandwich = plain.replace(post_norms=True)
        assert step_count(sandwich.graph) == step_count(plain.graph)
        assert delayed(sandwich) == delayed(plain)
        assert 'data-click="node:post_dense.2"' in dag(sandwich.graph, ()).body


def test_a_node_names_what_its_family_adds_and_the_program_rebuilds_it():
    spec = cflow.preset("standard", size="tiny", experts=0, layers=2, window=16).replace(
        global_layers=(1,), nope_layers=(1,), residual_scale=0.22, learned_positions=99
    )

    def said(name):
        return node_details(spec.graph[name], (1, 0), None, None)

    assert "x[1] + 0.22 × attention.1" in said("h[1]")
    assert "last 16 positions" in said("attention.0")
    assert "last" not in said("attention.1")
    assert ("no RoPE" in said("attention.0"), "no RoPE" in said("attention.1")) == (False, True)
    assert "each of 99 positions" in said("embedding")
    names = {"cflow": cflow}
    exec(spec_source(spec), names)
    assert names["spec"].graph == spec.graph
    with pytest.raises(cflow.CflowError, match="only 99 positions"):
        opened(spec, position=99)[1].configuration  # noqa: B018
