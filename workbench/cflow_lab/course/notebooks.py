"""The user's own copy of the notebooks, which gets new editions and never loses an edit.

Merely running a notebook changes its file: JupyterLab saves outputs and metadata, and may add an
empty cell at the end. So a notebook counts as unedited if its cells' types and sources are those
of an edition that was shipped. `editions.json` lists the fingerprints of all such editions.

It also lists the retired notebooks, whose lessons have since been renamed or merged. A user's copy
of one is cleared away unless it was edited, so that the folder holds one course and not two.
"""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from cflow import CflowError
from cflow.errors import require
from cflow.host.files import bundled_folder, malformed, read_json, replacing

EDITIONS = Path(__file__).with_name("editions.json")
EARLIER_COPIES = "earlier-copies"


class Fingerprint(NamedTuple):
    cells: str  # of the cells' types and sources
    whole: str  # of everything in the file


@dataclass
class Outcome:
    """What became of the notebooks that were there already, by file name."""

    updated: list[str] = field(default_factory=list)
    retired: list[str] = field(default_factory=list)  # these are gone from the folder itself
    set_aside: list[Path] = field(default_factory=list)  # where files with outputs were moved to
    kept: dict[str, str] = field(default_factory=dict)  # why each could not be updated
    left_over: dict[str, str] = field(default_factory=dict)  # why each could not be retired


def shipped_notebooks() -> list[Path]:
    return sorted(bundled_folder("notebooks").glob("*.ipynb"))


def shipped_editions() -> dict[str, list[Fingerprint]]:
    listed = read_json(EDITIONS).items()
    return {name: [Fingerprint(**edition) for edition in editions] for name, editions in listed}


def fingerprint(path: Path) -> Fingerprint:
    require(os.path.isfile(path), f"{path} is not a file.")  # noqa: PTH113 - pathlib's may raise
    notebook = read_json(path)
    with malformed(path, "notebook"):
        # A source is stored either as one string or as a list of lines.
        cells = [(cell["cell_type"], "".join(cell["source"])) for cell in notebook["cells"]]
        while cells and not cells[-1][1]:
            cells.pop()
        return Fingerprint(_digest(cells), _digest(notebook))


def copy_notebooks(folder: Path) -> Outcome:
    """Copy the notebooks that `folder` lacks, and update or retire those that were not edited."""
    editions = shipped_editions()
    outcome = Outcome()
    sources = shipped_notebooks()
    for source in sources:
        path = folder / source.name
        if os.path.lexists(path):
            _update(path, source, editions.get(source.name, []), outcome)
        else:
            with replacing(path) as partial:
                partial.write_bytes(source.read_bytes())
    for name in sorted(editions.keys() - {source.name for source in sources}):
        if os.path.lexists(folder / name):
            _retire(folder / name, editions[name], outcome)
    return outcome


def _update(path: Path, source: Path, editions: list[Fingerprint], outcome: Outcome) -> None:
    current = fingerprint(source)
    found = _if_unedited(path, [*editions, current], outcome.kept)
    if not found or found.cells == current.cells:
        return
    try:
        with replacing(path) as partial:
            partial.write_bytes(source.read_bytes())
            if found not in editions:  # it holds something of the user's, such as outputs
                outcome.set_aside.append(_set_aside(path))
        outcome.updated.append(path.name)
    except CflowError:  # the earlier edition still works, so this must not stop the lab
        outcome.kept[path.name] = "its new edition could not be written"


def _retire(path: Path, editions: list[Fingerprint], outcome: Outcome) -> None:
    if not (found := _if_unedited(path, editions, outcome.left_over)):
        return
    try:
        if found in editions:  # it holds nothing of the user's
            path.unlink()
        else:
            outcome.set_aside.append(_set_aside(path))
        outcome.retired.append(path.name)
    except OSError:
        outcome.left_over[path.name] = "it could not be moved"


def _if_unedited(
    path: Path, editions: list[Fingerprint], reasons: dict[str, str]
) -> Fingerprint | None:
    """A notebook's fingerprint if it may be touched. Otherwise `reasons` is told why it must
    stay."""
    if path.is_symlink():
        reasons[path.name] = "it is a symbolic link"
        return None
    try:
        found = fingerprint(path)
    except CflowError:
        reasons[path.name] = "it cannot be read as a notebook"
        return None
    if found.cells not in {edition.cells for edition in editions}:
        reasons[path.name] = "it was edited"
        return None
    return found


def _set_aside(path: Path) -> Path:
    """Move a file among the earlier copies, under the first name that is free."""
    folder = path.parent / EARLIER_COPIES
    folder.mkdir(exist_ok=True)
    for number in count(1):
        target = folder / f"{path.stem}.{number}{path.suffix}"
        with suppress(FileExistsError):
            target.touch(exist_ok=False)  # this claims the name, since a rename would overwrite
            break
    return path.replace(target)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
