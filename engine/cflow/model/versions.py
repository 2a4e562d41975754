"""Fields that the first version of our files does not have.

Such a field is stored only when it differs from its default. So a model that does not use it is
described exactly as before, and its unfinished training runs are still found.
"""

from dataclasses import field, fields
from typing import Any


def added_later(default: Any, *, compare: bool = True) -> Any:
    return field(default=default, compare=compare, metadata={"added_later": True})


def stored_fields(record: Any, kind: type) -> dict[str, Any]:
    """What a file holds of those fields of `record` that the dataclass `kind` declares."""
    return {
        f.name: getattr(record, f.name)
        for f in fields(kind)
        if not f.metadata or getattr(record, f.name) != f.default
    }
