"""The one exception that users meet, the checks that raise it, and warnings about a model."""

import math
import reprlib
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real

_MAX_MESSAGE_CHARACTERS = 1000
_KEPT_CHARACTERS = 200  # at each end of a longer message
_NOTED: ContextVar[list[str] | None] = ContextVar("noted_warnings", default=None)


class CflowError(Exception):
    """Something that the user can mend. The message names the cause and the remedy."""

    def __init__(self, message: object = "") -> None:
        # A message grows this long only by quoting an input, and the quote is in its middle.
        text = str(message)
        if len(text) > _MAX_MESSAGE_CHARACTERS:
            text = f"{text[:_KEPT_CHARACTERS]} ... {text[-_KEPT_CHARACTERS:]}"
        super().__init__(text)


def warn(message: str, *, stacklevel: int = 1) -> None:
    """Give a warning, as `warnings.warn` does. `noted_warnings` hears of it too."""
    if (noted := _NOTED.get()) is not None:
        noted.append(message)
    warnings.warn(message, stacklevel=stacklevel + 1)


@contextmanager
def noted_warnings() -> Iterator[list[str]]:
    """What this thread gives to `warn` meanwhile. `warnings.catch_warnings` is not thread-safe."""
    noted: list[str] = []
    token = _NOTED.set(noted)
    try:
        yield noted
    finally:
        _NOTED.reset(token)


def brief(value: object) -> str:
    """A short `repr`, for quoting a user's value in a message, however large the value is."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 60
    try:
        return shortener.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "a huge number"


def first_few(names: Sequence[str], count: int = 3) -> str:
    """The start of a list, for a message: "a, b, c and 7 more"."""
    more = f" and {len(names) - count} more" if len(names) > count else ""
    return ", ".join(names[:count]) + more


def require(condition: object, message: str) -> None:
    if not condition:
        raise CflowError(message)


def check_int(name: str, value: object, low: int, high: int | None = None, why: str = "") -> int:
    """Return `value` as an int if it is a whole number in [low, high]."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= low and (high is None or number <= high):
            return number
    span = f"of at least {low}" if high is None else f"from {low} to {high}"
    reason = f" ({why})" if why else ""
    raise CflowError(f"{name} must be a whole number {span}{reason}, not {brief(value)}.")


def check_number(
    name: str, value: object, low: float, high: float = math.inf, *, above: bool = False
) -> float:
    """Return `value` as a float if it is finite and in [low, high], or (low, high] if `above`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = _as_float(value)
        if math.isfinite(number) and low <= number <= high and not (above and number == low):
            return number
    span = f"above {low:g}" if above else f"of at least {low:g}"
    if high < math.inf:
        span += f" and at most {high:g}"
    raise CflowError(f"{name} must be a number {span}, not {brief(value)}.")


def _as_float(value: Real) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf


def check_callback(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise CflowError(f"{name} must be a function or None, not {brief(value)}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        listed = ", ".join(repr(choice) for choice in choices)
        raise CflowError(f"{name} must be one of {listed}, not {brief(value)}.")
