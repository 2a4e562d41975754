"""A model on the hub: whether the cache holds all of it, its spec, and its download."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from cflow.errors import CflowError, require
from cflow.formats.gguf import shards as gguf_shards
from cflow.formats.gguf.header import Header, StoredTensor, read_header
from cflow.formats.gguf.spec import spec_from_header
from cflow.formats.hf import model as huggingface
from cflow.formats.hf.model import CONFIG, shards_in_index
from cflow.formats.hf.tokenizer import has_tokenizer
from cflow.formats.model_files import TOKENIZER, files_in_repository, is_gguf
from cflow.host.files import cache_folder, malformed, read_json, replacing
from cflow.host.open_file import OpenFile
from cflow.hub import client as hub
from cflow.hub.ids import HubId
from cflow.model.spec import ModelSpec
from cflow.quants.formats import Floats

_TOKENIZER_CONFIG = "tokenizer_config.json"


class HubFiles:
    """The files that make up a model, of which the cache lacks some or all."""

    def __init__(self, model: HubId, listing: dict[str, int]) -> None:
        self.model = model
        self.listing = listing  # every file of the repository -> its bytes
        self.names = files_in_repository(model, listing)
        self.names += self._shards()

    def _shards(self) -> list[str]:
        """The files of safetensors that the model's index names, if it has an index."""
        index = PurePosixPath(self.names[0]).with_name(huggingface.INDEX)
        if str(index) not in self.names:
            return []
        with malformed(f"{self.model.repository}/{index}", "index"):
            named = shards_in_index(self.read(str(index), 0, self.listing[str(index)]))
            shards = [str(index.with_name(name)) for name in named]
        for shard in shards:
            require(
                shard in self.listing,
                f"{self.model.repository!r} lacks {shard!r}, a shard that its index names. "
                "Choose another copy of the model.",
            )
        return shards

    def missing_bytes(self) -> int:
        return sum(self.listing[name] for name in self.names if not self._cached(name))

    def read(self, name: str, offset: int, size_bytes: int) -> bytes:
        require(name in self.listing, f"{self.model.repository!r} has no file {name!r}.")
        size_bytes = max(0, min(size_bytes, self.listing[name] - offset))
        if path := self._cached(name):
            return OpenFile(path).read(offset, size_bytes).tobytes()
        return hub.read_range(self.model, name, offset, size_bytes)

    def gguf_header(self) -> Header:
        with malformed(f"{self.model.repository}/{self.names[0]}", "GGUF file"):
            headers = {n: read_header(partial(self.read, n), self.listing[n]) for n in self.names}
            return gguf_shards.join_shards(headers)

    def spec(self, *, to_run: bool = False) -> ModelSpec:
        """The model's spec. No weights are downloaded."""
        first = self.names[0]
        if not is_gguf(first):
            config = self._fetch([first]) / first
            return huggingface.read_spec(config, self.model.repository, to_run=to_run)
        header = self.gguf_header()
        with malformed(f"{self.model.repository}/{first}", "GGUF file"):
            return spec_from_header(header, gguf_shards.model_name(Path(first)), self._vector)

    def _vector(self, stored: StoredTensor) -> Floats:
        require(stored.type == "F32", f"{stored.name!r} is {stored.type}, not F32.")
        data = self.read(self.names[stored.shard], stored.offset, stored.size_bytes)
        return np.frombuffer(data, np.float32)

    def download(self) -> Path:
        """The model's folder or GGUF file in the cache."""
        self.spec(to_run=True)  # refuse what cannot be run before fetching its weights
        return _model_path(self._fetch(self.names), self.names)

    def _fetch(self, names: list[str]) -> Path:
        folder = hub.download_files(self.model, names)
        # With the repository's list of files at hand, we can tell offline that nothing is missing.
        with suppress(CflowError), replacing(_listing_path(self.model, folder)) as unfinished:
            unfinished.write_text(json.dumps(self.listing))
        return folder

    def _cached(self, name: str) -> Path | None:
        folder = hub.cached_folder(self.model)
        path = folder / name if folder else None
        is_current = path and path.is_file() and path.stat().st_size == self.listing[name]
        return path if is_current else None


def find_on_hub(model: HubId) -> Path | HubFiles:
    """The cached folder or GGUF file. Only if that may be incomplete is the hub asked.

    Without the hub, the cached weights will do: this serves those who want only their headers.
    """
    path, is_whole = _in_cache(model)
    if path and is_whole:
        return path
    try:
        listing = hub.list_files(model)
    except CflowError:
        if path and _has_weights(path):
            return path
        raise
    return HubFiles(model, listing)


def downloaded(model: HubId) -> Path:
    """The model's folder or GGUF file in the cache, after downloading whatever it lacks."""
    path, is_whole = _in_cache(model)
    if path and is_whole:
        return path
    try:
        return HubFiles(model, hub.list_files(model)).download()
    except CflowError as error:
        if not (path and _has_weights(path)):
            raise
        lacking = _lacking(model, path) if path.is_dir() else []  # a GGUF file has all it needs
        if not lacking:
            return path
        raise CflowError(
            f"{error}\nThe cache has the weights but not {', '.join(lacking)}, and the model may "
            f"behave differently without that. To use it as it is, give its folder: {path}"
        ) from error


def is_cached(model: HubId) -> bool:
    return _in_cache(model)[1]


def cached_config(model: HubId) -> Path | None:
    path = _in_cache(model)[0]
    return path / CONFIG if path and path.is_dir() else None


def _in_cache(model: HubId) -> tuple[Path | None, bool]:
    """The model's folder or GGUF file, and whether it is known to be all there."""
    folder = hub.cached_folder(model)
    if folder is None:
        return None, False
    present = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    listing = _recorded_listing(model, folder)
    try:
        names = files_in_repository(model, listing or present)
    except CflowError:
        return None, False
    if names[0] not in present:
        return None, False
    path = _model_path(folder, names)
    if path.is_dir():
        return path, _has_weights(path) and not _lacking(model, path)
    # A bare name means the repository's only model, and only its listing tells if this is that.
    is_chosen = bool(listing or model.tag) or is_gguf(model.path)
    return path, is_chosen and present.issuperset(names)


def _lacking(model: HubId, path: Path) -> list[str]:
    """The files that a model's cached folder lacks, and which its repository has or may have."""
    folder = path.parents[model.path.count("/")] if model.path else path
    if listing := _recorded_listing(model, folder):
        names = files_in_repository(model, listing)
    else:  # another program has filled the cache, and may have taken only what it needed
        usual = (PurePosixPath(model.path, name).as_posix() for name in _usual_files(path))
        names = [name for name in usual if not hub.is_known_absent(folder, name)]
    return [name for name in names if not (folder / name).is_file()]


def _usual_files(path: Path) -> list[str]:
    """The files that say how a model reads text, how it chats and where its replies end."""
    names = ["generation_config.json", TOKENIZER, _TOKENIZER_CONFIG]
    if not (path / TOKENIZER).exists():  # an older kind of tokenizer comes in several files
        names += ["added_tokens.json", "special_tokens_map.json"]
        names += [] if has_tokenizer(path) else ["tokenizer.model", "vocab.json", "merges.txt"]
    with suppress(CflowError):
        if "chat_template" in read_json(path / _TOKENIZER_CONFIG):
            return names
    return [*names, "chat_template.jinja"]


def _recorded_listing(model: HubId, folder: Path) -> dict[str, int]:
    """Every file of a cached folder's commit, or none if neither we nor the hub's client know."""
    with suppress(CflowError):
        return read_json(_listing_path(model, folder))
    return hub.cached_listing(folder)


def _model_path(folder: Path, names: list[str]) -> Path:
    first = folder / names[0]
    return first if is_gguf(first) else first.parent


def _has_weights(path: Path) -> bool:
    if path.is_dir():
        return huggingface.has_weights(path)
    return all(path.with_name(name).exists() for name in gguf_shards.shard_names(path.name))


def _listing_path(model: HubId, folder: Path) -> Path:
    """Where we keep a repository's list of files. A cached folder is named after its commit, whose
    list of files never changes."""
    return cache_folder() / "listings" / model.repository / f"{folder.name}.json"
