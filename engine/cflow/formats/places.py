"""Working out what a model's name refers to: something on this computer, or on the hub."""

import difflib
import os
from contextlib import suppress
from pathlib import Path

from cflow.errors import CflowError
from cflow.formats.model_files import gguf_in_folder
from cflow.formats.shipped import shipped_path, shipped_specs
from cflow.host.files import PathLike, as_path
from cflow.hub.ids import HubId, is_address, parse_hub_id

_NEARLY_THE_SAME = 0.8  # by difflib's measure, in which 1 is equal


def locate(source: PathLike) -> Path | HubId:
    """A file, a Hugging Face folder or a hub id. A folder of one GGUF model gives that file."""
    if model := hub_id_of(source):
        return model
    path = as_path(source, "The model")
    if is_shipped(source):
        return shipped_path(str(source))
    try:
        if path.is_dir():
            return gguf_in_folder(path) or path
        if path.exists():
            return path
    except OSError as error:
        raise CflowError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    raise CflowError(
        f"The model {str(source)!r} is unknown: there is no such file or folder. "
        f"{_advice(source, path)}"
    )


def _advice(source: PathLike, path: Path) -> str:
    near = _near_path(path)
    guess = f"Did you mean {str(near)!r}? " if near else ""
    if parse_hub_id(source):
        return (
            f"{guess}The hub was not asked, since the name fits a folder on this computer. For "
            f"the hub's model of that name, write 'hf://{source}'."
        )
    names = shipped_specs() if isinstance(source, str) and source.isidentifier() else ()
    shipped = f"one of {', '.join(names)}" if names else "the name of a shipped checkpoint"
    return (
        f"{guess}Give a path, a hub id such as 'HuggingFaceTB/SmolLM2-135M-Instruct' or "
        f"'owner/name-GGUF:Q4_K_M', or {shipped}."
    )


def hub_id_of(source: PathLike) -> HubId | None:
    """The place on the hub that `source` names. It is None for a local path, even a mistyped one:
    the hub may have a stranger's model by that name.

    A name is local if its first part is a folder here, or nearly the name of one that holds the
    rest. An address, such as "hf://owner/name", is never local.
    """
    model = parse_hub_id(source)
    if model is None or is_address(str(source)):
        return model
    first, _, rest = str(source).partition("/")
    # Unlike pathlib, os.path does not raise on a name that this system cannot have.
    if os.path.isdir(first) or os.path.islink(first):  # noqa: PTH112, PTH114
        return None
    is_misspelt = any(os.path.exists(near / rest) for near in _near_names(Path(first)))  # noqa: PTH110
    return None if is_misspelt else model


def _near_path(path: Path) -> Path | None:
    """A path that exists, and whose every part is that of `path` or nearly so."""
    found = Path()
    for part in path.parts:
        found /= part
        if not os.path.exists(found):  # noqa: PTH110
            if not (near := _near_names(found)):
                return None
            found = near[0]
    return found


def _near_names(path: Path) -> list[Path]:
    """What lies in the folder of `path` under nearly its name, in any case. The best is first."""
    with suppress(OSError, ValueError):
        beside = {other.name.lower(): other for other in path.parent.iterdir()}
        close = difflib.get_close_matches(path.name.lower(), beside, cutoff=_NEARLY_THE_SAME)
        return [beside[name] for name in close]
    return []


def is_shipped(source: PathLike) -> bool:
    return isinstance(source, str) and source.isidentifier() and source in shipped_specs()


def model_name(place: Path | HubId) -> str:
    """The name of a model whose files do not give one: a Hugging Face folder or a config."""
    if isinstance(place, HubId):
        return place.repository
    if place.is_dir():
        return place.resolve().name
    return place.resolve().parent.name if place.stem == "config" else place.stem
