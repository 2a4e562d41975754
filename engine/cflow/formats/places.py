"""Working out what a model's name refers to: something on this computer, or on the hub."""

import os
from pathlib import Path

from cflow.errors import CflowError
from cflow.formats.hub_id import HubId, parse_hub_id
from cflow.formats.model_files import gguf_in_folder
from cflow.formats.shipped import shipped_path, shipped_specs
from cflow.host.files import PathLike, as_path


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
    names = shipped_specs() if isinstance(source, str) and source.isidentifier() else ()
    shipped = f"one of {', '.join(names)}" if names else "the name of a shipped checkpoint"
    raise CflowError(
        f"The model {str(source)!r} is unknown: there is no such file or folder. Give a path, a "
        "hub id such as 'HuggingFaceTB/SmolLM2-135M-Instruct' or 'owner/name-GGUF:Q4_K_M', or "
        f"{shipped}."
    )


def hub_id_of(source: PathLike) -> HubId | None:
    """None for a local path, even a mistyped one: runs/first/modle.gguf, if runs/first exists."""
    model = parse_hub_id(source)
    # Unlike pathlib, os.path does not raise on a name that this system cannot have.
    if model is None or os.path.exists(source):  # noqa: PTH110
        return None
    in_folder = str(source).startswith(f"{model.repository}/")
    return None if in_folder and os.path.isdir(model.repository) else model  # noqa: PTH112


def is_shipped(source: PathLike) -> bool:
    return isinstance(source, str) and source.isidentifier() and source in shipped_specs()


def model_name(place: Path | HubId) -> str:
    """The name of a model whose files do not give one: a Hugging Face folder or a config."""
    if isinstance(place, HubId):
        return place.repository
    if place.is_dir():
        return place.resolve().name
    return place.resolve().parent.name if place.stem == "config" else place.stem
