"""A sweep's records, as a file and as a table.

The file has a line of JSON that says what was swept, and then a line for each point.
"""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cflow.errors import CflowError, require
from cflow.host.files import PathLike, as_path, check_version, malformed, read_text, replacing
from cflow.model.graph import Graph
from cflow.studies.sweeps.fingerprints import require_unchanged, used_by

if TYPE_CHECKING:
    import pandas

VERSION = 1
_FORMAT = "cflow-lab sweep"
Record = dict[str, dict[str, Any]]  # {"point": its settings, "result": what came of them}


def read_sweep(path: Path) -> tuple[dict[str, Any], list[Record]]:
    """The header and the records. A last line that a crash cut short is left out."""
    *lines, unfinished = read_text(path).split("\n")
    with malformed(path, "sweep"):
        try:
            lines.append(json.dumps(json.loads(unfinished)))
        except ValueError:
            require(lines, "This is not a sweep's file.")
        header, *records = (json.loads(line) for line in lines if line.strip())
        require(header.get("format") == _FORMAT, "This is not a sweep's file.")
        check_version(header["version"], VERSION, "sweep")
        return {"subject": header["subject"], "inputs": dict(header.get("inputs", {}))}, [
            {"point": dict(r["point"]), "result": dict(r["result"])} for r in records
        ]


def resume(path: Path, identity: dict[str, Any], inputs: dict[str, str]) -> list[Record]:
    """The finished points. Those that ended in an error are dropped, to be tried again.

    `identity` says what is swept and by which method, and `inputs` are the fingerprints of what
    the sweep reads. If either has changed, this refuses and the file stays as it is.
    """
    records: list[Record] = []
    if path.exists() and path.stat().st_size:
        stored, records = read_sweep(path)
        require(
            _comparable(stored["subject"], path) == _comparable(identity, path),
            f"{path} holds a sweep of something else, which would be lost. Choose another file.",
        )
        records = [record for record in records if not record["result"].get("error")]
        if records:
            require(
                stored["subject"].get("method") == identity["method"],
                f"The rows in {path} were made by another release's method, so new ones could not "
                "be compared with them. Choose another file as out. load_sweep still reads these.",
            )
            relied_on = used_by(stored["inputs"], [record["point"] for record in records])
            require_unchanged(relied_on, inputs, f"since {path} was written")
            inputs = relied_on | inputs
    header = {"format": _FORMAT, "version": VERSION, "subject": identity, "inputs": inputs}
    with replacing(path) as partial:
        partial.write_text("".join(json.dumps(line) + "\n" for line in (header, *records)))
    return records


def _comparable(identity: dict[str, Any], path: Path) -> dict[str, Any]:
    """An identity with its graph parsed, so that a field that nodes gain orphans no sweep."""
    with malformed(path, "sweep"):
        graph = Graph.from_json(identity["graph"]) if "graph" in identity else None
        return identity | {"graph": graph, "method": None}  # the method has a message of its own


def append(path: Path, record: Record) -> None:
    try:
        with path.open("a") as file:
            file.write(json.dumps(record) + "\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise CflowError(
            f"Cannot write {path}: {error.strerror}. Free some space; the sweep will resume."
        ) from error


def load_sweep(path: PathLike) -> pandas.DataFrame:
    """Every point that a sweep has saved."""
    return table_of(read_sweep(as_path(path))[1])


def table_of(records: Sequence[Record]) -> pandas.DataFrame:
    import pandas

    rows = [record["point"] | record["result"] for record in records]
    described = [row for row in rows if isinstance(row.get("machine"), dict)]
    for row, label in zip(described, _labels([row["machine"] for row in described]), strict=True):
        row["machine"] = label
    return pandas.DataFrame(
        [{k: tuple(v) if isinstance(v, list) else v for k, v in row.items()} for row in rows]
    )


def _labels(machines: list[dict[str, Any]]) -> list[str]:
    """Each machine's name, and what tells it from the others of that name."""
    numbers = []
    for machine in machines:
        caches = enumerate(machine.get("caches", ()), 1)
        flat = machine | {f"l{level}_bytes": cache["size_bytes"] for level, cache in caches}
        flat |= machine.get("speeds") or {}
        numbers.append({key: v for key, v in flat.items() if isinstance(v, int | float)})
    names = [machine.get("name", "the described machine") for machine in machines]
    values = defaultdict(set)
    for name, own in zip(names, numbers, strict=True):
        for key, value in own.items():
            values[name, key].add(value)
    return [
        ", ".join([name, *(f"{key}={v}" for key, v in own.items() if len(values[name, key]) > 1)])
        for name, own in zip(names, numbers, strict=True)
    ]
