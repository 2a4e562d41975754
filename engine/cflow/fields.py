"""Declared fields: a dataclass's annotations say what its fields may hold.

    @dataclass(frozen=True)
    class Attention:
        heads: Annotated[int, Meta(ge=1, le=128)]
        window: PositiveInt | None

        def __post_init__(self) -> None:
            check_fields(self)

msgspec judges each value. This file puts a refusal into the words that `errors.py` uses.
"""

import dataclasses
import math
from collections.abc import Collection
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec
from msgspec import Meta

from cflow.errors import CflowError, brief, require

__all__ = [
    "Count",
    "Meta",
    "Name",
    "NonNegativeFloat",
    "PositiveFloat",
    "PositiveInt",
    "Share",
    "check_fields",
    "from_json",
]

# Every float must be finite, so a bare `float` is "any finite number".
Count = Annotated[int, Meta(ge=0)]
PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeFloat = Annotated[float, Meta(ge=0)]
PositiveFloat = Annotated[float, Meta(gt=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Name = Annotated[str, Meta(min_length=1)]
Record = TypeVar("Record")


class _Rule(NamedTuple):
    """What one annotation allows."""

    scalars: list[Any]  # the annotations that a single value may fit
    words: str  # what a value must be, as in "a number above 0"
    is_tuple: bool = False  # whether a list or a tuple is allowed too
    item: "_Rule | None" = None  # the rule for each item of a tuple, if those can be checked


def check_fields(record: Any, of: str = "", *, unchecked: Collection[str] = ()) -> None:
    """Check each field of a dataclass against its annotation, or raise a CflowError.

    The annotations that count are `int`, `float`, `str`, `bool`, `Literal`, `None`,
    `tuple[X, ...]` and their unions, with the bounds of a `Meta`. Other fields are left alone.
    NumPy's numbers become Python's and lists become tuples, so that the record can be hashed and
    stored as JSON. An int that is given for a float stays an int.

    `of` names the record in the message: "heads of 'attention.0' must be ...". The fields in
    `unchecked` are only made plain.
    """
    record_type: type = type(record)
    for name, rule in _rules(record_type).items():
        value = getattr(record, name)
        if name in unchecked:
            value = tuple(value) if isinstance(value, list) else _plain(value)
        else:
            value = _checked(name, f" of {of}" if of else "", value, rule)
        object.__setattr__(record, name, value)


def from_json(kind: type[Record], given: dict[str, Any], what: str) -> Record:
    """A dataclass from a JSON object, which `what` names in a message, as in "A cache".

    A misspelt key must not pass for one that was left out, as it would in `msgspec.convert`.
    """
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    for key in given:
        require(key in fields, f"{what} has no {brief(key)}. It has {', '.join(fields)}.")
    needed = (n for n, f in fields.items() if f.default is f.default_factory is dataclasses.MISSING)
    missing = [name for name in needed if name not in given]
    require(not missing, f"{what} needs {' and '.join(missing)} too.")
    # JSON has only one kind of number, so 4.0 is a whole one.
    whole = {key: int(v) for key, v in given.items() if isinstance(v, float) and v.is_integer()}
    return kind(**given | whole)


def _checked(name: str, of: str, value: Any, rule: _Rule) -> Any:
    if rule.is_tuple and isinstance(value, list | tuple):
        items = enumerate(value)
        return tuple(
            _checked(f"{name}[{n}]", of, v, rule.item) if rule.item else v for n, v in items
        )
    value = _plain(value)
    if value is None and NoneType in rule.scalars:
        return None
    if not any(_fits(value, scalar) for scalar in rule.scalars):
        raise CflowError(f"{name}{of} must be {rule.words}, not {brief(value)}.")
    return value


def _plain(value: Any) -> Any:
    """Python's own number or string for one of NumPy's, and anything else as it is."""
    if type(value) in (int, float, bool, str):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return str(value) if isinstance(value, str) else value


def _fits(value: Any, annotation: Any) -> bool:
    if type(value) not in (int, float, bool, str, NoneType):
        return False
    try:
        converted = msgspec.convert(value, annotation)
    except (msgspec.ValidationError, OverflowError, UnicodeError):
        return False
    return not isinstance(converted, float) or math.isfinite(converted)


@cache
def _rules(record_type: type) -> dict[str, _Rule]:
    hints = _annotations(record_type)
    rules = {field.name: _rule(hints[field.name]) for field in dataclasses.fields(record_type)}
    return {name: rule for name, rule in rules.items() if rule}


def _annotations(record_type: type) -> dict[str, Any]:
    """A class's annotations. A name that is imported only for type checkers becomes `object`."""
    unknown: dict[str, type] = {}
    while True:
        try:
            return get_type_hints(record_type, localns=unknown, include_extras=True)
        except NameError as error:
            unknown[str(error.name)] = object


def _rule(annotation: Any) -> _Rule | None:
    """The rule that an annotation declares, or None if it cannot be checked."""
    is_union = get_origin(annotation) in (Union, UnionType)
    scalars, words, is_tuple, item = [], [], False, None
    options = get_args(annotation) if is_union else (annotation,)
    for option in options:
        if option is NoneType:
            scalars.append(option)
        elif get_origin(option) is tuple and get_args(option)[1:] == (...,):
            is_tuple, item = True, _rule(get_args(option)[0])
            words.append("a list")
        elif description := _describe(option, NoneType in options):
            scalars.append(option)
            words.append(description)
        else:
            return None
    return _Rule(scalars, " or ".join(words), is_tuple, item)


def _describe(annotation: Any, or_none: bool) -> str | None:
    """What a single value must be, in words, or None if the annotation is of another sort."""
    base, meta = (
        get_args(annotation) if get_origin(annotation) is Annotated else (annotation, Meta())
    )
    if base is bool or get_origin(base) is Literal:
        choices = [None] * or_none + list(get_args(base) or (True, False))
        return "one of " + ", ".join(repr(choice) for choice in choices)
    if base is str:
        return "a string that is not empty" if meta.min_length else "a string"
    if base is int and meta.ge is not None and meta.le is not None:
        return f"a whole number from {meta.ge} to {meta.le}"
    if base not in (int, float):
        return None
    noun, style = ("a whole number", "d") if base is int else ("a number", "g")
    bounds = {"of at least": meta.ge, "above": meta.gt, "at most": meta.le, "below": meta.lt}
    span = " and ".join(f"{word} {n:{style}}" for word, n in bounds.items() if n is not None)
    return f"{noun} {span}".strip()
