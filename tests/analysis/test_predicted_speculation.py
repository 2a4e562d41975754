"""Speculation in the cost model."""

import random
from pathlib import Path

import pytest

import cflow
from cflow.analysis.speculation import Guessing

MACHINE = Path(__file__).parents[1] / "fixtures" / "version1_machine.json"


def predict(name="standard", **arguments):
    return cflow.predict(cflow.preset(name, size="large"), machine=MACHINE, threads=1, **arguments)


def test_the_tokens_of_a_step_are_those_of_tossing_coins():
    dice, tokens = random.Random(0), 0
    for _ in range(20_000):
        tokens += 1 + [*(dice.random() < 0.7 for _ in range(4)), False].index(False)
    assert Guessing(4, 0.7, 0).tokens_per_step == pytest.approx(tokens / 20_000, rel=0.01)


def test_it_lies_between_a_loss_and_the_speed_of_a_batch():
    plain, batch = predict(position=0), predict(position=0, sequences=4)
    never, always = (predict(position=0, draft_tokens=3, acceptance=a) for a in (0, 1))
    assert never.tokens_per_second < plain.tokens_per_second < always.tokens_per_second
    assert always.tokens_per_second == pytest.approx(batch.tokens_per_second, rel=0.01)
    assert never.seconds == pytest.approx(4 * always.seconds)
    assert "4 rows and gives 4.00 tokens" in repr(always)
    assert predict(position=0, draft_tokens=0, acceptance=0.5) == plain
    dear = predict(position=0, draft_tokens=3, acceptance=0, draft_seconds=0.01)
    assert dear.seconds == pytest.approx(never.seconds + 0.03)


def test_wrong_guesses_read_experts_from_the_disk_for_nothing():
    wrong = predict(storage="disk", draft_tokens=3, acceptance=0)
    assert 2 < wrong.disk_bytes / predict(storage="disk").disk_bytes < 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"acceptance": None}, "needs acceptance"),
        ({"acceptance": 70}, "acceptance must be"),
        ({"draft_tokens": 8}, "from 0 to 7"),
        ({"draft_seconds": -1}, "draft_seconds must be"),
        ({"sequences": 2}, "one sequence"),
        ({"sockets": 2}, "one socket"),
        ({"name": "ssm_ternary_moe"}, "has a state that cannot"),
    ],
)
def test_what_cannot_be_predicted_is_refused(arguments, message):
    with pytest.raises(cflow.CflowError, match=message):
        predict(**{"draft_tokens": 2, "acceptance": 0.5} | arguments)
