"""`load`, `load_spec` and `save`: working out what a name or a path refers to."""

import re
from pathlib import Path
from typing import Any

from cflow.errors import CflowError, check_callback, require
from cflow.formats import hub, huggingface
from cflow.formats.checkpoint import load_checkpoint, save_checkpoint
from cflow.formats.container import MAGIC, open_container, save_container
from cflow.formats.shipped import shipped_path, shipped_specs
from cflow.host.files import PathLike, as_path, read_bytes
from cflow.model.presets import preset
from cflow.model.spec import ModelSpec
from cflow.weights.model import Model, check_model
from cflow.weights.random import random_model
from cflow.weights.sources import Progress
from cflow.weights.tiles import Tile, check_tile

# The hub's own rule: each half starts and ends with a letter, a digit or "_", the name has at most
# 96 characters, and there is no "--", no ".." and no final ".git".
_HUB_ID = re.compile(r"(?!.*(--|\.\.|\.git$))\b[\w.-]{1,96}\b/\b[\w.-]{1,96}\b", re.ASCII)
_SUFFIXES = (*MAGIC, ".gguf", ".safetensors", ".json")


def load(
    source: PathLike, *, quant: str | None = None, head_quant: str | None = None, **changes: Any
) -> Model:
    """A shipped checkpoint's name, a hub id, a folder, or a .cflow, .vflow, .gguf or checkpoint.

    Without `quant` the weights stay as they are stored. `head_quant` gives the output head a format
    of its own. `dense_delay`, `expert_delay`, `routing` and `top_k` rewire the model, though it was
    not trained that way.
    """
    path = _local_path(source)
    if path is None:
        model = huggingface.load_folder(hub_folder(str(source)), str(source))
    elif path.is_dir():
        model = huggingface.load_folder(path, path.resolve().name)
    else:
        model = _load_file(path)
    model.source = str(source if path is None or _is_shipped(source) else path.absolute())
    return model.replace(quant=quant, head_quant=head_quant, **changes)


def load_spec(source: PathLike) -> ModelSpec:
    """The spec of anything that `load` takes, or of a config.json. No weights are downloaded."""
    path = _local_path(source)
    if path is None:
        folder = hub.cached_model(str(source)) or hub.download_model(str(source), ["config.json"])
        return huggingface.read_spec(folder / "config.json", str(source))
    if path.is_dir():
        return huggingface.read_spec(path / "config.json", path.resolve().name)
    if is_config(path):
        name = path.resolve().parent.name if path.stem == "config" else path.stem
        return huggingface.read_spec(path, name)
    return _load_file(path).spec


def is_hub_id(source: str) -> bool:
    """Whether `load` would look for `source` on the hub. A local path of that name comes first."""
    try:
        return _looks_like_hub_id(source) and _local_path(source) is None
    except CflowError:
        return False


def is_downloaded(repository: str) -> bool:
    """Whether `load` would need no network. That is so for anything that is not a hub id."""
    return not is_hub_id(repository) or _is_complete(hub.cached_model(repository))


def is_config(source: PathLike) -> bool:
    """A config describes a model, but has no weights."""
    return str(source).lower().endswith(".json")


def spec_named(source: PathLike, size: str | None, **changes: Any) -> ModelSpec:
    """As the command line names it: with a `size`, `source` is a preset."""
    return (
        preset(str(source), size=size, **changes) if size else load_spec(source).replace(**changes)
    )


def model_named(
    source: PathLike,
    size: str | None,
    quant: str | None,
    *,
    head_quant: str | None = None,
    **changes: Any,
) -> Model:
    """A preset with a `size`, or a config.json, gets random weights."""
    if size or is_config(source):
        model = random_model(spec_named(source, size, **changes), quant=quant or "q4_0")
        return model.replace(head_quant=head_quant)
    return load(source, quant=quant, head_quant=head_quant, **changes)


def save(
    model: Model, path: PathLike, *, tile: Tile = "stored", progress: Progress | None = None
) -> None:
    """Write a .cflow, a .vflow or a .safetensors checkpoint. It replaces `path` only when whole."""
    check_callback("progress", progress)
    check_model(model)
    target = as_path(path)
    if target.suffix.lower() == ".safetensors":
        require(tile == "stored", "A checkpoint has no tiles. Leave tile out, or save a .cflow.")
        save_checkpoint(model, target)
        return
    require(
        target.suffix.lower() in MAGIC,
        f"The name {target.name!r} must end in .cflow, .vflow or .safetensors.",
    )
    stored = isinstance(tile, str) and tile == "stored"
    save_container(
        model, target, model.weights.stored_tile if stored else check_tile(tile), progress
    )


def _local_path(source: PathLike) -> Path | None:
    """None means that `source` is a hub id."""
    path = as_path(source, "The model")
    if _is_shipped(source):
        return shipped_path(str(source))
    try:
        if path.exists():
            return path
    except OSError as error:
        raise CflowError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if _looks_like_hub_id(source):
        return None
    names = shipped_specs() if isinstance(source, str) and source.isidentifier() else ()
    shipped = f"one of {', '.join(names)}" if names else "the name of a shipped checkpoint"
    raise CflowError(
        f"The model {str(source)!r} is unknown: there is no such file or folder. Give a path, a "
        f"hub id such as 'HuggingFaceTB/SmolLM2-135M-Instruct', or {shipped}."
    )


def _is_shipped(source: PathLike) -> bool:
    return isinstance(source, str) and source.isidentifier() and source in shipped_specs()


def _looks_like_hub_id(source: PathLike) -> bool:
    return (
        isinstance(source, str)
        and _HUB_ID.fullmatch(source) is not None
        and not source.lower().endswith(_SUFFIXES)
    )


def _is_complete(folder: Path | None) -> bool:
    return bool(folder and huggingface.has_weights(folder) and (folder / "tokenizer.json").exists())


def hub_folder(repository: str) -> Path:
    """The cached folder of a model on the hub, after downloading whatever it lacks."""
    cached = hub.cached_model(repository)
    if cached and _is_complete(cached):
        return cached
    load_spec(repository)  # refuse an unknown architecture before fetching its weights
    try:
        # The weights come last, so that a download that was cut short never looks complete.
        hub.download_model(repository, huggingface.SMALL_FILE_PATTERNS)
        return hub.download_model(repository, huggingface.FILE_PATTERNS)
    except CflowError:
        if cached and huggingface.has_weights(cached):
            return cached
        raise


def _load_file(path: Path) -> Model:
    start = read_bytes(path, 64)
    suffix = path.suffix.lower()
    if start.startswith(tuple(MAGIC.values())) or suffix in MAGIC:
        return open_container(path).model
    if start.startswith(b"GGUF") or suffix == ".gguf":
        from cflow.formats.gguf_import import load_gguf

        return load_gguf(path)
    if suffix == ".safetensors":
        return load_checkpoint(path)
    if suffix == ".json":
        raise CflowError(
            f"{path} is only a part of a model. Give its folder, or, for a config alone, use "
            "cflow.load_spec and cflow.random_model."
        )
    raise CflowError(f"{path} is not a model: it is no .cflow, .vflow, .gguf or checkpoint.")
