"""What can be known of a model without its weights, whether or not we can run its family."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from cflow.errors import CflowError, require
from cflow.formats.gguf import shards as gguf_shards
from cflow.formats.gguf.header import Header, StoredTensor
from cflow.formats.gguf.tokenizer import RULE_KEYS
from cflow.formats.hf.model import CONFIG, INDEX, WEIGHTS, shards_in_index
from cflow.formats.hub_model import HubFiles, find_on_hub
from cflow.formats.model_files import is_gguf
from cflow.formats.places import locate, model_name
from cflow.formats.tensor_files import MAX_JSON_BYTES, read_safetensors_header
from cflow.host.files import PathLike, malformed, read_bytes, read_json
from cflow.host.open_file import OpenFile
from cflow.hub.ids import HubId

_GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class Headers(Header):
    """What a model's files say of it, in either format.

    `settings` is a GGUF file's settings, or config.json. `tensors` has the names, shapes and types
    of the files, such as "Q4_K" or "BF16". It is empty where there is only a config.
    """

    format: Literal["gguf", "safetensors"]
    name: str
    generation_config: bytes | None = None  # that file, if the model has one


def read_headers(source: PathLike) -> Headers:
    """The headers of a hub id, a folder, a config.json or a GGUF file. From the hub, it fetches
    only ranges."""
    place = locate(source)
    found = find_on_hub(place) if isinstance(place, HubId) else place
    if isinstance(found, HubFiles):
        return _on_hub(found)
    if found.is_dir():
        return _in_folder(found, model_name(place))
    if found.suffix.lower() == ".json":
        return Headers(read_json(found), {}, "safetensors", model_name(found))
    require(
        is_gguf(found) or read_bytes(found, 64).startswith(b"GGUF"),
        f"{found} is no GGUF file and no config.json. For a .safetensors file, give its folder.",
    )
    header = gguf_shards.open_shards(found)[1]
    return Headers(header.settings, header.tensors, "gguf", gguf_shards.model_name(found))


def generation_settings(headers: Headers) -> dict[str, Any]:
    """The settings from which `load` would take the model's rules for generating."""
    given = headers.settings
    if headers.format == "gguf":
        return {rule: given.get(key) for rule, key in RULE_KEYS.items()}
    if headers.generation_config is None:  # older models keep the same keys in config.json
        return (given.get("text_config") or {}) | given
    with malformed(_GENERATION_CONFIG, "JSON file"):
        return dict(json.loads(headers.generation_config))


def _on_hub(files: HubFiles) -> Headers:
    first = PurePosixPath(files.names[0])
    if is_gguf(first.name):
        header = files.gguf_header()
        return Headers(header.settings, header.tensors, "gguf", gguf_shards.model_name(Path(first)))

    def read(name: str, offset: int, size_bytes: int) -> bytes:
        return files.read(str(first.with_name(name)), offset, size_bytes)

    paths = map(PurePosixPath, files.listing)
    sizes = {path.name: files.listing[str(path)] for path in paths if path.parent == first.parent}
    with malformed(files.model.repository, "model"):
        config = dict(json.loads(read(CONFIG, 0, MAX_JSON_BYTES)))
        return _of_safetensors(files.model.repository, config, sizes, read)


def _in_folder(folder: Path, name: str) -> Headers:
    def read(name: str, offset: int, size_bytes: int) -> bytes:
        return OpenFile(folder / name).read(offset, size_bytes).tobytes()

    config = read_json(folder / CONFIG)
    sizes = {path.name: path.stat().st_size for path in folder.glob("*") if path.is_file()}
    with malformed(folder, "model folder"):
        return _of_safetensors(name, config, sizes, read)


def _of_safetensors(
    name: str, config: dict[str, Any], sizes: dict[str, int], read: Callable[[str, int, int], bytes]
) -> Headers:
    generation = None
    if _GENERATION_CONFIG in sizes:
        with suppress(CflowError):  # no size depends on this file, and `load` says what is wrong
            generation = read(_GENERATION_CONFIG, 0, sizes[_GENERATION_CONFIG])
    return Headers(config, _tensors(sizes, read), "safetensors", name, generation)


def _tensors(
    sizes: dict[str, int], read: Callable[[str, int, int], bytes]
) -> dict[str, StoredTensor]:
    """The tensors in a model's safetensors files."""
    shards = [WEIGHTS] if WEIGHTS in sizes else []
    if not shards and INDEX in sizes:
        shards = shards_in_index(read(INDEX, 0, sizes[INDEX]))
    tensors: dict[str, StoredTensor] = {}
    for shard, file in enumerate(shards):
        require(file in sizes, f"The shard {file} is missing. Download the model again.")
        tensors |= read_safetensors_header(file, partial(read, file), sizes[file], shard).tensors
    return tensors
