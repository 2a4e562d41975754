"""Declared fields refuse what the checks of single values refuse, in the same words."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import pytest

from cflow.errors import CflowError, check_choice, check_int, check_number
from cflow.fields import Count, Meta, Name, PositiveFloat, Share, check_fields


@dataclass(frozen=True)
class Record:
    heads: Annotated[int, Meta(ge=1, le=4194304)] = 1
    window: Count | None = None
    theta: PositiveFloat = 1.0
    share: Share = 0.5
    scale: float = 1.0
    norm: Literal["rms", "layer"] = "rms"
    qk_norm: Literal["head", "all"] | None = None
    bias: bool = False
    name: Name = "a"
    divisors: tuple[PositiveFloat, ...] | None = None
    delay: Count | tuple[Count, ...] = 0
    wiring: Callable[[], None] | str = print
    model: "OnlyForTypeCheckers | None" = None  # noqa: F821

    def __post_init__(self):
        check_fields(self, "'x'")


SINGLE_CHECKS = {
    "heads": lambda name, value: check_int(name, value, 1, 4194304),
    "window": lambda name, value: value is None or check_int(name, value, 0),
    "theta": lambda name, value: check_number(name, value, 0, above=True),
    "share": lambda name, value: check_number(name, value, 0, 1),
    "norm": lambda name, value: check_choice(name, value, ("rms", "layer")),
    "qk_norm": lambda name, value: check_choice(name, value, (None, "head", "all")),
    "bias": lambda name, value: check_choice(name, value, (True, False)),
}
VALUES = [0, 1, -1, 2, 1.0, 0.5, 10**30, 10**400, math.nan, math.inf, True, None]
VALUES += ["1", "rms", "head", "\ud800", b"rms", [1], {}, np.zeros(2)]


def refusal(call):
    try:
        call()
    except CflowError as error:
        return str(error)
    return None


@pytest.mark.parametrize("field", SINGLE_CHECKS)
def test_a_field_is_refused_as_a_single_value_is(field):
    for value in VALUES:
        expected = refusal(lambda v=value: SINGLE_CHECKS[field](f"{field} of 'x'", v))
        assert refusal(lambda v=value: Record(**{field: v})) == expected


def test_values_become_plain_and_an_int_stays_an_int():
    record = Record(heads=np.int32(2), theta=10000, share=np.float32(0.5), delay=[np.int64(1), 2])
    assert repr((record.heads, record.theta, record.share)) == "(2, 10000, 0.5)"
    assert repr(record.delay) == "(1, 2)"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"divisors": [1, 0]}, "divisors[1] of 'x' must be a number above 0, not 0."),
        ({"divisors": 2}, "divisors of 'x' must be a list, not 2."),
        ({"delay": "1"}, "delay of 'x' must be a whole number of at least 0 or a list, not '1'."),
        ({"scale": -math.inf}, "scale of 'x' must be a number, not -inf."),
        ({"name": ""}, "name of 'x' must be a string that is not empty, not ''."),
        ({"wiring": 3, "model": 3}, None),
    ],
)
def test_lists_unions_and_fields_that_cannot_be_checked(fields, message):
    assert refusal(lambda: Record(**fields)) == message
