"""`save`, which never replaces the weights that it reads, or those of another program."""

from contextlib import suppress
from pathlib import Path

from cflow.errors import CflowError, check_callback, require
from cflow.formats.checkpoint import is_checkpoint, save_checkpoint
from cflow.formats.container import MAGIC, save_container
from cflow.host.files import PathLike, as_path, check_writable, read_bytes
from cflow.weights.model import Model, check_model
from cflow.weights.sources import Progress
from cflow.weights.tiles import Tile, check_tile


def save(
    model: Model, path: PathLike, *, tile: Tile = "stored", progress: Progress | None = None
) -> None:
    """Write a .cflow, a .vflow or a .safetensors checkpoint. It replaces `path` only when whole."""
    check_callback("progress", progress)
    check_model(model)
    target = as_path(path)
    check_target(model, target)
    is_stored = isinstance(tile, str) and tile == "stored"
    if target.suffix.lower() == ".safetensors":
        require(is_stored, "A checkpoint has no tiles. Leave tile out, or save a .cflow.")
        save_checkpoint(model, target)
    else:
        chosen = model.layout().tile if is_stored else check_tile(tile)
        save_container(model, target, chosen, progress)


def check_target(model: Model | None, path: PathLike) -> None:
    """Raise if `save` would refuse this place. Call it before long work whose result goes there."""
    target = as_path(path)
    require(
        target.suffix.lower() in (*MAGIC, ".safetensors"),
        f"The name {target.name!r} must end in .cflow, .vflow or .safetensors.",
    )
    check_writable(target)
    require(
        not (model and any(file.is_at(target) for file in model.weights.source.own_files())),
        f"{target} holds the weights that this model is made from, and saving would replace them. "
        "Choose another name.",
    )
    if target.is_file() and target.stat().st_size:
        require(
            _is_ours(target),
            f"{target} was not written by cflow-lab, and saving would replace it. Choose another "
            "name, or delete that file first.",
        )
    else:
        require(
            target.name != "model.safetensors" or not target.with_name("config.json").exists(),
            f"{target} would be taken for the weights that the config.json beside it describes. "
            "Choose another name.",
        )


def _is_ours(path: Path) -> bool:
    with suppress(CflowError):
        return read_bytes(path, 8) in MAGIC.values() or is_checkpoint(path)
    return False
