"""`Exercise`: a right answer, the rule by which others are held against it, and the hints."""

import copy
import difflib
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from cflow import CflowError
from cflow.errors import brief, check_choice, require
from cflow_lab.course import records
from cflow_lab.course.answers import (
    CLOSE,
    WRONG,
    NotRightError,
    other_unit,
    plain_words,
    read_number,
    without_lead_in,
)

_LEAST_DIGITS, _MOST_DIGITS = 2, 3  # the significant digits of a rounded answer that count
_CLOSE_SHARE = 0.05
_ONE_DIGIT_SHARE = 0.2  # an answer of one digit that is further off is a guess, not a rounding
_FLOAT_NOISE = 1e-12
_UNIT_FACTORS = (*(10**power for power in range(1, 13)), 2**10, 2**20, 2**30)
_NOT_ANSWERED = "Not answered yet. Put your answer in place of the three dots."


class Exercise:
    """An exercise that marks itself.

        limit = Exercise(40 / 3.1, "Divide bytes a second by bytes a token.", rule="at most")
        limit.check(12)

    `answer` is a number, a word, or a function. The function is given the student's answer, and
    returns True if that is right, and otherwise False or a hint.

    `hint` is for a wrong answer of which nothing better can be said. `slips` gives likely wrong
    answers hints of their own. With a `name`, the exercise gets a column in the `gradebook`.

    `unit` is the unit of the answer. A student may leave it out, or use another for the same thing,
    such as GB for MB. "%" makes the answer a percentage, and "times as fast" a factor that "times
    slower" does not pass for. `rule` says which numbers pass:

        "rounded"   the answer, rounded to the digits that the student gave, which are at least two
        "at most"   that, or the answer rounded down
        "at least"  that, or the answer rounded up
        "floor"     the whole number below the answer, or the answer with decimals
        "exact"     the answer alone
    """

    def __init__(
        self,
        answer: float | str | Callable[[Any], bool | str],
        hint: str = "",
        *,
        name: str = "",
        rule: str = "rounded",
        unit: str = "",
        slips: Mapping[Any, str] | None = None,
    ) -> None:
        require(isinstance(name, str), f"The name must be text, not {brief(name)}.")
        self.name = name
        check_choice("rule", rule, _RULES)
        slips = {} if slips is None else slips
        require(isinstance(slips, Mapping), "slips must be a dict from wrong answers to hints.")
        for text in (hint, unit, *slips.values()):
            require(isinstance(text, str), f"A hint or a unit must be text, not {brief(text)}.")
        if callable(answer) or isinstance(answer, str):
            require(rule == "rounded" and not unit, "rule and unit apply only to a number.")
        self._objection: Callable[[Any], str | None]  # None for an answer that is right
        if callable(answer):
            require(not slips, "A function gives its own hints, so it takes no slips.")
            self._objection = partial(_by_function, answer, hint)
        elif isinstance(answer, str):
            require(
                any(map(str.isalpha, answer)) and all(isinstance(slip, str) for slip in slips),
                "An answer in quotes must be a word, and so must its slips. Give a number bare.",
            )
            words = {plain_words(slip): text for slip, text in slips.items()}
            self._objection = partial(_against_word, plain_words(answer), hint, words)
        else:
            numbers = {_lecturers_number(slip): text for slip, text in slips.items()}
            key = _NumberKey(_lecturers_number(answer), hint, _RULES[rule], unit, numbers)
            self._objection = partial(_against_number, key)
        for slip in slips:
            require(self._objection(slip), f"The slip {brief(slip)} would be marked as right.")

    def named(self, name: str) -> "Exercise":
        """The same exercise under another name."""
        renamed = copy.copy(self)
        renamed.name = name
        return renamed

    def check(self, answer: Any) -> None:
        """Print that the answer is right, or raise a CflowError with a hint."""
        result = records.WRONG  # also if a student's function fails, or has to be interrupted
        try:
            if answer is ...:
                result = records.NOT_TRIED
            elif objection := self._objection(answer):
                raise NotRightError(objection.strip())
            else:
                result = records.RIGHT
        finally:
            records.leave_record(self.name, result)
        print("Right." if result == records.RIGHT else _NOT_ANSWERED)


# The rules. Each is given the student's number and then the right one.


def _is_exact(given: float, right: float) -> bool:
    return math.isclose(given, right, rel_tol=_FLOAT_NOISE)


def _is_rounded(given: float, right: float) -> bool:
    return abs(given - right) <= _step(given, right) / 2 + _FLOAT_NOISE * abs(right)


def _is_upper_bound(given: float, right: float) -> bool:
    is_rounded_down = 0 <= right - given < _step(given, right) - _FLOAT_NOISE * abs(right)
    return is_rounded_down or _is_rounded(given, right)


def _is_lower_bound(given: float, right: float) -> bool:
    return _is_upper_bound(-given, -right)


def _is_floor(given: float, right: float) -> bool:
    whole = round(right) if _is_exact(round(right), right) else math.floor(right)
    if given.is_integer():
        return given == whole
    return abs(given - right) <= max(_last_digit(given), 0.01) / 2  # two decimals are enough


def _step(given: float, right: float) -> float:
    """What the student rounded to: 0.1 for 1.3. Digits after the third do not count, since a
    student may well have rounded on the way."""
    finest, coarsest = _digit(right, _MOST_DIGITS), _digit(right, _LEAST_DIGITS)
    return min(max(_last_digit(given), finest), coarsest)


def _digit(number: float, place: int) -> float:
    """The worth of a significant digit: the second of 43.2 is worth 1."""
    return 10.0 ** (math.floor(math.log10(abs(number))) + 1 - place) if number else 0.0


def _last_digit(number: float) -> float:
    """The worth of a number's last digit. A float32 holds six digits, and what follows them is
    noise."""
    return _digit(number, len(Decimal(f"{number:.6g}").normalize().as_tuple().digits))


class _Marking(NamedTuple):
    passes: Callable[[float, float], bool]
    if_close: str


_ROUND_LAST = "Keep more digits while you work, and round only at the end."
_RULES = {
    "rounded": _Marking(_is_rounded, _ROUND_LAST),
    "at most": _Marking(_is_upper_bound, _ROUND_LAST),
    "at least": _Marking(_is_lower_bound, _ROUND_LAST),
    "floor": _Marking(_is_floor, "Work it out exactly, and then round down to a whole number."),
    "exact": _Marking(_is_exact, "The answer is exact, so nothing should be rounded."),
}


# What is said against an answer, for each kind of exercise


class _NumberKey(NamedTuple):
    right: float
    hint: str
    rule: _Marking
    unit: str
    slips: Mapping[float, str]


def _against_number(key: _NumberKey, answer: Any) -> str | None:
    given, unit, factor = read_number(answer, key.unit)
    if factor == 1:
        return _against_value(key, given)
    if key.rule.passes is _is_floor:  # which counts whole units of the question's
        objection = _against_value(key, float(f"{given * factor:.12g}"))
    else:  # the student has rounded in their own unit
        slips = {slip / factor: hint for slip, hint in key.slips.items()}
        objection = _against_value(key._replace(right=key.right / factor, slips=slips), given)
    if objection and key.rule.passes(given, key.right):
        converted = f"Yours is {given * factor:.4g} {key.unit}".strip()
        return f"{WRONG} {other_unit(unit, key.unit)} {converted}."
    return objection


def _against_value(key: _NumberKey, given: float) -> str | None:
    right = key.right
    if key.rule.passes(given, right):
        return None
    is_close = abs(given - right) <= _CLOSE_SHARE * abs(right)
    for slip in sorted(key.slips, key=lambda slip: abs(slip - given)):
        if _is_rounded(given, slip):
            return f"{CLOSE if is_close else WRONG} {key.slips[slip]}"
    if key.rule.if_close == _ROUND_LAST and _is_rounded_too_far(given, right):
        return f"{CLOSE} Give at least two significant digits."
    if is_close:
        return f"{CLOSE} {key.rule.if_close}"
    return f"{WRONG} {_common_slip(given, right, key.unit) or key.hint}"


def _is_rounded_too_far(given: float, right: float) -> bool:
    """Whether an answer looks like the right one, rounded to one digit. A 1 is more often the claim
    that nothing changes, so it must be closer."""
    share = _CLOSE_SHARE if given == 1 else _ONE_DIGIT_SHARE
    return given == float(f"{right:.1g}") and abs(given - right) <= share * abs(right)


def _common_slip(given: float, right: float, unit: str) -> str | None:
    """The slips that can be made in any exercise."""
    if not given or not right:
        return None
    if unit == "%" and _is_rounded(given, right / 100):
        return "You gave a fraction. Give a percentage, such as 50 for a half."
    if not unit and 0 < right < 1 and _is_rounded(given, right * 100):
        return "You gave a percentage. Give a fraction, such as 0.5 for a half."
    if _is_rounded(given, 1 / right):
        return "Your ratio is upside down: this is 1 divided by the answer."
    if _is_rounded(given, -right):
        return "The size is right, but the sign is not."
    for factor in _UNIT_FACTORS:
        for wrong, way in ((right * factor, "large"), (right / factor, "small")):
            if math.isfinite(wrong) and _is_rounded(given, wrong):
                return f"It is {factor:,} times too {way}, so check your units."
    return None


def _against_word(right: str, hint: str, slips: Mapping[str, str], answer: Any) -> str | None:
    if not isinstance(answer, str):
        return f"{WRONG} Give words in quotes, not {brief(answer)}."
    given = plain_words(answer)
    if given != right and given not in slips:
        given = without_lead_in(given)
    if given == right:
        return None
    if given in slips:
        return f"{WRONG} {slips[given]}"
    # One word inside the other is no typing error: it may well be its opposite.
    is_inside = given.endswith(right) or right.endswith(given)
    if not is_inside and difflib.get_close_matches(given, [right], cutoff=0.85):
        return f"{CLOSE} Check the spelling."
    return f"{WRONG} {hint}"


def _by_function(mark: Callable[[Any], bool | str], hint: str, answer: Any) -> str | None:
    result = mark(answer)
    if isinstance(result, str):
        return f"{WRONG} {result or hint}"
    return None if result else f"{WRONG} {hint}"


def _lecturers_number(value: Any) -> float:
    try:
        return read_number(value, "").number
    except NotRightError:
        raise CflowError(
            f"An exercise's answer and its slips must be finite numbers, not {brief(value)}. The "
            "answer may also be a word or a function."
        ) from None
