"""The views, alone and in their tabs."""

import io
import re
from pathlib import Path
from xml.etree import ElementTree

import ipywidgets
import pandas
import pytest

import cflow
import cflow_lab
from cflow_lab.alone import ALONE
from cflow_lab.drawing.dag import steps_of
from cflow_lab.session.worker import WORKER
from cflow_lab.spreadsheet import as_csv
from cflow_lab.widgets.download import Download
from cflow_lab.widgets.frame import descendants
from lab import MARKUP, click, control, markup, open_view, press, settled, until, words
from slow_hub import slow_hub


def downloaded(view, label):
    buttons = (w for w in descendants(view) if isinstance(w, Download))
    return next(one for one in buttons if label in one.label).content()


def csv_of(view):
    return pandas.read_csv(io.BytesIO(downloaded(view, "CSV").encode()))


@pytest.mark.slow
@pytest.mark.parametrize("name", ALONE)
def test_each_view_works_alone_and_saves_without_a_browser(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a retrofit writes a file, and needs a new delay
    view = cflow_lab.view(name, "standard" if name == "retrofit" else None, dense_delay=1)
    title = words(re.search("<h4>.*?</h4>", markup(view))[0])
    assert "cf-error" not in markup(view)
    dropdowns = [w for w in descendants(view) if isinstance(w, ipywidgets.Dropdown)]
    assert all(dropdown.index is not None for dropdown in dropdowns)  # or the browser shows a blank
    for suffix in (".svg", ".html", ".csv"):
        view.save(tmp_path / f"view{suffix}")
    assert title in " ".join(ElementTree.parse(tmp_path / "view.svg").getroot().itertext())
    assert title in words((tmp_path / "view.html").read_text(encoding="utf-8"))
    if name != "train":  # it has no numbers before it has run
        assert pandas.read_csv(tmp_path / "view.csv").shape == view.data.shape
        assert len(view.data) > 1
    with pytest.raises(cflow.CflowError, match=r"\.svg, \.html or \.csv"):
        view.save(tmp_path / "view.png")
    view.close()


def test_a_views_data_are_the_engines_numbers():
    data = cflow_lab.view("misses", size="paper", position=300).data
    misses = cflow.misses(cflow.preset("arch2_4_combined"), position=300, tile=(128, 256))
    assert dict(zip(data.operator, data.l1, strict=True)) == {
        name: levels[0] for name, levels in misses.by_operator.items()
    }


def test_the_dag_draws_the_graphs_own_edges_and_lights_its_path():
    def own(net):
        x = net.embedding()
        return net.head(x + net.dense(x, name=MARKUP) + net.attention(x))

    for spec in (cflow.preset("arch2_4_combined", layers=32), cflow.preset("standard", wiring=own)):
        svg, path = markup(cflow_lab.view("dag", spec)), cflow.traffic(spec).critical_path
        assert svg.count("<path") == sum(len(node.inputs) for node in spec.graph.nodes)
        assert len(re.findall('<path [^>]*stroke="#d55e00"', svg)) == len(path) - 1
        assert MARKUP not in svg
    for undelayed in ("standard", "arch1", "arch5", "ssm_ternary_moe"):
        assert "(delayed)" not in markup(cflow_lab.view("dag", preset=undelayed))
    svg = markup(cflow_lab.view("dag", cflow.preset("arch2_4_combined", layers=3)))
    assert set(re.findall(r"<title>(\S+) reads (\S+) .delayed", svg)) == {
        ("dense.0", "embedding"), ("dense.1", "h[0]"), ("dense.2", "h[1]"),
        ("x[3]", "experts.0"), ("final", "experts.1"), ("final", "experts.2"),
    }  # fmt: skip


@pytest.mark.parametrize("delays", [(0, 0), (1, 0), (0, 2), (1, 2), (3, 1)])
def test_blocks_in_one_column_never_wait_for_each_other(delays):
    graph = cflow.preset("standard", dense_delay=delays[0], expert_delay=delays[1]).graph
    steps, needs = steps_of(graph), {}
    for node in graph.nodes:
        needs[node.name] = set(node.inputs).union(*(needs[name] for name in node.inputs))
        if node.kind != "sum":
            assert all(steps[name] < steps[node.name] for name in needs[node.name])
    assert (steps["dense.3"] == steps["experts.2"]) == (delays[0] > 0)


def test_a_deep_dag_is_seen_whole_and_can_be_zoomed():
    view = cflow_lab.view("dag", cflow.preset("standard", layers=30))
    assert 'viewBox="0 0 600 ' in markup(view)
    assert ">D29<" not in markup(view)  # no room for labels
    for _ in range(3):
        press(view, "+")
    assert ">D29<" in markup(view)


def test_the_dag_downloads_as_an_svg_that_stands_alone(bench):
    svg = downloaded(open_view(bench, "share"), "DAG")
    labels = {text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")}
    assert {"in", "out", "A0", "D3", "E5"} <= labels
    assert "var(--" not in svg


@pytest.mark.slow
def test_a_verdict_lasts_only_for_the_settings_that_it_compared(bench, monkeypatch):
    monkeypatch.setattr("cflow.runtime.options.usable_cores", lambda: 2)
    view = open_view(bench, "compare")
    press(view, "Pin")
    assert "threads 1 → 2" in settled(bench, top_k=8, quant="f32")  # automatic on both sides
    press(view, "Compare")
    until(lambda: WORKER.running and WORKER.running.doing == "Comparing")
    click(bench, "cancel")
    assert "Cancelled." in settled(bench)
    assert csv_of(view).empty
    click(bench, "retry")
    assert "the pinned speed" in settled(bench)
    rows = csv_of(view)
    assert rows[["top_k", "threads"]].values.tolist() == [[2, 1], [8, 2]]
    assert rows.baseline_row[1] == 0
    assert rows.ratio_low[1] <= rows.ratio[1] <= rows.ratio_high[1]
    assert "the pinned speed" not in settled(bench, top_k=4)
    assert "the pinned speed" in settled(bench, top_k=8)


def test_two_files_of_one_architecture_are_a_change(workbench, tmp_path):
    for name in "ab":
        cflow.save(cflow.load("standard"), tmp_path / f"{name}.cflow")
    bench = workbench(tmp_path / "a.cflow")
    press(open_view(bench, "compare"), "Pin")
    assert re.search(
        r"since: model \S+a.cflow → \S+b.cflow", settled(bench, model=f"{tmp_path}/b.cflow")
    )


def test_a_spreadsheet_runs_no_name():
    assert as_csv([{"name": "=cmd()", "gain": -1.5}]).splitlines()[1] == "'=cmd(),-1.5"


@pytest.mark.slow
def test_what_if_takes_its_own_disk_and_the_latest_measurement(workbench):
    bench = workbench(size="paper", storage="disk", disk_gb_per_second=0.05)
    view = open_view(bench, "what_if")

    def speed():
        return float(re.search(r"the speed is ([\d,.]+)", settled(bench))[1].replace(",", ""))

    capped = speed()
    assert capped < 0.05e9 / 5.3e6  # the experts that a token reads are 5.3 MB
    view._disk.value = 7.0
    assert speed() > 3 * capped
    assert "a disk of 7 GB/s" in words(view)
    before = view.data
    press(open_view(bench, "machine"), "Measure again")
    settled(bench)
    assert not open_view(bench, "what_if").data.equals(before)
    settled(bench, preset="arch1")
    assert not re.search("expert|δe|disk", words(view))
    assert view._disk.disabled


def test_only_a_checkpoint_as_it_was_trained_is_ringed(bench):
    view = open_view(bench, "quality")
    for settings, ringed in [({}, True), ({"dense_delay": 5}, False), ({"top_k": 1}, False)]:
        settled(bench, **{"dense_delay": None} | settings)
        assert ("this setting" in words(view)) == ringed


def test_the_timeline_keeps_earlier_recordings(workbench):
    bench = workbench(storage="disk", expert_delay=0, threads=1)
    view = open_view(bench, "timeline")
    settled(bench, expert_delay=2)
    assert re.search("Now: δe 2.*Earlier: δe 0", words(view))
    assert "each other" not in words(view)
    assert "traceEvents" in downloaded(view, "Perfetto")


def test_the_l1_walk_follows_the_tile_sliders(bench):
    view, pictures = open_view(bench, "l1_walk"), set()
    for tile in ({}, {"tile_rows": 8}, {"tile_columns": 4096}):
        settled(bench, **tile)
        pictures.add(re.search("<svg.*</svg>", markup(view))[0])
    assert len(pictures) == 3


def test_cancel_keeps_the_recorded_study(bench):
    view = open_view(bench, "silicon")
    recorded = view.data
    press(view, "Run a short version")
    click(bench, "cancel")
    assert "Cancelled." in settled(bench)
    assert view.data.equals(recorded)


def test_the_scorecard_narrows_to_one_claim():
    shown = words(cflow_lab.view("scorecard", claim=7))
    assert "Delays cut the critical path" in shown
    assert "Tiles cut" not in shown
    for name, claim in (("scorecard", 0), ("scorecard", 99), ("dag", 7)):
        with pytest.raises(cflow.CflowError, match="claim"):
            cflow_lab.view(name, claim=claim)


@pytest.mark.slow
def test_a_training_run_keeps_its_title_resumes_and_opens(workbench, tmp_path, monkeypatch, story):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(story * 8)
    bench = workbench(start=True)
    view = open_view(bench, "train")
    view._corpus.value = '"text.txt" '

    def train_past(step):
        press(view, "Train")
        until(lambda: view._run.losses and view._run.losses[-1][0] > step)
        bench.set(expert_delay=0)
        until(lambda: "Paused while" in words(bench) and "δe = 2, top-2: after" in words(view))
        assert "δe = 0" not in words(view)
        press(view, "Stop training")
        assert view.wait(240)
        return list(view.data.step)

    first = train_past(0)
    settled(bench, expert_delay=2)
    second = train_past(first[-1])
    assert second == list(range(1, second[-1] + 1))
    assert first[-1] < second[-1] < 32
    for _ in range(2):
        press(view, "Open in the workbench")
        settled(bench)
        assert bench._session.subject.graph == cflow.preset("arch2_4_combined", size="tiny").graph
        control(bench, "expert_delay").box.value = 1
        settled(bench)


def test_training_can_be_stopped_while_its_corpus_downloads(workbench, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with slow_hub(tmp_path) as hub:
        view = open_view(workbench(), "train")
        press(view, "Train")
        assert hub.stalled.wait(120)
        press(view, "Stop training")
        assert view.wait(120)
    assert "stopped before its first step" in words(view)
