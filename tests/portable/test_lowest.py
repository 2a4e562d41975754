"""A short tour of the project. `make lowest` runs it on the lowest versions that are allowed."""

import json
import re
import time
import tomllib
from pathlib import Path

import ipywidgets
import numpy as np
import pytest
from jupyter_client.manager import start_new_kernel

import cflow
import cflow_lab
from cflow_lab.views.tabs import TABS
from cflow_lab.widgets.assembly import descendants
from lab import PATIENCE, control, markup, open_view, settled, words

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"


def test_each_lower_bound_is_the_version_that_is_checked():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    bounds = {re.match(r"(\w+)>=([\d.]+)", line).groups() for line in project["dependencies"]}
    pins = re.findall(r"(\w+)==([\d.]+)", (ROOT / "constraints-lowest.txt").read_text())

    def without_zeros(pairs):
        return {(name, re.sub(r"(\.0)+$", "", version)) for name, version in pairs}

    assert without_zeros(bounds) <= without_zeros(pins)


def test_the_logits_are_those_of_torch():
    model = cflow.load(FIXTURES / "version1.cflow")
    expected = json.loads((FIXTURES / "version1_logits.json").read_text())
    assert model.tokenizer.encode(expected["text"]).ids == expected["ids"]
    with cflow.Engine(model, activations="f32") as engine:
        logits = engine.logits(expected["ids"])[-1]
    np.testing.assert_allclose(logits, expected["logits"], atol=2e-3)


@pytest.mark.parametrize("suffix", [".cflow", ".safetensors"])
def test_a_shipped_model_is_saved_and_loaded(tmp_path, shipped, suffix):
    cflow.save(shipped, tmp_path / f"model{suffix}")
    with (
        cflow.Engine(shipped) as before,
        cflow.Engine(cflow.load(tmp_path / f"model{suffix}")) as after,
    ):
        np.testing.assert_array_equal(after.logits([1, 5, 9]), before.logits([1, 5, 9]))


@pytest.fixture
def bench():
    made = cflow_lab.Workbench("arch2_4_combined", start=False)
    settled(made)
    yield made
    made.close()


@pytest.mark.slow
def test_every_tab_opens(bench):
    for index, tab in enumerate(TABS):
        assert bench._tabs.get_title(index) == tab.title
        view = open_view(bench, next(iter(tab.views)))
        assert words(view) and "cf-error" not in markup(view), words(view)


def test_the_sidebar_starts_folded_and_has_tooltips(bench):
    more = next(w for w in descendants(bench) if isinstance(w, ipywidgets.Accordion))
    assert (more.get_title(0), more.selected_index) == ("More settings", None)
    sent = control(bench, "quant").get_state()
    assert sent.get("tooltip") or sent.get("description_tooltip")


def test_the_same_settings_can_be_uploaded_twice(bench, tmp_path):
    settled(bench, expert_delay=1)
    bench.save(tmp_path / "mine.json")
    content = (tmp_path / "mine.json").read_bytes()
    view = open_view(bench, "share")
    upload = next(w for w in descendants(view) if isinstance(w, ipywidgets.FileUpload))
    file = {"name": "mine.json", "type": "", "size": len(content), "last_modified": 0}
    for count in (1, 2):
        settled(bench, expert_delay=3)
        if ipywidgets.__version__.startswith("7."):  # each message is as the browser sends it
            upload.set_state({"metadata": [file], "data": [memoryview(content)], "_counter": count})
        else:
            upload.set_state({"value": [file | {"content": memoryview(content)}]})
        settled(bench)
        assert bench._session.settings.expert_delay == 1
        assert "Loaded mine.json" in words(view)


@pytest.mark.slow
def test_a_real_kernel_passes_on_the_updates_of_threads():
    """The live chart is drawn by a thread, after the cell has ended."""
    manager, client = start_new_kernel(startup_timeout=PATIENCE)
    try:
        cell = client.execute("import cflow_lab; cflow_lab.Workbench('arch2_4_combined')")
        cell_has_ended, deadline = False, time.monotonic() + PATIENCE
        while True:
            message = client.get_iopub_msg(timeout=PATIENCE)
            kind, content = message["msg_type"], message["content"]
            assert kind != "error" and time.monotonic() < deadline, content
            if content.get("execution_state") == "idle":
                cell_has_ended |= message["parent_header"].get("msg_id") == cell
            if cell_has_ended and kind == "comm_msg" and "<cf-chart" in str(content):
                break
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_kernel_of_ones_own_is_traced():
    from own_kernels import in_tiles, page_aligned

    arrays = page_aligned((4, 512)), page_aligned(512), page_aligned(4)
    assert cflow.profile(in_tiles, *arrays, machine="xeon-e5-2650").l1 == (5 * 512 + 16) // 16
