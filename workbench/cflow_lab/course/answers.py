"""Reading an answer as a student types it. What could mean two things is refused, not guessed."""

import math
import re
import string
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

from cflow import CflowError
from cflow.errors import brief
from cflow_lab.course.units import conversion

WRONG, CLOSE, UNCLEAR = "That is not it.", "That is close.", "That cannot be marked yet."

_DECIMAL = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?"
_PUNCTUATION = string.whitespace + ".,;:!?*`'\"‘’“”"
# What may stand before an answer, as in "δd = 2", "the verdict is inconclusive" and "it's 2".
_LEAD_IN = (
    r"(?:(?:(?:the|my|our|this) (?:[\w-]+ )?)?(?!no(?:t|ne|thing)?\b)[^\W\d][\w-]*)?"
    r"(?:(?:(?:^| )(?:is|are|was)|['’]s)\b:?| ?[=≈:]) ?"
)
_HEDGE = (
    r"(?:about|around|roughly|approximately|approx\.?|nearly|almost|exactly|at most|at least|"
    r"up to|by|a factor of|[~≈]) ?"
)
_QUANTITY = re.compile(
    rf"(?:{_LEAD_IN}|(?:[^\W\d]+ ){{2,3}}[=≈] ?|(?:[≤≥×x]|[<>]=) ?)?(?:{_HEDGE})*"
    rf"(?P<top>{_DECIMAL})(?: ?/ ?(?P<bottom>{_DECIMAL}))?(?P<unit>\D*)",
    re.IGNORECASE,
)
_COMMA_ADVICE = (
    "A comma may mark decimals or thousands. Use a point for decimals, as in 2.5, and write "
    "thousands without a mark, as in 2500."
)


class NotRightError(CflowError):
    """What a student is told about an answer that does not pass."""

    def _render_traceback_(self) -> list[str]:
        """What Jupyter shows. A traceback would look like a crash."""
        return [str(self)]


class Reading(NamedTuple):
    """A number, in the unit that the student chose."""

    number: float
    unit: str = ""
    factor: float = 1.0  # which turns it into the question's unit


def read_number(answer: Any, unit: str) -> Reading:
    """The number in an answer, which is a number of any type, an array of one number, or text such
    as "4/3" or "12 tokens"."""
    if hasattr(answer, "item"):
        with suppress(ValueError, RuntimeError):  # it holds several numbers
            answer = answer.item()
    if isinstance(answer, tuple) and len(answer) > 1 and all(type(n) is int for n in answer):
        raise NotRightError(
            f"{UNCLEAR} Python read it as the tuple {brief(answer)}. {_COMMA_ADVICE}"
        )
    reading = Reading(math.nan)
    with suppress(ArithmeticError, ValueError):
        if isinstance(answer, str):
            reading = _number_in(answer, unit)
        elif isinstance(answer, Real | Decimal) and not isinstance(answer, bool):
            reading = Reading(float(answer))
    if not math.isfinite(reading.number):
        raise NotRightError(f"{WRONG} Give one number, not {brief(answer)}.")
    return reading


def plain_words(text: str) -> str:
    """The text without capitals, the punctuation at either end, or a leading "it is"."""
    words = " ".join(text.casefold().split()).strip(_PUNCTUATION)
    return re.sub(r"^it(?: is|['’]s) ", "", words)


def without_lead_in(words: str) -> str:
    """Plain words without an opening such as "the verdict is"."""
    return re.sub(f"^{_LEAD_IN}", "", words).strip(_PUNCTUATION)


def other_unit(given: str, asked: str) -> str:
    """A sentence that sets the student's unit beside the question's."""
    return f"The question asks for {asked or 'a bare number'}, and you wrote {brief(given)}."


def _number_in(text: str, unit: str) -> Reading:
    """The number in a text, or NaN if the text is not one number, with or without its unit."""
    if re.search(r"\d,\s*\d", text):
        raise NotRightError(f"{UNCLEAR} {_COMMA_ADVICE}")
    match = _QUANTITY.fullmatch(" ".join(text.split()).replace("−", "-"))
    if not match:
        return Reading(math.nan)
    given = match["unit"].strip(_PUNCTUATION)
    if (factor := conversion(given, unit)) is None:
        raise NotRightError(f"{UNCLEAR} {other_unit(given, unit)}")
    return Reading(float(match["top"]) / float(match["bottom"] or 1), given, factor)
