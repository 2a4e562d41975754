"""Where a command's output goes. The result has standard output, and all else standard error."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cflow.host.files import as_path, replacing
from cflow_lab.cli.common import Arguments
from cflow_lab.spreadsheet import safe_cell

if TYPE_CHECKING:
    from cflow.weights.sources import Progress


def show(given: Arguments, text: object, data: object) -> None:
    """Print a result: its `data` with --json, and otherwise its `text`."""
    print(as_json(data, indent=2) if given.json else text)


def write_csv(given: Arguments, table: Any) -> None:
    """Write a DataFrame to the file that --csv names, if it names one."""
    if given.csv:
        with replacing(as_path(given.csv)) as partial:
            table.map(safe_cell).to_csv(partial, index=False)


def as_json(data: object, indent: int | None = None) -> str:
    """The data as JSON text. JSON has no NaN and no infinity, so they become null."""
    finite = json.loads(json.dumps(data, default=_plain), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent)


def _plain(value: Any) -> Any:
    """A path or a NumPy value, as something that JSON has."""
    return str(value) if isinstance(value, Path) else value.tolist()


def note(text: object) -> None:
    print(f"Note: {text}", file=sys.stderr)


@contextmanager
def progress_bar(label: str, unit: str, *, delay_seconds: float = 0) -> Iterator[Progress]:
    """A bar on standard error, if that is a terminal."""
    from tqdm import tqdm

    with tqdm(
        desc=label,
        unit=unit,
        unit_scale=unit == "B",
        delay=delay_seconds,
        leave=False,
        mininterval=0.5,
        disable=not sys.stderr.isatty(),
    ) as bar:

        def progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield progress
