"""`Exercise`: its rules, and answers as students really type them."""

import re
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cflow import CflowError
from cflow_lab import Exercise


def said(exercise, answer):
    try:
        exercise.check(answer)
    except CflowError as error:
        return str(error)
    return "Right."


@pytest.mark.parametrize(
    ("rule", "right", "passing", "failing"),
    [
        ("rounded", 1.667, (1.7, 1.67, 1.667, 1.6666), (2, 1.6, 1.66, 1.68)),
        ("rounded", 1667, (1700, 1670, 1667), (2000, 1600, 1660)),
        ("rounded", 9.96, (10, 9.96), (9.9, 10.1)),
        ("rounded", 96, (96,), (100, 95)),
        ("rounded", -0.00126, (-0.0013,), (0.0013, -0.001, 0)),
        ("rounded", 0, (0, -0.0), (0.001,)),
        ("at most", 12.9, (12, 12.9, 13), (10, 11, 12.8, 14)),
        ("at most", 13.158, (13, 13.1, 13.2, 13.16), (14, 13.3)),
        ("at least", 13.158, (13, 13.2, 13.16, 14), (13.1, 15)),
        ("floor", 13.158, (13, 13.2, 13.16), (14, 13.1)),
        ("at most", 80, (80,), (79, 81)),
        ("at least", 12.1, (12, 12.1, 13), (11, 12.2, 14)),
        ("floor", 7.8, (7, 7.8), (8, 6, 7.5)),
        ("floor", 0.3 / 0.1, (3,), (2, 4)),  # which is 2.9999999999999996
        ("exact", 0.1 + 0.2, (0.3,), (0.31, 0.300001)),
        ("exact", 3_101_999_616, (3_101_999_616,), (3_101_999_615, 3.1e9)),
    ],
)
def test_the_rules(rule, right, passing, failing):
    exercise = Exercise(right, rule=rule)
    assert [a for a in (*passing, *failing) if said(exercise, a) == "Right."] == list(passing)


@pytest.mark.parametrize(
    "answer",
    [
        np.array(4 / 3),
        np.array([1.33]),
        np.float32(1.3),
        np.float64(1.33),
        pd.Series([4 / 3]),
        Fraction(4, 3),
        Decimal("1.33"),
        0.1 * 13,
        *("4/3", " 4 / 3 ", "1.33", "1.33.", "133e-2", "about 1.3", "≈1.33", "1.3\xa0tokens"),
        *("1.3 tok/s", "1.3 Tokens per second.", "1.3 tokens/sec", "4/3 tokens a second"),
    ],
    ids=repr,
)
def test_a_number_may_take_many_forms(answer):
    assert said(Exercise(4 / 3, unit="tokens a second"), answer) == "Right."


@pytest.mark.parametrize("right", [1.713, 1713, 1, 713])
@pytest.mark.parametrize("answer", ["1,713", "1, 713", "1,713 MB", (1, 713)], ids=repr)
def test_a_comma_is_never_guessed_at(right, answer):
    assert "A comma may mark decimals or thousands" in said(Exercise(right, unit="MB"), answer)


@pytest.mark.parametrize(
    "answer", ["1 MiB", "1 GB", "1k", "1 million", "1%", "1 MB/s", "1 or less"]
)
def test_another_unit_is_never_dropped(answer):
    assert "asks for MB, and you wrote" in said(Exercise(1, unit="MB"), answer)


@pytest.mark.parametrize(
    "answer",
    [
        *(True, np.True_, np.array(True), np.nan, np.inf, Decimal("NaN"), Decimal("sNaN"), 1 + 0j),
        *(None, [1], np.ones(2), np.array([]), {1: 1}, len, pytest.param(10**5000, id="huge")),
        *("", "one", "nan", "1/0", "1e999", "1 000", "1'000", "1.000.000", "1 or 2", "1 1/2"),
    ],
    ids=lambda answer: type(answer).__name__,
)
def test_what_is_not_one_number_is_refused(answer):
    assert said(Exercise(1), answer).startswith("That is not it. Give one number, not ")


@pytest.mark.parametrize(
    ("right", "unit", "passing", "failing"),
    [
        (
            4 / 3,
            "times as fast",
            (
                "1.33 times as fast",
                "1.33x faster",
                "1.3-fold",
                "by a factor of 1.33",
                "1.3× speedup",
            ),
            ("1.33 times slower", "1.33 times as slow", "133%", "1.33% faster", "1.33 ms"),
        ),
        (
            16,
            "times",
            (
                "×16",
                "16 times the speed",
                "≥ 16",
                "bytes ratio = 16",
                "16 times as many",
                "16 times as many bytes of experts",
                "16x fewer",
                "16 TIMES",
            ),
            ("16 experts", "16 times or so but not", "not 16 times"),
        ),
        (
            270,
            "MB a token",
            (
                *("270 megabytes", "0.27 GB", "270 million bytes", "270e6 B", "2160 Mb", "270 mb"),
                *("270000 KB", "257 MiB", "270 MBytes/token", "270 MB of weights for each token"),
                "270 Megabytes per Token",
            ),
            ("270 Mb", "270 megabits", "270 Mbit", "270 MiB", "270 GB", "270 MB/s", "270 MB less"),
        ),
        (
            2.4,
            "GB/s",
            ("2.4 GBps", "2.4 gigabytes per second", "2400 MB/s", "2.4 MB/ms", "19.2 Gb/s"),
            ("2.4 Gb/s", "2.4 Gbps", "2.4 gbps", "2.4 Gbit/s", "2.4 GB/ms", "2.4 GB/token"),
        ),
        (2.4, "Gb/s", ("2.4 Gbps", "2.4 gb/s", "0.3 GB/s"), ("2.4 GB/s", "2.4 GBps")),
        (4.5, "bits a weight", ("4.5 bpw", "4.5 b", "0.5625 bytes"), ("4.5 B", "4.5 bytes")),
        (80, "tokens a second", ("80 tps", "4800 tokens a minute", "80 tok/secs"), ("80 s",)),
        (
            90,
            "ns",
            ("0.09 µs", "90 nanoseconds", "90 NS"),
            ("90 ms", "90 nats", "90 nan", "90 kdegC"),
        ),
        (5, "mW", ("0.005 W",), ("5 MW",)),
        (20, "degC", ("20 degC",), ("20 kelvin",)),
        (135, "million weights", ("135 million weights", "135 million"), ("135 weights",)),
        (
            2,
            "layers",
            ("δd = 2", "δd=2", "dense_delay: 2", "The smallest delay is 2 layers.", "it's 2"),
            ("δd != 2", "δd > 2", "δd >= 2", "it is not 2", "δd = 1 or δd = 2", "δd = -2"),
        ),
    ],
)
def test_an_answer_is_marked_by_what_it_means(right, unit, passing, failing):
    exercise = Exercise(right, unit=unit)
    assert [a for a in (*passing, *failing) if said(exercise, a) == "Right."] == list(passing)


def test_a_rule_and_a_slip_hold_in_another_unit():
    disk = Exercise(2.4, unit="GB/s", rule="exact", slips={1.2: "Two experts."})
    assert said(disk, "1200 MB/s") == "That is not it. Two experts."
    assert said(disk, "2.4 Gb/s").endswith("and you wrote 'Gb/s'. Yours is 0.3 GB/s.")
    whole = Exercise(1713.4, unit="MB", rule="floor")
    assert [said(whole, a) == "Right." for a in ("1.713 GB", "1 GB")] == [True, False]


@pytest.mark.parametrize(("right", "given"), [(4 / 3, 1), (1.15, 1), (14, 10), (1.55, 2)])
def test_a_plainly_wrong_digit_gets_the_hint_and_no_advice_on_rounding(right, given):
    assert said(Exercise(right, "General."), given) == "That is not it. General."


def test_a_word_may_stand_in_a_sentence():
    word = Exercise("inconclusive", "General.", slips={"holds": "Its own."})
    for answer in ("is inconclusive", "The result is inconclusive.", "Verdict: 'inconclusive'"):
        assert said(word, answer) == "Right."
    for answer in ("is not inconclusive", "nothing is inconclusive", "it holds or is inconclusive"):
        assert said(word, answer) == "That is not it. General."
    assert said(word, "my answer: holds") == "That is not it. Its own."
    assert said(Exercise("the cache is full"), "the disk is full") != "Right."


def test_each_kind_of_wrong_answer_gets_its_own_words():
    share = Exercise(0.254, "General.", slips={0.746: "The others."})
    assert {a: said(share, a) for a in (0.26, 0.3, 0.75, 25.4, 3.9, -0.25, 254, 0.6)} == {
        0.26: "That is close. Keep more digits while you work, and round only at the end.",
        0.3: "That is close. Give at least two significant digits.",
        0.75: "That is not it. The others.",
        25.4: "That is not it. You gave a percentage. Give a fraction, such as 0.5 for a half.",
        3.9: "That is not it. Your ratio is upside down: this is 1 divided by the answer.",
        -0.25: "That is not it. The size is right, but the sign is not.",
        254: "That is not it. It is 1,000 times too large, so check your units.",
        0.6: "That is not it. General.",
    }


def test_a_word_s_opposite_is_neither_right_nor_close():
    word = Exercise("Inconclusive", "General.")
    assert said(word, "“inconclusive”.") == "Right."
    for answer in ("conclusive", "not inconclusive"):
        assert said(word, answer) == "That is not it. General."


def test_a_function_passes_only_what_it_calls_right():
    results = {1: True, 2: np.True_, 3: False, 4: None, 5: "Its own.", 6: ""}
    exercise = Exercise(results.get, "General.")
    assert [said(exercise, n).removeprefix("That is not it. ") for n in results] == [
        *("Right.", "Right.", "General.", "General.", "Its own.", "General.")
    ]


def test_it_prints_the_mark_and_waits_for_an_answer(capsys):
    Exercise(2).check(...)
    Exercise(2).check(2)
    unanswered, right = capsys.readouterr().out.splitlines()
    assert unanswered.startswith("Not answered yet.") and right == "Right."


@pytest.mark.parametrize(
    ("answer", "more", "words"),
    [
        (float("nan"), {}, "finite numbers"),
        (True, {}, "finite numbers"),
        ("4/3", {}, "must be a word"),
        (1, {"rule": "about"}, "rule must be one of"),
        (1, {"hint": 3}, "must be text"),
        (1, {"slips": [2]}, "must be a dict"),
        (1, {"slips": {"two": "Hint."}}, "finite numbers"),
        (4 / 3, {"slips": {1.3: "Hint."}}, "would be marked as right"),
        ("yes", {"slips": {"Yes.": "Hint."}}, "would be marked as right"),
        ("yes", {"unit": "MB"}, "only to a number"),
        (len, {"slips": {1: "Hint."}}, "takes no slips"),
    ],
)
def test_an_exercise_that_cannot_work_is_refused_when_it_is_written(answer, more, words):
    with pytest.raises(CflowError, match=words):
        Exercise(answer, **more)


def test_the_example_in_the_manual_runs(capsys):
    page = (Path(__file__).parents[2] / "docs" / "teaching.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(from cflow_lab import Exercise.*?)```", page, re.DOTALL)[1], {})
    assert capsys.readouterr().out == "Right.\n"
