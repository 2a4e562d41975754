"""The workbench without a browser: what its widgets hold after what a user does."""

import gc
import html
import io
import json
import random
import re
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

import ipywidgets
import pandas
import plotly.graph_objects
import pytest

import cflow
import cflow_lab
from cflow_lab.scenarios import SCENARIOS
from cflow_lab.settings import Settings
from cflow_lab.shelf import Shelf
from cflow_lab.spreadsheet import as_csv
from cflow_lab.views import ALONE
from cflow_lab.views.base import descendants
from cflow_lab.views.panel import Panel
from cflow_lab.workbench import TABS

MARKUP = '<img src=x onerror="alert(1)">'


def until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def page(widget):
    return " ".join(
        w.value
        for w in descendants(widget)
        if isinstance(w, ipywidgets.HTML) and not w.value.startswith("<style")
    )


def settle(bench):
    assert bench._changes.wait(180)
    assert all(view.wait(180) for view in bench._views.values())


def running(bench):
    """Waits for a sample that was taken with the current settings."""
    settle(bench)
    until(lambda: bench._decoder._running and bench._decoder._running[0] is bench._subject)
    seen = bench._live().samples[-1:]
    until(lambda: bench._live().samples[-1:] != seen)
    return bench._live()


def press(widget, label):
    next(
        w
        for w in descendants(widget)
        if isinstance(w, ipywidgets.Button) and w.description.startswith(label)
    ).click()


def open_tab(bench, name):
    bench._tabs.selected_index = list(TABS).index(name)
    settle(bench)
    return bench._views[name]


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("cflow-")]


@pytest.fixture
def bench():
    made = cflow_lab.Workbench()
    settle(made)
    yield made
    made.close()
    until(lambda: not our_threads())


def test_a_delay_swaps_in_the_model_trained_for_it(bench):
    running(bench)
    bench._controls.by_name["dense_delay"].value = 2
    snapshot = running(bench)
    assert "dense2_expert2, trained for this wiring" in page(bench)
    assert [sample.change for sample in snapshot.samples if sample.change] == ["δd 2"]
    until(lambda: len(bench._live().text) > 20)
    bench.set(expert_delay=5)
    settle(bench)
    assert "nearest one, dense2_expert2, runs rewired" in page(bench)
    assert bench._controls.by_name["expert_delay"].value == 5


@pytest.mark.parametrize("tab", ["overview", "compare"])
def test_the_note_on_the_weights_follows_the_model_under_any_tab(bench, tab):
    open_tab(bench, tab)
    for size, trained in [("paper", False), ("tiny", True)]:
        bench.set(size=size)
        settle(bench)
        assert ("The shipped checkpoint" in page(bench)) == trained
        assert ("Random weights: the speed is real" in page(bench)) != trained


def test_stop_ends_the_threads_and_start_works_again(bench):
    bench.set(threads=2, storage="disk")
    running(bench)
    press(bench, "Stop")
    until(lambda: not our_threads())
    assert "Stopped." in page(bench)
    press(bench, "Start")
    assert running(bench).threads == 2


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model": MARKUP}, "is unknown"),
        ({"top_k": 99}, "top_k must be"),
        ({"prompt": ""}, "prompt is empty"),
        ({"size": "31b"}, "GB of memory"),
    ],
)
def test_an_error_is_shown_and_the_last_good_setting_keeps_running(
    bench, monkeypatch, change, words
):
    monkeypatch.setenv("MEM_LIMIT", str(12 << 30))
    running(bench)
    good = bench._decoder._running
    bench.set(**change)
    until(lambda: words in page(bench))
    seen = bench._live().samples[-1]
    until(lambda: bench._live().samples[-1] != seen)
    assert bench._decoder._running is good
    assert MARKUP not in page(bench)


def test_a_control_that_does_not_apply_says_why(bench):
    bench.set(preset="arch1", row_major=True)
    settle(bench)
    controls = bench._controls.by_name
    assert {
        name
        for name in ("dense_delay", "expert_delay", "top_k", "tile_rows")
        if controls[name].disabled
    } == {"expert_delay", "top_k", "tile_rows"}
    assert "This model has no experts." in page(bench)
    bench.set(preset="arch2_4_sync")
    settle(bench)
    assert [controls[name].value for name in ("dense_delay", "expert_delay", "top_k")] == [1, 0, 2]


@pytest.mark.filterwarnings("ignore:.*not trained ternary")
def test_random_changes_leave_no_stale_view_and_no_leak(bench):
    dice, controls = random.Random(0), bench._controls.by_name
    running(bench)
    widgets_before = len(ipywidgets.widgets.widget._instances)
    for _ in range(500):
        control = controls[
            dice.choice(
                [name for name in controls if name not in ("model", "prompt", "size", "chat")]
            )
        ]
        if control.disabled:
            continue
        if isinstance(control, ipywidgets.IntSlider):
            control.value = dice.randint(control.min, control.max)
        else:
            control.value = (
                dice.choice(control.options)[1]
                if hasattr(control, "options")
                else not control.value
            )
        time.sleep(dice.choice([0, 0, 0, 0.02]))
    bench.set(disk_gb_per_second=0.0)
    running(bench)
    assert "cf-error" not in page(bench)
    fresh = cflow_lab.Workbench(start=False, **vars(bench._settings))
    settle(fresh)
    assert [page(part) for part in bench._overview._parts] == [
        page(part) for part in fresh._overview._parts
    ]
    assert {n: c.value for n, c in controls.items()} == {
        n: c.value for n, c in fresh._controls.by_name.items()
    }
    fresh.close()
    gc.collect()
    assert len(ipywidgets.widgets.widget._instances) <= widgets_before + 10


def test_running_a_cell_again_replaces_its_workbench_and_two_cells_keep_two(monkeypatch):
    from cflow_lab import replacing

    request = {}
    monkeypatch.setattr(
        "IPython.get_ipython", lambda: type("Shell", (), {"get_parent": lambda _: request})()
    )
    monkeypatch.setattr(replacing, "_made", {})
    made = []
    for run, cell in enumerate(["other", *["same"] * 20]):
        request |= {"metadata": {"cellId": cell}, "header": {"msg_id": run}}
        made.append(cflow_lab.Workbench())
    assert running(made[0]).samples and running(made[-1]).samples
    until(lambda: our_threads().count("cflow-lab-decoder") == 2)
    made[0].close()
    made[-1].close()
    until(lambda: not our_threads())


@pytest.mark.parametrize("name", ALONE)
def test_each_view_works_alone_and_its_figures_are_valid_plotly(name):
    view = cflow_lab.view(name, dense_delay=1)
    assert view.wait(300)
    assert "<h4>" in page(view)
    assert "cf-error" not in page(view)
    dropdowns = [w for w in descendants(view) if isinstance(w, ipywidgets.Dropdown)]
    assert all(dropdown.index is not None for dropdown in dropdowns)  # or the browser shows a blank
    for panel in descendants(view):
        if (
            isinstance(panel, Panel)
            and panel.chart
            and (figure := json.loads(panel.chart.figure_json))
        ):
            assert plotly.graph_objects.Figure(figure["data"], figure["layout"]).data
    view.close()


def test_the_dag_draws_the_graphs_own_edges_and_lights_its_path():
    def own(net):
        x = net.embedding()
        return net.head(x + net.dense(x, name=MARKUP) + net.attention(x))

    for spec in (cflow.preset("arch2_4_combined", layers=32), cflow.preset("standard", wiring=own)):
        svg, path = page(cflow_lab.view("dag", spec)), cflow.traffic(spec).critical_path
        assert svg.count("<path") == sum(len(node.inputs) for node in spec._graph.nodes)
        assert svg.count('stroke-width="3"') == len(path) - 1
        assert MARKUP not in svg
    for undelayed in ("standard", "arch1", "arch5", "ssm_ternary_moe"):
        assert "(delayed)" not in page(cflow_lab.view("dag", preset=undelayed))
    svg = page(cflow_lab.view("dag", cflow.preset("arch2_4_combined", layers=3)))
    assert set(re.findall(r"<title>(\S+) reads (\S+) .delayed", svg)) == {
        ("dense.0", "embedding"), ("dense.1", "h[0]"), ("dense.2", "h[1]"),
        ("x[3]", "experts.0"), ("final", "experts.1"), ("final", "experts.2"),
    }  # fmt: skip


def test_pin_change_compare(bench):
    view = open_tab(bench, "compare")
    bench.set(size="paper")
    settle(bench)
    press(view, "Pin")
    settle(bench)
    bench.set(top_k=8, tile_rows=64)  # it is still being laid out when Compare is pressed
    settle(bench)
    press(view, "Compare")
    settle(bench)
    assert "the pinned speed" in page(view)
    runs = pandas.read_csv(io.BytesIO(view._download.content().encode()))
    assert runs[["run", "top_k", "tile"]].values.tolist() == [
        ["pinned: arch2_4_combined", 2, "128×256"],
        ["top-8, 64×256", 8, "64×256"],
    ]
    assert (runs.tokens_per_second > 0).all()
    assert runs.ratio_low[1] <= runs.ratio[1] <= runs.ratio_high[1]
    assert running(bench).samples[-1].predicted  # it goes on by itself, now with a prediction


def test_a_spreadsheet_runs_no_name():
    assert as_csv([{"name": "=cmd()", "gain": -1.5}]).splitlines()[1] == "'=cmd(),-1.5"


def test_training_stops_with_a_checkpoint_that_opens(bench, tmp_path, monkeypatch, story):
    monkeypatch.chdir(tmp_path)
    running(bench)
    Path("text.txt").write_text(story * 8)
    view = open_tab(bench, "train")
    view._corpus.value = "text.txt"
    press(view, "Train")
    until(lambda: "the loss is" in page(view))
    assert "Paused while" in bench._live().status
    press(view, "Stop training")
    settle(bench)
    press(view, "Open in the workbench")
    settle(bench)
    assert 0 < bench._subject.model._card.training["step"] < 32
    assert bench._subject.spec._graph == cflow.preset("arch2_4_combined", size="tiny")._graph


def test_a_state_is_saved_loaded_copied_and_reported(bench, tmp_path):
    bench.set(dense_delay=3, tile_rows=24, prompt=f"</script>{MARKUP}", storage="disk")
    running(bench)
    bench.save(tmp_path / "état.json")
    other = cflow_lab.Workbench(start=False)
    other.load(tmp_path / "état.json")
    settle(other)
    assert other._settings == bench._settings
    assert other._controls.by_name["tile_rows"].value == 24
    other.close()
    scope = {}
    exec(bench._subject.as_python(), scope)
    assert scope["model"].spec == bench._subject.spec
    assert (scope["engine"]._options.tile, scope["engine"]._options.storage) == ((24, 256), "disk")
    report = bench.report()
    assert "The critical path" in report
    assert "Measured on" in report
    assert MARKUP not in report
    assert not re.search(r"<(script|link)[^>]+(src|href)=", report[: report.index("<script>")])


def test_version_1_states_open_for_ever():
    loaded = Settings.load(Path(__file__).parents[1] / "fixtures" / "version1_state.json")
    assert (loaded.preset, loaded.size, loaded.dense_delay, loaded.tile, loaded.prompt) == (
        "standard",
        "paper",
        2,
        (64, 512),
        "Zoë",
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "newer"),
        ({"format": "x"}, "not a saved"),
        ({"settings": {"size": 3}}, "size"),
        ({"settings": []}, "not a valid"),
    ],
)
def test_a_bad_state_is_refused(tmp_path, change, cause):
    (tmp_path / "state.json").write_text(json.dumps(json.loads(Settings().to_json()) | change))
    with pytest.raises(cflow.CflowError, match=cause):
        Settings.load(tmp_path / "state.json")


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_scenario_sets_the_knobs_and_can_be_played_again(bench, name, hub_model):
    wanted = Settings().replace(**SCENARIOS[name].settings)
    if wanted.model:
        hub_model(wanted.model)
    for _ in range(2):
        bench.set(tile_rows=8)
        bench._scenario.value = name
        settle(bench)
        assert bench._subject.settings == wanted
    assert running(bench).samples
    assert html.escape(SCENARIOS[name].watch) in page(bench)
    assert "cf-error" not in page(bench)


def test_another_model_or_size_brings_what_it_needs():
    ternary = Settings(dense_delay=3, top_k=5).moved(preset="ssm_ternary_moe")
    assert ternary == Settings(preset="ssm_ternary_moe", quant="ternary")
    assert ternary.moved(model="other.cflow").quant == "q4_0"
    assert ternary.moved(preset="standard", top_k=3) == Settings(preset="standard", top_k=3)
    assert Settings(size="deep", expert_delay=20).moved(size="8b").expert_delay == 4


def test_the_dag_downloads_as_an_svg_that_stands_alone(bench):
    svg = open_tab(bench, "share")._dag()
    labels = {text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")}
    assert {"in", "out", "A0", "D3", "E5"} <= labels
    assert "var(--" not in svg


def test_the_scorecard_narrows_to_one_claim():
    shown = page(cflow_lab.view("scorecard", claim=7))
    assert "Delays cut the critical path" in shown
    assert "Tiles cut" not in shown
    for name, claim in (("scorecard", 0), ("scorecard", 99), ("dag", 7)):
        with pytest.raises(cflow.CflowError, match="claim"):
            cflow_lab.view(name, claim=claim)


def test_opening_the_workbench_never_imports_torch(run_python):
    program = """
        import sys, time, cflow_lab
        bench = cflow_lab.Workbench()
        while not bench._live().samples:
            time.sleep(0.1)
        bench._tabs.selected_index = bench._tabs.titles.index("Train")
        print(list(bench._views), {"torch", "transformers"} & sys.modules.keys())
    """
    assert run_python(program).strip() == "['overview', 'train'] set()"


def test_a_file_that_has_changed_is_loaded_again(tmp_path):
    shelf, settings = Shelf(), Settings(model=str(tmp_path / "model.safetensors"))
    for name in ("standard", "arch1"):
        cflow.save(cflow.load(name), settings.model)
        assert shelf.subject(settings).spec.name == name
