"""Trying a student's function on inputs that the student has not seen, and saying what is wrong."""

import copy
import dis
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from cflow import CflowError
from cflow.errors import brief
from cflow_lab.course.marking import Exercise

Function = Callable[..., Any]
_IDLE_INSTRUCTIONS = {"RESUME", "NOP", "LOAD_CONST", "RETURN_CONST", "RETURN_VALUE"}


class MistakeError(Exception):
    """A trial has failed. The message is the hint."""


class Case(NamedTuple):
    """One call of a student's function."""

    about: str  # the input in words, such as "a group of zeros"
    arguments: dict[str, Any]  # by the names that the stub gives them


def coding_exercise(trial: Callable[[Function], None]) -> Exercise:
    """The exercise whose answer is a function. `trial` raises a MistakeError if that is wrong."""

    def judge(answer: Any) -> bool | str:
        if not callable(answer):
            return f"Give the name of your function, without brackets, and not {brief(answer)}."
        try:
            with np.errstate(all="ignore"):  # a hint says more than NumPy's warnings
                trial(answer)
        except MistakeError as mistake:
            return str(mistake)
        return True

    return Exercise(judge)


def is_stub(answer: Any) -> bool:
    """Whether this is a function, plain or Numba's, that has only a docstring and three dots."""
    function = getattr(answer, "py_func", answer)
    return inspect.isfunction(function) and all(
        step.opname in _IDLE_INSTRUCTIONS and ("CONST" not in step.opname or step.argval is None)
        for step in dis.get_instructions(function)
    )


def expect(condition: object, hint: str) -> None:
    if not condition:
        raise MistakeError(hint)


@contextmanager
def errors_as_hints(function: Function, about: str) -> Iterator[None]:
    """Turn an exception into a hint that quotes the student's own line."""
    try:
        yield
    except Exception as error:
        file = getattr(getattr(function, "__code__", None), "co_filename", None)
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.line for frame in frames if frame.filename == file and frame.line]
        where = f" at `{lines[-1]}`" if lines else ""
        kind = "" if isinstance(error, CflowError) else f"{type(error).__name__}: "
        raise MistakeError(f"For {about}, your function failed{where}. {kind}{error}") from error


@contextmanager
def copies_of(arguments: dict[str, Any]) -> Iterator[list[Any]]:
    """Copies of some arguments, for a function that must leave them as they are."""
    copies = copy.deepcopy(arguments)
    yield list(copies.values())
    for name, before in arguments.items():
        after = copies[name]
        expect(
            np.array_equal(before, after) if isinstance(before, np.ndarray) else before == after,
            f"Your function changed its input `{name}`, which the caller still needs. Leave it as "
            "it is, or work on a copy.",
        )


def result_of(function: Function, case: Case) -> Any:
    with copies_of(case.arguments) as arguments, errors_as_hints(function, case.about):
        result = function(*arguments)
    expect(result is not None, f"For {case.about}, your function returned nothing. Add a `return`.")
    return result


def numbers_in(result: Any, wanted: str) -> np.ndarray:
    """A result as an array of floats. `wanted` says in words what should have been returned."""
    try:
        return np.asarray(result, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise MistakeError(f"Return {wanted}, and not {brief(result)}.") from None


def is_close(given: Any, right: Any) -> bool:
    """Whether two numbers or arrays differ by no more than the order of adding floats explains."""
    return np.shape(given) == np.shape(right) and np.allclose(given, right, rtol=1e-4, atol=1e-3)


def recognise(results: Sequence[Any], cases: Sequence[Case], slips: Mapping[str, Function]) -> None:
    """Give a slip's hint if the results are what that wrong function returns in every case."""
    for hint, slip in slips.items():
        theirs = (slip(*case.arguments.values()) for case in cases)
        expect(not all(map(is_close, results, theirs)), hint)


def expect_numbers(
    function: Function,
    cases: Sequence[Case],
    rights: Sequence[float],
    slips: Mapping[str, Function],
) -> None:
    """The trial of a function that returns one number. If its mistake is none of the slips, the
    hint shows the first case that fails, so the small cases should come first."""
    results = [numbers_in(result_of(function, case), "one number") for case in cases]
    for result in results:
        expect(result.ndim == 0, f"Return one number, and not {brief(result.tolist())}.")
    for case, result, right in zip(cases, results, rights, strict=True):
        if not is_close(result, right):
            recognise(results, cases, slips)
            raise MistakeError(
                f"For {case.about}, your function returned {result:g} and not {right:g}. Follow it "
                "through that input on paper."
            )
