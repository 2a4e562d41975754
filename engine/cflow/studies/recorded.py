"""Runs that were recorded on another computer and come with the package."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cflow.host.files import bundled_folder, read_json, replacing


@functools.cache
def recorded(name: str) -> dict[str, Any]:
    """The record in data/`name`.json. Every caller gets the same object, so none may change it."""
    return read_json(bundled_folder("data") / f"{name}.json")


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Store a run as JSON, with five significant digits in each float."""

    def rounded(text: str) -> float:
        return float(f"{float(text):.5g}")

    short = json.loads(json.dumps(record), parse_float=rounded)
    with replacing(path) as partial:
        partial.write_text(json.dumps(short, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def as_percent(ratio: Mapping[str, float]) -> str:
    """A recorded ratio as a change with its interval, such as "+2.8% (+2.1% to +3.4%)"."""
    value, low, high = (ratio[end] - 1 for end in ("value", "low", "high"))
    return f"{value:+.1%} ({low:+.1%} to {high:+.1%})".replace("-", "−")
