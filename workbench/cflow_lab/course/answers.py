"""Reading an answer as a student types it. What could mean two things is refused, not guessed."""

import math
import re
import string
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

from cflow import CflowError
from cflow.errors import brief

WRONG, CLOSE, UNCLEAR = "That is not it.", "That is close.", "That cannot be marked yet."

_DECIMAL = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?"
_QUANTITY = re.compile(
    r"(?:about|roughly|at most|at least|[~≈])?\s*"
    rf"(?P<top>{_DECIMAL})(?:\s*/\s*(?P<bottom>{_DECIMAL}))?(?P<unit>\D*)",
    re.IGNORECASE,
)
_COMMA_ADVICE = (
    "A comma may mark decimals or thousands. Use a point for decimals, as in 2.5, and write "
    "thousands without a mark, as in 2500."
)
_SAME_UNITS = {
    "s": "second",
    "sec": "second",
    "tok": "token",
    "op": "operation",
    "x": "time",
    "×": "time",
    "percent": "%",
}


class NotRightError(CflowError):
    """What a student is told about an answer that does not pass."""

    def _render_traceback_(self) -> list[str]:
        """What Jupyter shows. A traceback would look like a crash."""
        return [str(self)]


def read_number(answer: Any, unit: str) -> float:
    """The number in an answer, which is a number of any type, an array of one number, or text such
    as "4/3" or "12 tokens"."""
    if hasattr(answer, "item"):
        with suppress(ValueError, RuntimeError):  # it holds several numbers
            answer = answer.item()
    if isinstance(answer, tuple) and len(answer) > 1 and all(type(n) is int for n in answer):
        raise NotRightError(
            f"{UNCLEAR} Python read it as the tuple {brief(answer)}. {_COMMA_ADVICE}"
        )
    number = math.nan
    with suppress(ArithmeticError, ValueError):
        if isinstance(answer, str):
            number = _number_in(answer, unit)
        elif isinstance(answer, Real | Decimal) and not isinstance(answer, bool):
            number = float(answer)
    if not math.isfinite(number):
        raise NotRightError(f"{WRONG} Give one number, not {brief(answer)}.")
    return number


def plain_words(text: str) -> str:
    """The text without capitals, the punctuation at either end, or a leading "it is"."""
    words = " ".join(text.casefold().split()).strip(string.whitespace + ".,;:!?*`'\"‘’“”")
    return re.sub(r"^it(?: is|['’]s) ", "", words)


def _number_in(text: str, unit: str) -> float:
    """The number in a text, or NaN if the text is not one number, with or without its unit."""
    if re.search(r"\d,\s*\d", text):
        raise NotRightError(f"{UNCLEAR} {_COMMA_ADVICE}")
    match = _QUANTITY.fullmatch(text.strip().replace("−", "-"))
    if not match:
        return math.nan
    given = _unit_parts(match["unit"])
    if given != _unit_parts(unit)[: len(given)]:  # "tokens" will do for "tokens a second"
        wanted = f"The question asks for {unit}" if unit else "The question asks for a bare number"
        raise NotRightError(f"{UNCLEAR} {wanted}, and you wrote {brief(match['unit'].strip())}.")
    return float(match["top"]) / float(match["bottom"] or 1)


def _unit_parts(unit: str) -> list[str]:
    """The words of a unit. Both "tok/s" and "tokens a second" give ["token", "second"]."""
    words = plain_words(unit).replace("per cent", "%")
    parts = [part.strip() for part in re.split(r"/| per | an? ", words)] if words else []
    singular = [part.removesuffix("s") or part for part in parts]
    return [_SAME_UNITS.get(part, part) for part in singular]
