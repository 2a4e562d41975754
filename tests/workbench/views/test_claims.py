import json

import pytest

import cflow
import cflow_lab
from cflow.studies.neighbours import silicon
from cflow.studies.recorded import recorded
from cflow_lab.session.jobs import WORKER, Job
from lab import click, open_view, press, settled, until, words


def rows_run_here(view):
    return set(view.data.query("basis != 'recorded'").number)


def test_a_short_test_that_cannot_run_says_why_and_keeps_the_recorded_one(bench, monkeypatch):
    def refuse(*_):
        raise cflow.CflowError("There is too little memory.")

    monkeypatch.setattr(silicon, "cloned_model", refuse)
    view = open_view(bench, "silicon")
    before = view.data
    press(view, "Run a short version")
    assert "There is too little memory." in settled(bench)
    assert view.data.equals(before)


def test_cancel_keeps_the_recorded_study(bench):
    view = open_view(bench, "silicon")
    before = view.data
    press(view, "Run a short version")
    click(bench, "cancel")
    assert "Cancelled." in settled(bench)
    assert view.data.equals(before)


def test_the_scorecard_narrows_to_one_claim():
    shown = words(cflow_lab.view("scorecard", claim=7))
    assert "Delays cut the critical path" in shown
    assert "Tiles cut" not in shown
    for name, claim in (("scorecard", 0), ("scorecard", 99), ("hact", 7), ("dag", 7)):
        with pytest.raises(cflow.CflowError, match="claim"):
            cflow_lab.view(name, claim=claim)


def test_a_design_narrows_to_one_claim():
    view = cflow_lab.view("hact", claim=18)
    assert "contiguous blocks" in words(view)
    assert "cliff" not in words(view)
    assert set(view.data["curve"]) == {"blocks", "strided"}


def test_only_the_rows_that_are_named_are_tested():
    steps = []
    card = cflow.claims(quick=True, rows=[17, 5, 5], progress=lambda *step: steps.append(step))
    shipped = recorded("claims")["claims"]
    analytic, trained = card.to_json()["claims"]
    assert (analytic["number"], analytic["verdict"]) == (5, shipped[4]["verdict"])
    assert trained == shipped[16]
    assert steps[-2:] == [(1, 2), (2, 2)]


@pytest.mark.parametrize("rows", [[], [0], [22], 7, "7", [1.5]])
def test_rows_that_name_no_claim_are_refused(rows):
    with pytest.raises(cflow.CflowError, match="rows must"):
        cflow.claims(rows=rows)


def test_one_row_is_tested_and_the_others_stay_recorded(bench):
    view = open_view(bench, "scorecard")
    click(bench, "test:5")
    data = view.data
    assert list(data.number.unique()) == list(range(1, 22))
    assert rows_run_here(view) == {5}
    assert "All but row 5 were recorded" in words(view)
    saved = json.loads(view._as_json())["claims"]
    assert [
        (one["number"], f["name"], f["value"]) for one in saved for f in one["figures"]
    ] == list(zip(data.number, data.name, data.value, strict=True))


def test_the_scorecard_counts_its_progress_and_cancel_keeps_what_is_done(bench):
    view, gate = open_view(bench, "scorecard"), []
    with bench._session.lock:
        click(bench, "test:5")
        WORKER.submit(Job("Holding the worker", lambda _: until(lambda: gate)))
        press(view, "Test them all")
        assert "0 of 19 done" in words(view)  # two rows train, and are never tested here
    try:
        until(lambda: "1 of 19 done" in words(view))
        click(bench, "stop")
    finally:
        gate.append(True)
    assert rows_run_here(view) == {5}
    assert "done." not in words(view)


@pytest.mark.parametrize("design", ["silicon", "resident", "hact"])
def test_every_recorded_point_of_a_design_is_drawn(design):
    view = cflow_lab.view(design)
    assert [y for trace in view.figure.data for y in trace.y] == list(view.data.y)
    view.close()
