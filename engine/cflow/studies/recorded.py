"""Runs that were recorded on another computer and come with the package."""

import functools
import json
from pathlib import Path
from typing import Any

from cflow.host.files import bundled_folder, read_json, replacing


@functools.cache
def recorded(name: str) -> dict[str, Any]:
    return read_json(bundled_folder("data") / f"{name}.json")


def write_record(path: Path, record: dict[str, Any]) -> None:
    def rounded(text: str) -> float:
        return float(f"{float(text):.5g}")

    short = json.loads(json.dumps(record), parse_float=rounded)
    with replacing(path) as partial:
        partial.write_text(json.dumps(short, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
