"""The record that a check leaves in its cell's output, and reading it from a saved notebook."""

import hashlib
import re
from collections.abc import Collection, Iterator
from typing import Any

from IPython import get_ipython
from IPython.display import display

from cflow.errors import check_choice, require

RIGHT, WRONG, NOT_TRIED = "right", "wrong", "not tried"  # what a check can find
STALE, NOT_RUN, MISSING = "stale", "not run", "missing"  # why a notebook may not tell
BEST_FIRST = (RIGHT, STALE, WRONG, NOT_TRIED, NOT_RUN, MISSING)

_MIME_TYPE = "application/vnd.cflow-lab.check.v1+json"
_CHECK = re.compile(r"""\bcheck\(\s*(["'])(.+?)\1""")


def leave_record(exercise: str, result: str) -> None:
    """Add an output that shows nothing, and that is saved with the notebook. Outside a notebook,
    or for an exercise without a name, do nothing."""
    shell = get_ipython()
    if exercise and hasattr(shell, "kernel"):
        source = shell.get_parent().get("content", {}).get("code", "")
        record = {"exercise": exercise, "result": result, "cell": _digest(source)}
        display({_MIME_TYPE: record, "text/plain": ""}, raw=True)


def results_in(notebook: dict[str, Any], known: Collection[str]) -> Iterator[tuple[str, str]]:
    """The exercise and the result of each check in a saved notebook. A check that left no record
    is found only if its exercise is among the `known` ones."""
    require(isinstance(notebook["cells"], list), "Its cells are not a list.")
    for cell in notebook["cells"]:
        check_choice("A cell's type", cell["cell_type"], ("code", "markdown", "raw"))
        if cell["cell_type"] != "code":
            continue
        source, outputs = "".join(cell["source"]), cell.get("outputs", [])
        records = [out["data"][_MIME_TYPE] for out in outputs if _MIME_TYPE in out.get("data", ())]
        for record in records:
            require(isinstance(record["exercise"], str), "A record names no exercise.")
            check_choice("A record's result", record["result"], (RIGHT, WRONG, NOT_TRIED))
            is_current = record["cell"] == _digest(source)
            yield record["exercise"], record["result"] if is_current else STALE
        named = [name for _, name in _CHECK.findall(_without_comments(source)) if name in known]
        result = _printed_result(outputs) if len(named) == 1 and not records else NOT_RUN
        yield from ((name, result) for name in named)


def _printed_result(outputs: list[dict[str, Any]]) -> str:
    """The result in a cell without a record, such as one that an earlier release ran."""
    if any(output.get("ename") == "NotRightError" for output in outputs):
        return WRONG
    lines = "".join("".join(output.get("text", "")) for output in outputs).splitlines() or [""]
    if lines[-1].startswith("Not answered yet."):
        return NOT_TRIED
    return RIGHT if lines[-1] == "Right." else NOT_RUN


def _digest(source: str) -> str:
    """A fingerprint of a cell's code. Comments, blank lines and spaces within a line leave it as
    it is, but indentation changes it."""
    lines = [line for line in _without_comments(source).splitlines() if line.strip()]
    code = "\n".join(re.sub(r"(?<=\S)\s+", "", line) for line in lines).strip()
    return hashlib.sha256(code.encode(errors="replace")).hexdigest()[:16]


def _without_comments(source: str) -> str:
    return re.sub(r"#.*", "", source)
