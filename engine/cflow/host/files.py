"""Reading what people save, and writing so that nothing is ever half there."""

import codecs
import errno
import json
import os
import re
import shutil
import stat
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from cflow.errors import CflowError, brief, check_int, require
from cflow.host.units import size_text

PathLike = str | os.PathLike[str]
_LFS_POINTER = b"version https://git-lfs"
_WEIGHTS_SUFFIXES = (".cflow", ".vflow", ".safetensors", ".gguf", ".pt", ".pth", ".bin", ".onnx")
_WINDOWS = os.name == "nt"
_PARTIAL, _LOCK = ".partial", ".cflow-lock.partial"
_TEMPORARY_NAME = re.compile(
    r"(?P<stem>\.(?P<target>.*)\.[0-9a-f]{8})(?P<lock>\.cflow-lock)?\.partial"
)
_DATA_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)


def as_path(path: object, what: str = "The path") -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise CflowError(f"{what} must be a file name, not {brief(path)}.")
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111 - pathlib's raises on "~nobody"
    try:
        expanded.stat()
    except UnicodeError:
        raise CflowError(f"{what} must be a file name, not {brief(path)}.") from None
    except OSError as error:
        require(
            error.errno not in (errno.ENAMETOOLONG, errno.ELOOP),
            f"Cannot use {brief(str(path))}: {error.strerror}. Check the path.",
        )
    return expanded


def cache_folder() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("CFLOW_CACHE") or user_cache_path("cflow-lab"))


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder in our cache, for large files that are soon deleted. The system's own
    temporary folder is often in RAM."""
    check_writable(cache_folder() / "scratch")
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder(), ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def bundled_folder(name: str) -> Path:
    """The folder `data` or `notebooks`: inside the package in a wheel, beside `engine` in a
    checkout."""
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


def read_text(path: Path) -> str:
    """A file in any encoding that JSON may have, such as UTF-8 or UTF-16, with any line endings."""
    data = read_bytes(path)
    return decoded(path, data, json.detect_encoding(data))


def decoded(path: Path, data: bytes, encoding: str, *, is_cut: bool = False) -> str:
    """The text in a file's bytes. If they are only its start, they may end in half a character."""
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=not is_cut)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CflowError(f"{path} is not UTF-8 text (see line {line}). Save it as UTF-8.") from None
    require("\0" not in text, f"{path} is not UTF-8 text: it holds NUL bytes. Save it as UTF-8.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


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


def require_disk_space(folder: Path, model_bytes: int) -> None:
    free = shutil.disk_usage(folder).free
    require(
        model_bytes < free,
        f"The model takes {size_text(model_bytes)}, and the disk that holds {folder} has "
        f"only {size_text(free)} free. Free some space or choose another place.",
    )


@contextmanager
def replacing(path: Path, *, holds_weights: bool = False) -> Iterator[Path]:
    """Yield a temporary name, which becomes `path` only if the block ends well.

    With a rename, a model that has the old file open keeps its weights. Only a file that
    `holds_weights` may replace a model's, so a slip in the name of a table cannot destroy one.
    """
    require(
        holds_weights or path.suffix.lower() not in _WEIGHTS_SUFFIXES or not path.exists(),
        f"{path} holds a model's weights, and saving would replace them. Choose another name.",
    )
    path = path.resolve()
    require(not path.is_dir(), f"{path} is a folder. Give the name of a file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_leftovers(path)
        with _claimed_name(path) as partial:
            # Nobody else may read the new contents before they have the old file's permissions.
            partial.touch(0o600 if path.exists() else 0o666)
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            _copy_permissions(path, partial)
            _rename_over(partial, path)
    except OSError as error:
        advice = "Free some space or choose another place."
        if _WINDOWS and isinstance(error, PermissionError):
            advice = (
                "Windows does not replace a file that is read-only, or that a program has open. "
                "Close that program, or choose another name."
            )
        raise CflowError(
            f"Cannot write {path}: {error.strerror or error}. Any earlier file is unchanged. "
            + advice
        ) from error


def _temporary_stem(path: Path) -> str:
    return str(path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}"))


@contextmanager
def _claimed_name(path: Path) -> Iterator[Path]:
    """A temporary name beside `path`, and a locked file that tells other saves it is in use.

    The system releases the lock when a process dies, however it dies. The lock has a file of its
    own because some systems forbid writing or renaming a locked file.
    """
    from filelock import FileLock

    while True:
        stem = _temporary_stem(path)
        lock, partial = Path(stem + _LOCK), Path(stem + _PARTIAL)
        with ExitStack() as held:
            held.callback(_remove, lock)
            with suppress(OSError, NotImplementedError):  # without locks, no leftover is removed
                held.enter_context(FileLock(lock))
                if not lock.exists():  # another save removed it before it was locked
                    continue
            held.callback(_remove, partial)
            yield partial
            return


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _remove_leftovers(path: Path) -> None:
    """Remove what killed saves have left in the folder of `path`."""
    with suppress(OSError):  # a folder can be writable and yet not readable
        for leftover in list(path.parent.glob(f".*{_PARTIAL}")):
            if match := _TEMPORARY_NAME.fullmatch(leftover.name):
                stem = str(leftover.with_name(match["stem"]))
                lock, partial = Path(stem + _LOCK), Path(stem + _PARTIAL)
                if match["lock"]:
                    _remove_unless_locked(lock, partial)
                # Without a lock, only the target's name shows that it is not another program's.
                elif match["target"] == path.name[:100] and not lock.exists():
                    _remove(partial)


def _remove_unless_locked(lock: Path, partial: Path) -> None:
    from filelock import FileLock

    with suppress(OSError, NotImplementedError):
        with FileLock(lock, timeout=0):
            _remove(partial)
            _remove(lock)  # while it is held, so that a save that waits for it will notice
        if _WINDOWS:  # which cannot remove an open file
            _remove(lock)


def _copy_permissions(old: Path, new: Path) -> None:
    """Give the new file the old one's owner, group and mode. On Windows a file takes its folder's
    permissions. Some file systems have none at all."""
    if sys.platform != "win32":
        with suppress(OSError):
            status = old.stat()
            mode = stat.S_IMODE(status.st_mode) & 0o777
            with suppress(OSError):  # only root may give a file away
                os.chown(new, status.st_uid, -1)
            try:
                if new.stat().st_gid != status.st_gid:
                    os.chown(new, -1, status.st_gid)
                _copy_access_list(old, new)
            except OSError:  # the group's rights would go to other people
                mode &= ~0o070
            new.chmod(mode)


def _copy_access_list(old: Path, new: Path) -> None:
    """Give the new file the old one's access control list. With an access control list, the mode's
    group bits only limit what the list grants."""
    if sys.platform == "linux":
        name = "system.posix_acl_access"
        try:
            access_list = os.getxattr(old, name)
        except OSError:
            with suppress(OSError):  # the new file may have inherited one from its folder
                os.removexattr(new, name)
        else:
            os.setxattr(new, name, access_list)


def _rename_over(new: Path, path: Path) -> None:
    try:
        new.replace(path)
    except PermissionError:
        if not _WINDOWS or not os.access(path, os.W_OK):
            raise
        # Windows cannot replace an open file, but it can rename one that a model has open.
        aside = Path(_temporary_stem(path) + _PARTIAL)
        path.rename(aside)
        try:
            new.rename(path)
        except BaseException:
            aside.rename(path)
            raise
        _remove(aside)  # if that fails, a later save removes it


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


def check_version(found: object, newest: int, what: str) -> None:
    version = check_int(f"The version of this {what}", found, 1)
    require(
        version <= newest,
        f"This {what} is in format version {version}, which is newer than the {newest} that this "
        "release reads. Upgrade cflow-lab.",
    )
