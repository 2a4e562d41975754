"""A sweep's file: a line of JSON that says what was swept, then a line for each point."""

import json
import os
from pathlib import Path
from typing import Any

from cflow.errors import CflowError, require
from cflow.formats.description import check_version
from cflow.host.files import malformed, read_text, replacing
from cflow.model.graph import Graph
from cflow.studies.sweep_inputs import require_unchanged, used_by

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


def resume(path: Path, subject: dict[str, Any], inputs: dict[str, str]) -> list[Record]:
    """The finished points. Those that ended in an error are dropped, to be tried again.

    `inputs` are the fingerprints of what the sweep reads. If it refuses, the file stays as it is.
    """
    records: list[Record] = []
    if path.exists() and path.stat().st_size:
        stored, records = read_sweep(path)
        require(
            _comparable(stored["subject"], path) == _comparable(subject, path),
            f"{path} holds a sweep of something else, which would be lost. Choose another file.",
        )
        records = [record for record in records if not record["result"].get("error")]
        if records:
            require(
                stored["subject"].get("method") == subject["method"],
                f"The rows in {path} were made by another release's method, so new ones could not "
                "be compared with them. Choose another file as out. load_sweep still reads these.",
            )
            relied_on = used_by(stored["inputs"], [record["point"] for record in records])
            require_unchanged(relied_on, inputs, f"since {path} was written")
            inputs = relied_on | inputs
    header = {"format": _FORMAT, "version": VERSION, "subject": subject, "inputs": inputs}
    with replacing(path) as partial:
        partial.write_text("".join(json.dumps(line) + "\n" for line in (header, *records)))
    return records


def _comparable(subject: dict[str, Any], path: Path) -> dict[str, Any]:
    """Graphs are compared as graphs, so a field that nodes gain one day orphans no sweep."""
    with malformed(path, "sweep"):
        graph = Graph.from_json(subject["graph"]) if "graph" in subject else None
        return subject | {"graph": graph, "method": None}  # the method has a message of its own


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
