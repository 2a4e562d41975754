"""Functions that take `**options`: checking the names, and listing them for help() and Jupyter."""

import difflib
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from cflow.errors import CflowError, brief


def check_keywords(what: str, given: Iterable[object], names: Collection[str]) -> None:
    """Refuse a keyword that is not among `names`, and suggest the nearest."""
    for name in given:
        if name not in names:
            near = difflib.get_close_matches(str(name)[:100], names, 1)
            raise CflowError(
                f"{what} must be one of {', '.join(names)}, not {brief(name)}."
                + (f" Did you mean {near[0]!r}?" if near else "")
            )


def spell_out(function: Callable[..., Any], defaults: Mapping[str, Any]) -> None:
    """Put these keywords in the place of `**options`, in the function's signature."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in defaults.items()
    ]
    function.__signature__ = signature.replace(parameters=own + keywords)  # type: ignore[attr-defined]
