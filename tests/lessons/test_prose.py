"""What the lessons say of a recorded figure is true of its record. Nothing here runs a notebook.

A sentence about a live result takes its numbers from that result, through `cflow_lab.explain`. A
sentence about a record is quoted here, so the test fails if either of the two changes.
"""

import re
from pathlib import Path

import nbformat
import pytest

from cflow.studies.pretrained.recorded_routing import recorded_hits
from cflow.studies.recorded import recorded
from cflow.studies.scorecard import ANALYTIC, MEASURED, SIMULATED, recorded_scorecard
from cflow_lab.course.predictions import explanations
from cflow_lab.session.scenarios import SCENARIOS
from cflow_lab.session.settings import Settings

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
CLAIMS = {claim.number: claim for claim in recorded_scorecard().claims}


def says(lesson, words):
    """Whether the words are in the lesson's prose, or in one of its explanations."""
    (path,) = NOTEBOOKS.glob(f"{lesson:02}_*.ipynb")
    text = "\n".join(cell.source for cell in nbformat.read(path, as_version=4).cells)
    names = re.findall(r'cflow_lab\.explain\(\s*"(.+?)"', text)
    return any(words in part for part in (text, *(explanations()[name] for name in names)))


def figure(claim, words):
    (found,) = (one for one in CLAIMS[claim].figures if words in one.name)
    return found


def point(claim, curve, x):
    """The height of the curve's point at x, in the claim's first chart."""
    points = CLAIMS[claim].plots[0].curves[curve]
    (y,) = (y for at, y in points if (at if isinstance(at, str) else round(at, 1)) == x)
    return y


@pytest.mark.parametrize(
    ("claim", "words", "above", "below"),
    [
        (10, "source's table lookup", ("measured", "ternary, lookup"), ("measured", "f32")),
        (10, "our default", ("measured", "ternary, multiply-add"), ("measured", "ternary, lookup")),
        (11, "scans at 4096", ("scans", 4096), ("scans", 128)),
        (11, "attention at 4096", ("attention", 4096), ("attention", 128)),
        (13, "cores of its own", ("barrier", "16 at once"), ("decoupled", "16 at once")),
        (14, "8 sequences", ("measured", 8), ("measured", 1)),
        (16, "4 MiB, against 128 MiB", ("an f32 matvec", 4), ("an f32 matvec", 128)),
        (17, "with gates, against the control", ("measured", "gates"), ("measured", "control")),
        (18, "blocks at 2048", ("strided", 2048), ("blocks", 2048)),
    ],
)
def test_the_ratio_under_a_chart_is_the_one_that_the_chart_shows(claim, words, above, below):
    stated, drawn = figure(claim, words), point(claim, *above) / point(claim, *below)
    assert stated.low <= round(drawn, 2) <= stated.high


def test_lesson_4_describes_the_recorded_routing():
    hits = recorded_hits()
    assert says(4, "It starts to hit only when all 192 fit")
    below, at = (hits.hit_rate_of_frames(frames, policy="lru") for frames in (96, 192))
    assert below == 0 < at
    assert says(4, "over a quarter of the time with that eighth, and about three quarters")
    eighth, half = (point.hit_rate for point in hits.curve([1 / 8, 1 / 2]))
    assert 0.25 < eighth < 0.3
    assert half == pytest.approx(0.75, abs=0.03)
    ours, optimal = (
        hits.curve([1 / 8, 1 / 4, 1 / 2, 3 / 4], policy=p) for p in ("lrfu", "optimal")
    )
    assert all(a.share < a.hit_rate < b.hit_rate for a, b in zip(ours, optimal, strict=True))


def test_lesson_7_describes_the_recorded_checkpoints():
    study = recorded("quality")
    checkpoints = {one["label"]: one for one in study["checkpoints"]}
    dots = {label: one["float"]["perplexity"] for label, one in checkpoints.items()}
    assert says(7, '"2/2" lies below "1/1"')
    assert dots["2/2"] < dots["1/1"]
    assert says(7, "The red ring marks the paper's main setting")
    assert Settings().preset == checkpoints["1/2"]["name"]
    assert says(7, 'The grey dots are "0/0" and "1/2"')
    assert set(study["seeds"]) == {checkpoints[label]["name"] for label in ("0/0", "1/2")}
    assert says(7, "lie up to 1% from their blue ones")
    luck = max(abs(run / runs[0] - 1) for runs in study["seeds"].values() for run in runs)
    assert round(100 * luck) == 1
    assert says(7, "is larger than that, but it is small beside the harm")
    plain = checkpoints["0/0"]["shipped"]["perplexity"]
    (main,) = (r for r in study["rewired"] if (r["dense_delay"], r["expert_delay"]) == (1, 2))
    assert luck < main["trained"] / plain - 1 < (main["rewired"] / plain - 1) / 5
    assert says(7, "has a slightly higher perplexity there")
    assert all(1 < one["shipped"]["perplexity"] / dots[n] < 1.05 for n, one in checkpoints.items())


def test_lesson_8_describes_the_recorded_scorecard():
    assert says(8, "Rows 1 to 5 are judged by counting")
    assert [CLAIMS[n].basis for n in (2, 4, 5)] == [SIMULATED, SIMULATED, ANALYTIC]
    assert says(8, "Rows 6 to 8 rest on timings")
    assert {CLAIMS[n].basis for n in (6, 7, 8)} == {MEASURED}
    assert says(8, "hardly faster than uncut interleaved rows, or even slower")
    assert figure(2, "f32 activations, speed against uncut").high < 1.05
    assert figure(2, "int8 activations, speed against uncut").high < 1
    assert says(8, "a shuffled file is just as fast from RAM")
    assert 0.95 < figure(5, "against shuffled").low <= 1 <= figure(5, "against shuffled").high
    assert says(8, "delays pay when the experts are on a disk, but bring no clear gain from RAM")
    assert figure(7, "from RAM").low <= 1 < figure(7, "on disk").low
    assert says(8, "the interval allows both a slowdown and a large gain")
    assert figure(8, ".vflow").low < 1 < figure(8, ".vflow").value < 1.2 < figure(8, ".vflow").high


def test_lesson_9s_banners_ask_for_no_move_of_their_own():
    assert says(9, 'scenario="past the roof"')
    assert not says(9, 'scenario="a real model"')  # its banner is about delays
    for hint in SCENARIOS["past the roof"].hints:
        assert not re.search(r"\b(set|try|open|press|lesson)\b", hint.text, re.IGNORECASE)


def test_lesson_10_describes_the_recorded_race():
    assert says(10, "In that race ours was the faster one")
    assert figure(9, "against llama.cpp").low > 1


def test_lesson_13_describes_the_recorded_studies():
    assert says(13, "up to 10 billion")
    assert round(figure(12, "Its size").value) == 10
    assert says(13, "the tokens per second grow until")
    speeds = [point(14, "measured", sequences) for sequences in (1, 2, 8, 16)]
    assert speeds == sorted(speeds)
    assert speeds[3] / speeds[2] < 1.2 < speeds[1] / speeds[0]
    assert says(13, 'the bar "control" is `activations`. It does less harm than the bar "gates"')
    assert point(17, "measured", "control") < point(17, "measured", "gates")
