"""`load` and `load_spec`, for every kind of source and of file."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from cflow.errors import CflowError
from cflow.formats.checkpoint import load_checkpoint
from cflow.formats.container import MAGIC, open_container
from cflow.formats.gguf.model import load_gguf
from cflow.formats.hf import model as huggingface
from cflow.formats.hub_model import HubFiles, cached_config, downloaded, find_on_hub, is_cached
from cflow.formats.places import hub_id_of, is_shipped, locate, model_name
from cflow.host.files import PathLike, read_bytes
from cflow.hub.ids import HubId
from cflow.model.presets import preset
from cflow.model.spec import ModelSpec
from cflow.weights.model import Model
from cflow.weights.random import random_model


def load(
    source: PathLike,
    *,
    quant: str | None = None,
    head_quant: str | None = None,
    expert_quant: str | None = None,
    **changes: Any,
) -> Model:
    """Load a model from a shipped checkpoint's name, a hub id, a folder or a file: a .cflow, a
    .vflow, a .gguf or a checkpoint.

    A hub id is "owner/name", "owner/name-GGUF:Q4_K_M", "owner/name/file.gguf" or a page's address.
    `quant` is a format such as "q8_0", or a GGUF mix such as "Q4_K_M". Without it the weights stay
    as they are stored. `head_quant` and `expert_quant` give the output head and the routed experts
    formats of their own. Further keywords, such as `top_k` or `cache_bias`, rewire the model as
    `Model.replace` does, though it was not trained that way.
    """
    place = locate(source)
    path = downloaded(place) if isinstance(place, HubId) else place
    model = huggingface.load_folder(path, model_name(place)) if path.is_dir() else _load_file(path)
    is_name = isinstance(place, HubId) or is_shipped(source)
    model.source = str(source if is_name else path.absolute())
    return model.replace(quant=quant, head_quant=head_quant, expert_quant=expert_quant, **changes)


def load_spec(source: PathLike) -> ModelSpec:
    """The spec of anything that `load` takes, or of a config.json. No weights are downloaded."""
    place = locate(source)
    found = cached_config(place) or find_on_hub(place) if isinstance(place, HubId) else place
    if isinstance(found, HubFiles):
        return found.spec()
    path = found / huggingface.CONFIG if found.is_dir() else found
    if is_config(path):
        return huggingface.read_spec(path, model_name(place))
    return _load_file(path).spec


def is_hub_id(source: str) -> bool:
    """Whether `load` would look for `source` on the hub. A local path of that name comes first."""
    return hub_id_of(source) is not None


def shortest_name(source: str) -> str:
    """The hub id in a page's address, if that means the same model. Any other name is kept."""
    short = source.removeprefix("https://huggingface.co/")
    return short if hub_id_of(short) == hub_id_of(source) else source


def is_downloaded(source: str) -> bool:
    """Whether `load` would need no network. That is so for anything that is not a hub id."""
    model = hub_id_of(source)
    return model is None or is_cached(model)


def is_hub_model_or_gguf(source: str) -> bool:
    """Whether `source` is a hub id or a GGUF file. It needs no network, and raises nothing."""
    with suppress(CflowError):
        place = locate(source)
        return isinstance(place, HubId) or (place.is_file() and read_bytes(place, 4) == b"GGUF")
    return False


def is_config(source: PathLike) -> bool:
    """Whether `source` is a config, which describes a model, but has no weights."""
    return str(source).lower().endswith(".json") and hub_id_of(source) is None


def spec_named(source: PathLike, size: str | None, **changes: Any) -> ModelSpec:
    """A spec as the command line names it: with a `size`, `source` is a preset."""
    return (
        preset(str(source), size=size, **changes) if size else load_spec(source).replace(**changes)
    )


def model_named(
    source: PathLike,
    size: str | None,
    quant: str | None,
    *,
    head_quant: str | None = None,
    expert_quant: str | None = None,
    **changes: Any,
) -> Model:
    """A model as the command line names it. A preset with a `size`, or a config.json, gets random
    weights."""
    if size or is_config(source):
        model = random_model(spec_named(source, size, **changes), quant=quant or "q4_0")
        return model.replace(head_quant=head_quant, expert_quant=expert_quant)
    return load(source, quant=quant, head_quant=head_quant, expert_quant=expert_quant, **changes)


def _load_file(path: Path) -> Model:
    start = read_bytes(path, 64)
    suffix = path.suffix.lower()
    if start.startswith(tuple(MAGIC.values())) or suffix in MAGIC:
        return open_container(path).model
    if start.startswith(b"GGUF") or suffix == ".gguf":
        return load_gguf(path)
    if suffix == ".safetensors":
        return load_checkpoint(path)
    if suffix == ".json":
        raise CflowError(
            f"{path} is only a part of a model. Give its folder, or, for a config alone, use "
            "cflow.load_spec and cflow.random_model."
        )
    raise CflowError(f"{path} is not a model: it is no .cflow, .vflow, .gguf or checkpoint.")
