import threading
from pathlib import Path

import numpy as np
import pytest

import cflow
import cflow_lab
from cflow.studies.recorded import recorded
from cflow.training.settings import TrainingStep
from cflow_lab.views.quality import training_run
from cflow_lab.views.quality.recorded_study import quality_answer, rewiring_answer
from cflow_lab.views.quality.train import loss_chart
from lab import button, control, figures, open_view, press, settled, until, words
from slow_hub import slow_hub


def traces(answer):
    """Those of its first chart, by name."""
    return {trace.name: trace for trace in figures(answer.html())[0].data}


def test_quality_says_whose_it_is_and_rings_only_an_exact_checkpoint():
    study = recorded("quality")
    for answer in (quality_answer(study, ""), rewiring_answer(study)):
        assert "small shipped checkpoint" in answer.title and "TinyStories" in answer.caption
    cost = study["against_standard"]["held_out"]["ratios"]["arch2_4_combined"]
    assert f"({cost['low'] - 1:+.1%} to {cost['high'] - 1:+.1%})" in quality_answer(study, "").title
    assert "this setting" not in traces(quality_answer(study, ""))
    ring = traces(quality_answer(study, "standard"))["this setting"]
    (plain,) = (one for one in study["checkpoints"] if one["name"] == "standard")
    assert (ring.x, ring.y) == ((plain["path_bytes"] / 1024,), (plain["float"]["perplexity"],))


def test_a_dot_without_a_label_is_named_on_hover():
    study = recorded("quality")
    dots = traces(quality_answer(study, ""))["ours, as δd/δe"]
    assert "" in dots.text
    for checkpoint, hover in zip(study["checkpoints"], dots.hovertext, strict=True):
        assert checkpoint["name"] in hover and checkpoint["label"] in hover


def test_the_recorded_retrofit_is_drawn_with_its_intervals():
    view = cflow_lab.view("recorded_retrofit")
    points = [point for point in recorded("retrofit")["points"] if point["count"]]
    assert [trace.name for trace in view.figure.data] == ["untouched", "repaired"]
    for trace in view.figure.data:
        lows, highs = ([point[trace.name][end] for point in points] for end in ("low", "high"))
        assert np.subtract(trace.y, trace.error_y.arrayminus) == pytest.approx(lows)
        assert np.add(trace.y, trace.error_y.array) == pytest.approx(highs)
    view.close()


def test_a_long_loss_curve_ends_at_its_newest_step():
    training = [(step, 5.0) for step in range(1, 2002)]
    curve, held_out = figures(loss_chart(training, [(2001, 5.0)], 4000).html())[0].data
    assert len(curve.x) <= 500
    assert curve.x[-1] == held_out.x[0] == 2001


def test_only_a_checkpoint_as_it_was_trained_is_ringed(bench):
    view = open_view(bench, "quality")
    for settings, ringed in [({}, True), ({"dense_delay": 5}, False), ({"top_k": 1}, False)]:
        settled(bench, **{"dense_delay": None} | settings)
        assert any(trace.name == "this setting" for trace in view.figure.data) == ringed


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
        control(bench, "expert_delay").value = 1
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


def test_stopping_shows_while_the_step_in_hand_goes_on(workbench, tmp_path, monkeypatch):
    step_may_end = threading.Event()

    class SlowProcess:
        def __init__(self, *_, **__):
            self.stop = lambda: None

        def steps(self):
            yield TrainingStep(1, 32, 7.0, None)
            step_may_end.wait(120)
            yield TrainingStep(2, 32, 6.0, None)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(training_run, "TrainingProcess", SlowProcess)
    view = open_view(workbench(), "train")
    press(view, "Train")
    try:
        until(lambda: "after 1 of" in words(view))
        press(view, "Stop training")
        assert "Stopping" in words(view) and button(view, "Stop training").disabled
    finally:
        step_may_end.set()
    assert list(view.data.loss) == [7, 6]
    assert "Stopping" not in words(view) and not button(view, "Train").disabled


def test_a_trainings_error_goes_with_the_corpus_that_caused_it(workbench, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    view = open_view(workbench(), "train")
    view._corpus.value = "missing.txt"
    press(view, "Train")
    with pytest.raises(cflow.CflowError, match=r"missing\.txt"):
        view.data  # noqa: B018
    assert "missing.txt" in words(view)
    view._corpus.value = "sampled"
    assert "missing.txt" not in words(view)
