"""`save`, which never replaces the weights that it reads, or those of another program."""

from contextlib import suppress
from pathlib import Path

from cflow.errors import CflowError, check_callback, check_choice, require
from cflow.formats.checkpoint import is_checkpoint, save_checkpoint
from cflow.formats.container import MAGIC, save_container
from cflow.formats.gguf.header import GGUF_MARK
from cflow.host.files import PathLike, as_path, check_writable, read_bytes
from cflow.weights.model import Model, check_model
from cflow.weights.sources import Progress
from cflow.weights.tiles import Tile, check_tile


def save(
    model: Model,
    path: PathLike,
    *,
    tile: Tile = "stored",
    exact_tokens: bool = True,
    progress: Progress | None = None,
) -> None:
    """Write a .cflow, a .vflow, a .safetensors checkpoint or a .gguf for llama.cpp. It replaces
    `path` only when whole.

    A model that GGUF cannot express is refused. `exact_tokens=False` accepts the nearest tokenizer
    that llama.cpp has, and the loss of rules for generating. A warning then says what differs.
    """
    check_choice("exact_tokens", exact_tokens, (True, False))
    check_callback("progress", progress)
    check_model(model)
    target = as_path(path)
    check_target(model, target)
    is_stored = isinstance(tile, str) and tile == "stored"
    if target.suffix.lower() == ".safetensors":
        require(is_stored, "A checkpoint has no tiles. Leave tile out, or save a .cflow.")
        save_checkpoint(model, target)
    elif target.suffix.lower() == ".gguf":
        from cflow.formats.gguf.export import export_gguf  # the gguf package is slow to import
        from cflow.formats.gguf.export_tokenizer import text_settings

        require(is_stored, "A GGUF file has no tiles. Leave tile out, or save a .cflow.")
        export_gguf(model, target, text_settings(model, exact_tokens=exact_tokens), progress)
    else:
        chosen = model.layout().tile if is_stored else check_tile(tile)
        save_container(model, target, chosen, progress)


def check_target(model: Model | None, path: PathLike) -> None:
    """Raise if `save` would refuse this place. Call it before long work whose result goes there."""
    target = as_path(path)
    require(
        target.suffix.lower() in (*MAGIC, ".safetensors", ".gguf"),
        f"The name {target.name!r} must end in .cflow, .vflow, .safetensors or .gguf.",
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
        start = read_bytes(path, 128)
        if start.startswith(b"GGUF"):
            return GGUF_MARK.encode() in start
        return start[:8] in MAGIC.values() or is_checkpoint(path)
    return False
