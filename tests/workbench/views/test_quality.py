from pathlib import Path
from xml.etree import ElementTree

import pytest

import cflow
from cflow.studies.recorded import recorded
from cflow_lab.drawing.colours import RED
from cflow_lab.views.quality.recorded_study import quality_answer, rewiring_answer
from cflow_lab.views.quality.train import loss_chart
from lab import control, open_view, press, settled, until, words
from slow_hub import slow_hub


def svg(picture):
    return ElementTree.fromstring(picture.html())


def dots(picture, tint):
    """Their centres. Those in the key are drawn around (0, 0), and are left out."""
    circles = [one for one in svg(picture).iter("circle") if tint in one.attrib.values()]
    centres = [(float(one.get("cx")), float(one.get("cy"))) for one in circles]
    return [centre for centre in centres if centre != (0, 0)]


def test_quality_says_whose_it_is_and_rings_only_an_exact_checkpoint():
    study = recorded("quality")
    for answer in (quality_answer(study, ""), rewiring_answer(study)):
        assert "small shipped checkpoint" in answer.title and "TinyStories" in answer.caption
    cost = study["against_standard"]["held_out"]["ratios"]["arch2_4_combined"]
    assert f"({cost['low'] - 1:+.1%} to {cost['high'] - 1:+.1%})" in quality_answer(study, "").title
    assert not dots(quality_answer(study, "").pictures[0], RED)
    assert len(dots(quality_answer(study, "standard").pictures[0], RED)) == 1


def test_a_long_loss_curve_ends_at_its_newest_step():
    training = [(step, 5.0) for step in range(1, 2002)]
    picture = loss_chart(training, [(2001, 5.0)], 4000)
    corners = next(svg(picture).iter("polyline")).get("points").split()
    assert len(corners) <= 500
    assert tuple(map(float, corners[-1].split(","))) == dots(picture, RED)[0]


def test_only_a_checkpoint_as_it_was_trained_is_ringed(bench):
    view = open_view(bench, "quality")
    for settings, ringed in [({}, True), ({"dense_delay": 5}, False), ({"top_k": 1}, False)]:
        settled(bench, **{"dense_delay": None} | settings)
        assert ("this setting" in words(view)) == ringed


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
