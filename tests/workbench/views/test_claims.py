import pytest

import cflow
import cflow_lab
from lab import click, open_view, press, settled, words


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
