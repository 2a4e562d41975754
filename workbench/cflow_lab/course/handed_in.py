"""Reading a folder that students have handed in, where any file may be the wrong one."""

import os
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from cflow import CflowError
from cflow.errors import require
from cflow.host.files import malformed, read_json

_Read = TypeVar("_Read")


def read_handed_in(
    folder: Path,
    read: Callable[[dict[str, Any], str], _Read],
    *,
    what: str,
    most_files: int,
    largest_bytes: int,
) -> tuple[dict[str, _Read], dict[str, str]]:
    """What `read` makes of each JSON file, and for each other file the reason why it could not be
    read. Both go by the file's path inside the folder, which `read` is given too."""
    found, problems = {}, {}
    for path in _files(folder, most_files):
        file = printable(path.relative_to(folder).as_posix())
        try:
            require(os.path.isfile(path), f"{path} is not a file that can be opened.")  # noqa: PTH113
            size_bytes = path.stat().st_size
            require(size_bytes, f"{path} is empty.")
            require(path.suffix.lower() != ".zip", f"{path} is an archive. Unpack it first.")
            require(size_bytes <= largest_bytes, f"{path} is too large to be a {what}.")
            data = read_json(path)
            with malformed(path, what):
                found[file] = read(data, file)
        except CflowError as error:
            problems[file] = printable(str(error).replace(str(path), file))
    return found, problems


def _files(folder: Path, most_files: int) -> list[Path]:
    """Every file under the folder. Course platforms give each student a subfolder, and students
    name their files freely."""
    require(folder.is_dir(), f"{folder} is not a folder. Give the one that holds the files.")
    visible = (
        path
        for path in folder.rglob("*")
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    paths = list(islice(visible, most_files + 1))
    require(
        len(paths) <= most_files,
        f"{folder} holds over {most_files:,} files. Give a folder with only the class's files.",
    )
    return sorted(path for path in paths if not _is_searched(path))


def _is_searched(path: Path) -> bool:
    """Whether it is a folder whose files `rglob` lists."""
    return os.path.isdir(path) and not path.is_symlink() and os.access(path, os.R_OK | os.X_OK)  # noqa: PTH112


def printable(text: str) -> str:
    """The text as valid Unicode. A name may hold bytes that are not UTF-8, and those could not be
    saved."""
    return text.encode(errors="replace").decode()
