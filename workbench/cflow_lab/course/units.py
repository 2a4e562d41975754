"""The unit that a student writes after a number, held against the one that a question asks for.

A unit is a chain of words, as in "MB a token". Words are compared one by one. Pint converts those
that measure something, such as "MB" or "ms". Those that count something must be the same word.
"""

import re
from contextlib import suppress
from functools import cache
from typing import Any

_MORE = (
    r"as (?:fast|quick|many|much|large|big|high|long|often)|faster|quicker|more|larger|bigger|"
    r"higher|greater|longer|extra|speed-?up|the speed"
)
_LESS = r"as (?:slow|few|little|small|low)|slower|fewer|less|smaller|lower|shorter|slow-?down"
_PER = r"/|\b(?:per|an?|(?:for |in )?(?:each|every))\b"
_MULTIPLES = {"thousand": 1e3, "million": 1e6, "billion": 1e9}
_ABBREVIATIONS = {
    r"per ?cent": "%",
    r"(?-i:bps)\b": "bit/s",
    r"bps\b": "B/s",
    r"\btps\b|\bt/s\b": "token/s",
    r"/s$": "/second",  # so that the usual spelling does not wait for Pint
    r"\bbpw\b": "bit/weight",
    r"\btoks?\b": "token",
    r"\bops?\b": "operation",
    r"^(?:x\b|×|-?fold\b)": "times ",
}


def conversion(given: str, asked: str) -> float | None:
    """How many of the unit `asked` make one of the unit `given`, or None if they measure different
    things. The end of a unit may be left out, so "tokens" will do for "tokens a second"."""
    if _direction(given) * (_direction(asked) or (asked != "times")) < 0:
        return None  # "times slower" is not "times as fast"
    if not given:
        return 1.0
    (given_multiple, given), (asked_multiple, asked) = _multiple(given), _multiple(asked)
    factor = given_multiple / asked_multiple
    given_words, asked_words = _words(given), _words(asked)
    if len(given_words) > len(asked_words):
        return None
    for place, pair in enumerate(zip(given_words, asked_words, strict=False)):
        if (ratio := _ratio(*pair)) is None:
            return None
        factor = factor / ratio if place else factor * ratio
    return factor


def _multiple(unit: str) -> tuple[float, str]:
    """The number that a unit opens with, and the rest. "million bytes" gives (1e6, "bytes")."""
    first, _, rest = unit.partition(" ")
    return (_MULTIPLES[first.lower()], rest) if first.lower() in _MULTIPLES else (1.0, unit)


def _direction(unit: str) -> int:
    """1 for a unit such as "times faster", -1 for "times slower", and 0 if it does not compare."""
    more, less = (bool(re.search(rf"(?i)\b(?:{words})\b", unit)) for words in (_MORE, _LESS))
    return more - less


def _words(unit: str) -> list[str]:
    """The words that matter. "MB of weights for each token" gives ["MB", "token"]."""
    for short, long in _ABBREVIATIONS.items():
        unit = re.sub(short, long, unit, flags=re.IGNORECASE)
    unit = re.sub(rf"(?i)^(times|%)\s+(?:{_MORE}|{_LESS})\b.*", r"\1", unit)
    unit = re.sub(rf"(?i)\b(?:{_MORE}|{_LESS})\b|(?<=\S) of (?:the )?\w+", "", unit).strip()
    return [word.strip() for word in re.split(_PER, unit, flags=re.IGNORECASE)] if unit else []


def _ratio(given: str, asked: str) -> float | None:
    """As `conversion`, for one word."""
    asked = _spelt_out(asked, "byte")
    given = _spelt_out(given, "bit" if asked.endswith("bit") else "byte")
    is_name = min(len(given), len(asked)) > 3  # in a symbol the case matters, as in mW and MW
    if given == asked or (is_name and _singular(given) == _singular(asked)):
        return 1.0
    measures = [_measure(word) for word in (given, asked)]
    if measures[0] and measures[1] and measures[0][1] == measures[1][1]:
        return measures[0][0] / measures[1][0]
    return 1.0 if not any(measures) and _singular(given) == _singular(asked) else None


def _singular(word: str) -> str:
    return word.casefold().removesuffix("s")


def _spelt_out(word: str, if_unsure: str) -> str:
    """A size's symbol with "bit" or "byte" written out, since to Pint a Gb is a gilbert. B is a
    byte and b is a bit, except in a symbol such as "mb", whose writer uses no capitals at all."""
    match = re.fullmatch(r"(?:([kmgt])(i?))?(b|bit|byte)(?:(?<=[te])s)?", word, re.IGNORECASE)
    if not match:
        return word
    prefix = (match[1] or "").upper() + (match[2] or "").lower()
    symbols = {"B": "byte", "b": if_unsure if prefix and word.islower() else "bit"}
    return ("k" if prefix == "K" else prefix) + symbols.get(match[3], match[3].lower())


def _measure(word: str) -> tuple[float, Any] | None:
    """A unit as a multiple of a base unit, such as (0.001, second). None if Pint has no such unit,
    or if it is no mere multiple, as a temperature is not."""
    registry = _registry()
    for spelling in (word, word.lower()):
        if spelling.isalpha() and registry.parse_unit_name(spelling):
            with suppress(TypeError):  # Pint's error for a temperature with a prefix
                zero, one = (registry.Quantity(n, spelling).to_root_units() for n in (0.0, 1.0))
                return None if zero.magnitude else (one.magnitude, one.units)
    return None


@cache
def _registry() -> Any:
    import pint  # it takes a second, and most answers never need it

    return pint.UnitRegistry()
