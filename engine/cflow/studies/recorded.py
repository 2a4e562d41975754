"""Runs that were recorded on another computer and come with the package."""

import functools
import json
from pathlib import Path
from typing import Any

from cflow.formats.shipped import shipped_specs
from cflow.host.files import bundled_folder, read_json, replacing
from cflow.model.spec import ModelSpec


@functools.cache
def recorded(name: str) -> dict[str, Any]:
    return read_json(bundled_folder("data") / f"{name}.json")


def recorded_perplexity(checkpoint: str, spec: ModelSpec) -> float | None:
    """Of a shipped checkpoint, wired as `spec`, if the quality study measured that."""
    if not checkpoint:
        return None
    study, trained = recorded("quality"), shipped_specs()[checkpoint]
    if spec.graph == trained.graph:
        row = next(row for row in study["checkpoints"] if row["name"] == checkpoint)
        return float(row["shipped"]["perplexity"])
    if checkpoint == "arch2_4_combined" and spec.graph == trained.replace(top_k=spec.top_k).graph:
        return float(study["top_k"][spec.top_k - 1]["perplexity"])
    return None


def write_record(path: Path, record: dict[str, Any]) -> None:
    def rounded(text: str) -> float:
        return float(f"{float(text):.5g}")

    short = json.loads(json.dumps(record), parse_float=rounded)
    with replacing(path) as partial:
        partial.write_text(json.dumps(short, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
