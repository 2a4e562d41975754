"""The command that lists and removes converted copies of experts."""

import dataclasses
from typing import Any

import cflow
from cflow.errors import require
from cflow.host.units import size_text
from cflow_lab.cli.common import Arguments, command
from cflow_lab.cli.output import show


def add_commands(commands: Any) -> None:
    command(commands, "copies", copies).add_argument(
        "--remove", nargs="+", metavar="NAME", help="remove the copies of these names, or all"
    )


def copies(given: Arguments) -> None:
    """List or remove the converted copies of experts that engines have kept on the disk."""
    found = cflow.copies()
    if given.remove and "all" not in given.remove:
        for name in given.remove:
            require(
                any(copy.name == name for copy in found),
                f"There is no copy named {name!r}. `cflow-lab copies` lists the names.",
            )
        found = [copy for copy in found if copy.name in given.remove]
    lines = []
    for copy in found:
        if given.remove:
            copy.remove()
        state = "removed" if given.remove else "complete" if copy.is_complete else "unfinished"
        facts = f"{size_text(copy.size_bytes)} of {copy.quant}, {state}, from {copy.source}"
        lines.append(f"{copy.name}\n  {facts}")
    text = "\n".join(lines) or "There are no converted copies."
    show(given, text, list(map(dataclasses.asdict, found)))
