"""Reading what people save, and writing so that nothing is ever half there."""

import codecs
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cflow.errors import CflowError, require

PathLike = str | os.PathLike[str]
_LFS_POINTER = b"version https://git-lfs"
_DATA_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)


def as_path(path: object, what: str = "The path") -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise CflowError(f"{what} must be a file name, not {path!r}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 - pathlib's raises on "~nobody"


def cache_folder() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("CFLOW_CACHE") or user_cache_path("cflow-lab"))


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """For large files that are soon deleted. The system's own temporary folder is often in RAM."""
    check_writable(cache_folder() / "scratch")
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder(), ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def bundled_folder(name: str) -> Path:
    """`data` or `notebooks`: inside the package in a wheel, beside `engine` in a checkout."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "_bundled" / name
    return installed if installed.is_dir() else package.parents[1] / name


def read_bytes(path: Path, limit: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit)
    except OSError as error:
        raise CflowError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    require(
        not data.startswith(_LFS_POINTER),
        f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.",
    )
    return data


def read_text(path: Path, limit: int = -1) -> str:
    """UTF-8, or UTF-16 with a byte-order mark, with any line endings. At most `limit` bytes."""
    data = read_bytes(path, limit)
    encoding = "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=len(data) != limit)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CflowError(f"{path} is not UTF-8 text (see line {line}). Save it as UTF-8.") from None
    require("\0" not in text, f"{path} is not UTF-8 text: it holds NUL bytes. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CflowError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise CflowError(f"{path} must hold one JSON object, in braces.")
    return data


def check_writable(path: Path) -> None:
    """Fail now, not after an hour's work, if `path` can never be written."""
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    require(
        folder.is_dir() and os.access(folder, os.W_OK) and not path.is_dir(),
        f"Cannot write {path}: it is a folder, or its folder is not writable. Choose another "
        "place.",
    )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name, which becomes `path` only if the block ends well.

    A rename also keeps a mapping of the old file valid; overwriting it would crash its reader.
    """
    path = path.resolve()
    require(not path.is_dir(), f"{path} is a folder. Give the name of a file.")
    partial = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CflowError(
            f"Cannot write {path}: {error.strerror or error}. Any earlier file is unchanged. "
            "Free some space or choose another place."
        ) from error


@contextmanager
def malformed(path: object, what: str) -> Iterator[None]:
    """Turn whatever goes wrong while interpreting a file's contents into one clear error."""
    try:
        yield
    except CflowError as error:
        if str(path) in str(error):
            raise
        raise CflowError(f"{path}: {error}") from None
    except _DATA_ERRORS as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CflowError(f"{path} is not a valid {what}: {detail}. Get a fresh copy.") from error
