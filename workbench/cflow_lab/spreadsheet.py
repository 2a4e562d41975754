"""CSV that a spreadsheet shows as it is."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any


def as_csv(rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> str:
    """The rows as CSV text. It starts with a byte-order mark, which tells Excel that it is
    UTF-8."""
    text = io.StringIO()
    names = columns or list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(text, names)
    writer.writeheader()
    writer.writerows({name: safe_cell(value) for name, value in row.items()} for row in rows)
    return "\ufeff" + text.getvalue()


def safe_cell(value: Any) -> Any:
    """A value that is safe in a cell. A spreadsheet would run text that starts like a formula, so
    such text gets a quote."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
