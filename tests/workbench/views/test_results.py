import io
import re

import pandas
import pytest

import cflow
from cflow.measure.steps import StepTimer
from cflow_lab.session.jobs import WORKER
from cflow_lab.views.results import share
from cflow_lab.widgets.assembly import descendants
from cflow_lab.widgets.download import Download
from lab import click, open_view, press, settled, until, words


def downloaded(view, label):
    buttons = (w for w in descendants(view) if isinstance(w, Download))
    return next(one for one in buttons if label in one.label).content()


def csv_of(view):
    return pandas.read_csv(io.BytesIO(downloaded(view, "CSV").encode()))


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


def test_the_speeds_of_a_comparison_are_among_the_settings_tried(bench, monkeypatch):
    monkeypatch.setattr("cflow_lab.views.results.compare._COMPARE_SECONDS", 0.01)
    monkeypatch.setattr(StepTimer, "speed", lambda timer, _: 600 / timer.engine.model.spec.top_k)
    press(open_view(bench, "compare"), "Pin")
    settled(bench, top_k=1)
    press(bench._shown, "Compare")
    assert "600 against 300 tokens/s" in settled(bench)
    shown = words(open_view(bench, "tried"))
    assert "Setting 2 is the fastest" in shown
    assert "600 2.00× (2.00 to 2.00) of 300" in shown


@pytest.mark.parametrize(("top_k", "is_loaded"), [(4, True), (99, False)])
def test_a_state_is_said_to_be_loaded_only_if_it_was(bench, monkeypatch, top_k, is_loaded):
    view = open_view(bench, "share")
    state = downloaded(view, "Save settings").replace('"top_k": null', f'"top_k": {top_k}')
    monkeypatch.setattr(share, "take_uploads", lambda _: [("mine.json", state.encode())])
    view._uploaded()
    assert ("Loaded mine.json" in settled(bench)) == is_loaded
    assert (bench._session.settings.top_k == top_k) == is_loaded
