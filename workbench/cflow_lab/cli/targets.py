"""Checks on the files that a command will write, made before its work starts."""

import os
from pathlib import Path

from cflow.errors import require
from cflow.host.files import as_path, check_writable
from cflow_lab.cli.common import Arguments

# The arguments, and the settings of a sweep, that can name a file which the command reads.
_INPUTS = (
    *("model", "preset", "reference", "teacher", "machine"),
    *("text", "corpus", "validation", "calibrate", "held_out"),
)
_MODEL_ENDINGS = (
    *(".cflow", ".vflow", ".safetensors", ".gguf"),
    *(".json", ".jinja", ".model", "merges.txt"),
)


def check_output(given: Arguments, name: str) -> Path:
    """The path of `name`, if it can be written and is none of the command's inputs."""
    path = as_path(name)
    check_writable(path)
    settings = [
        *((key, [value]) for key, value in vars(given).items()),
        *getattr(given, "grid", ()),
    ]
    for source in (value for key, values in settings if key in _INPUTS for value in values):
        require(
            not (isinstance(source, str) and source and _is_same_file(path, as_path(source))),
            f"Writing {name} would replace {source}, which this command reads. Choose another "
            "name for the output.",
        )
    return path


def check_csv(given: Arguments, rows: str | None = None) -> None:
    """Check the file that --csv names. A table may replace an earlier table, but no input, and not
    the file of a sweep's `rows`."""
    if not given.csv:
        return
    path = check_output(given, given.csv)
    # A folder, a shard or a hub id stands for more files than the command line names.
    require(
        not (path.exists() and path.name.lower().endswith(_MODEL_ENDINGS)),
        f"--csv would replace {given.csv}, which may be part of a model. Choose a name that ends "
        "in .csv.",
    )
    require(
        not (rows and _is_same_file(path, as_path(rows))),
        f"--csv would replace {rows}, where the sweep keeps its rows. Choose another name.",
    )


def _is_same_file(first: Path, second: Path) -> bool:
    """Whether two paths mean one file. Links are followed, and neither file has to exist yet."""
    try:
        return first.samefile(second)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)
