import io
import re

import pandas
import pytest

import cflow
from cflow_lab.session.worker import WORKER
from cflow_lab.widgets.download import Download
from cflow_lab.widgets.frame import descendants
from lab import click, open_view, press, settled, until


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
