"""Every exercise, with answers that were worked out apart from its code."""

from typing import NamedTuple

import pytest

import cflow
import cflow_lab
from cflow.measure.estimate import Ratio
from cflow.model import wirings
from cflow.studies.rules import verdict_on_ratio
from cflow_lab.course.exercises import EXERCISES
from lessons.test_coding_exercises import SECOND_SOLUTIONS


class Answers(NamedTuple):
    right: tuple  # in full, rounded, and as text
    close: tuple  # wrong, though only just
    slips: dict  # a wrong answer, and words from its own hint


def late(delay, attention=True):
    """A wiring whose dense FFNs read the stream as it was `delay` layers ago."""

    def wiring(net):
        x = [net.embedding()]
        for l in net.layers():
            mixed = [net.attention(x[l])] if attention else []
            x.append(net.sum(x[l], *mixed, net.dense(x[max(l - delay, 0)])))
        return net.head(x[-1])

    return wiring


def tiny(**changes):
    return cflow.preset("standard", size="tiny", **changes)


ANSWERS = {
    "bytes a token": Answers(
        (270, 270.0, "270 MB"),
        (269, 271),
        {135: "two bytes", 257.5: "MiB", 2160: "megabits", 270e6: "1,000,000 times too large"},
    ),
    "speed limit": Answers(
        (12.8949, 12.9, 13, 12, 12.8, 40 / 3.1, "12 tokens", "at most 12.9 tok/s"),
        (12.5, 13.1),
        {13.8: "GB is", 13.5: "MiB", 15.7: "streamed_bytes", 0.078: "upside down", 14: "GB is"},
    ),
    "operations per byte": Answers(
        (1.88235, 1.88, 1.9, "64/34"),
        (1.8, 1.89),
        {0.94: "two operations", 2: "34 bytes", 2.125: "not 34 in 32", 0.53: "upside down"},
    ),
    "bits per weight": Answers(
        (4.5, "4.5 bits", "9/2"), (4.4, 4.6), {4: "scale too", 5: "16 bits", 0.5625: "bytes"}
    ),
    "tiles with int8": Answers(
        (7610112 / 2400352, 3.17, 3.2, "3.2×"), (3.1, 3), {7.7: "f32", 0.32: "upside down"}
    ),
    "chosen experts": Answers(
        (16, "16x", "16 times"), (15.5, 16.1), {120: "difference", 1 / 16: "upside down"}
    ),
    "more experts": Answers(
        (6 * 120 * 512 * 4 / 2**20, 1.41, 1.4, "1.4 MiB"),
        (1.42, 1.39),
        {0: "What picks", 1.47: "Those are MB", 33.9: "all that", 1474560: "1,048,576 times"},
    ),
    "bytes that miss": Answers(
        (43.2, 43, "43 MB"),
        (44, 43.4),
        {172.8: "without a cache", 129.6: "hits", 1.8: "one layer", 43.2e6: "units"},
    ),
    "the law": Answers((3, 3.0, "3 MiB"), (2.9, 3.1), {2: "dense", 6: "not their sum"}),
    "smallest delay": Answers((2, "2"), (2.05,), {1: "still lowers", 3: "same value"}),
    "overlap": Answers(
        (4 / 3, 1.3, 1.33, 1.333, "4/3", "1.33x"),
        (1.34, 1.35),
        {4: "cannot be hidden", 3: "both times", 33: "percentage", 0.75: "upside down"},
    ),
    "fast enough disk": Answers(
        (2.4, "2.4 GB/s"), (2.3, 2.5, 2), {1.2: "two experts", 21.6: "9 ms", 2400: "1,000 times"}
    ),
    "hit rate to hide": Answers(
        (85.882, 85.9, 86, "86%", "85.9 per cent"),
        (85, 87, 85.8),
        {14.1: "may miss", 0.86: "fraction", 100: "not everything"},
    ),
    "perplexity": Answers(
        (12.1825, 12.2, 12, 2.72**2.5), (12.1, 12.5), {5.66: "not 2", 316: "not 10"}
    ),
    "bits per byte": Answers(
        (0.974794, 0.975, 0.97, 2.5 / 0.693 / 3.7),
        (0.98, 1),
        {0.68: "nats a byte", 0.47: "divide by ln 2", 3.6: "bits a token"},
    ),
    "verdict": Answers(
        ("inconclusive", "Inconclusive.", " It is INCONCLUSIVE! "),
        ("inconclusiv", "inconlusive"),
        {"holds": "below 1", "Agrees with the paper.": "below 1", "does not hold": "1.20"},
    ),
    "tokens a step": Answers(
        (2.176, 2.18, 2.2),
        (2.1, 2.17),
        {1.176: "model's own", 1.8: "all before", 2.8: "all before", 1.96: "three", 2.5: "endless"},
    ),
    "speed with guesses": Answers(
        (75.862, 75.9, 76, "76 tokens per second"),
        (75, 77),
        {110: "1.3 times", 84.6: "takes time", 81.5: "three", 50: "plain", 0.076: "1,000 times"},
    ),
    "headroom": Answers(
        (2.63158, 2.63, 2.6), (2.7, 3), {526: "rival's tokens", 15.2: "GB/s", 0.38: "upside down"}
    ),
    "short path": Answers(
        (tiny(wiring=late(2)), tiny(wiring=late(3))),
        (),  # a spec is never called close; the first slip misses by little
        {
            tiny(wiring=late(1)): "the limit is 40%",
            tiny(dense_delay=3, expert_delay=3): "built-in",
            tiny(wiring=lambda net: wirings.delayed(net), dense_delay=2): "at 0",
            tiny(wiring=late(2, attention=False)): "Every layer needs",
        },
    ),
    "two-token KL": Answers(
        (0.22629, 0.226, 0.23, "0.23 nats"),
        (0.22, 0.2),
        {0.311: "swapped", 0.326: "bits", 0.098: "base 10", 0.365: "second token"},
    ),
    "unfolded repair": Answers(
        (12.5, 12, 13, "12.5 %"),
        (12.4, 12.7),
        {37.5: "three", 18.75: "three", 11.1: "old size", 0.125: "fraction", 112.5: "new size"},
    ),
    "router overtakes": Answers(
        (192, 192.0, "192 experts"),
        (190, 191, 193),
        {1536: "2 bits", 768: "4 bytes", 64: "three matrices", 24: "8 are chosen"},
    ),
    "cache per stage": Answers((64, "64 MB"), (63, 65), {16: "every sequence", 256: "all four"}),
    "channels that fit": Answers(
        (1713, 1713.4, 1713.36, 2**25 / 19584, "1713 channels"),
        (1747, 1714, 1712, 1700, 1713.9),
        {1633: "2**20", 1820: "34 bytes", 3426: "coming out", 20560: "12 layers"},
    ),
    "the whole story": Answers(
        (80, 2 / (1.25 * 0.6 / 30), "80 tok/s"),
        (79, 81),
        {50: "without guessing", 100: "1.25 times", 40: "2 tokens", 125: "divide by 1.25"},
    ),
}


def objection(exercise, answer):
    with pytest.raises(cflow.CflowError) as failure:
        cflow_lab.check(exercise, answer)
    assert failure.value._render_traceback_() == [str(failure.value)]
    return str(failure.value)


def test_no_exercise_is_left_out():
    assert ANSWERS.keys() | SECOND_SOLUTIONS.keys() == EXERCISES.keys()
    for name, answers in ANSWERS.items():
        assert len(answers.right) >= 2 and len(answers.slips) >= 2
        assert answers.close or name == "short path"


@pytest.mark.parametrize("exercise", ANSWERS)
def test_right_answers_pass_however_they_are_rounded(exercise, capsys):
    for answer in ANSWERS[exercise].right:
        cflow_lab.check(exercise, answer)
        assert capsys.readouterr().out == "Right.\n"


@pytest.mark.parametrize("exercise", ANSWERS)
def test_near_wrong_answers_are_called_close_and_do_not_pass(exercise):
    for answer in ANSWERS[exercise].close:
        assert objection(exercise, answer).startswith("That is close."), answer


@pytest.mark.parametrize("exercise", ANSWERS)
def test_likely_slips_get_hints_of_their_own(exercise):
    general = objection(exercise, "purple" if exercise == "verdict" else 987654.321)
    assert general.startswith("That is not it. ")
    for answer, words in ANSWERS[exercise].slips.items():
        hint = objection(exercise, answer)
        assert words in hint and hint != general, answer


@pytest.mark.parametrize("exercise", ANSWERS)
def test_what_is_no_answer_at_all_is_refused(exercise):
    for answer in (None, True, float("nan"), "", tiny()):
        assert objection(exercise, answer).startswith("That is not it. ")


def test_the_scorecard_gives_the_verdict_that_the_exercise_wants():
    cflow_lab.check("verdict", verdict_on_ratio(Ratio(1.08, 0.97, 1.2)))
