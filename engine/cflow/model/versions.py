"""Fields that the first version of our files does not have.

Such a field is stored only when it differs from its default. So a model that does not use it is
described exactly as before, and its unfinished training runs are still found.
"""

from dataclasses import field, fields
from typing import Any


def since_version_2(default: Any) -> Any:
    return field(default=default, metadata={"version": 2})


def stored_fields(record: Any, kind: type) -> dict[str, Any]:
    """What a file holds of those fields of `record` that the dataclass `kind` declares."""
    return {
        f.name: getattr(record, f.name)
        for f in fields(kind)
        if "version" not in f.metadata or getattr(record, f.name) != f.default
    }


def with_tuples(stored: dict[str, Any]) -> dict[str, Any]:
    """JSON has turned the tuples into lists."""
    return {key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()}
