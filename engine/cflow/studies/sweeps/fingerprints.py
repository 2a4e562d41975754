"""Fingerprints of all that a sweep reads, so that it notices when any of it changes."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cflow.analysis.fit_source import headers_of
from cflow.errors import CflowError, require
from cflow.formats.description import describe
from cflow.formats.gguf.shards import shard_names
from cflow.formats.hf.model import INDEX, SMALL_FILE_PATTERNS
from cflow.formats.hub_model import downloaded
from cflow.formats.places import locate
from cflow.host.files import PathLike, as_path
from cflow.host.machine import machine
from cflow.hub.ids import HubId
from cflow.model.nodes import Tensor
from cflow.model.spec import ModelSpec
from cflow.studies.sweeps.grid import Base, InMemory
from cflow.text.corpus import read_documents
from cflow.training.sampled import SAMPLED, sampled_corpus
from cflow.weights.random import RandomSource
from cflow.weights.sources import Quantised, Source, row_chunks

THE_MODEL, THE_TEXT = "the model", "the text"
_NAMING_KEYS = ("preset", "machine", "corpus", "validation")  # settings that may name a file
_UNREADABLE = ""  # the fingerprint of what cannot be read
Points = Sequence[Mapping[str, Any]]


def hash_of(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def fingerprints(base: Base, points: Points, measure: str) -> dict[str, str]:
    """A hash of what each input holds now: the base if it is a name or a path, and all that the
    points name."""
    of_model = _headers if measure in ("fit", "training") else _model_files
    readers: dict[str, Callable[[Any], Any]] = {
        "preset": of_model,
        "machine": lambda name: dataclasses.asdict(machine(name)),
        "corpus": _corpus,
        "validation": _corpus,
    }
    named = {name: readers[key] for key, name in _names(points)}
    found = {name: _fingerprint(read, name) for name, read in named.items()}
    if not isinstance(base, InMemory) and "preset" not in points[0]:
        found[THE_MODEL] = _fingerprint(of_model, base)
    return found


def fingerprint_in_memory(base: InMemory) -> str:
    """A hash of the base itself, since a Model's file may have been replaced after loading."""
    if isinstance(base, ModelSpec):
        return hash_of(base.to_json())
    tensors = base.trained_graph.tensors | base.spec.graph.tensors  # with skipped layers'
    digest = hashlib.sha256()
    for part in _weights(base.weights.source, list(tensors.values())):
        digest.update(part)
    return hash_of([describe(base), digest.hexdigest()])


def used_by(inputs: dict[str, str], points: Points) -> dict[str, str]:
    used = {THE_MODEL, THE_TEXT, *(name for _, name in _names(points))}
    return {name: fingerprint for name, fingerprint in inputs.items() if name in used}


def require_unchanged(before: dict[str, str], now: dict[str, str], when: str) -> None:
    for name, fingerprint in now.items():
        if before.get(name, fingerprint) == fingerprint:
            continue
        require(
            fingerprint != _UNREADABLE,
            f"The sweep can no longer read {name}, and so cannot tell whether it has changed "
            f"{when}. Check the path or the network. load_sweep reads the saved rows without it.",
        )
        raise CflowError(
            f"The contents of {name} have changed {when}, so the rows would mix old and new. "
            "Start the sweep again with another file as out."
        )


def _names(points: Points) -> Iterator[tuple[str, str]]:
    pairs = ((key, point.get(key)) for point in points for key in _NAMING_KEYS)
    return ((key, name) for key, name in pairs if isinstance(name, str))


def _fingerprint(read: Callable[[Any], Any], source: PathLike) -> str:
    try:
        return hash_of(read(source))
    except (CflowError, OSError):  # the point that needs it will say what is wrong
        return _UNREADABLE


def _headers(source: PathLike) -> Any:
    """A model's headers, for a measure that reads no weights and so must not download them."""
    headers = headers_of(source)
    if headers is None:
        return _model_files(source)
    return [headers.settings, [dataclasses.astuple(t) for t in headers.tensors.values()]]


def _model_files(source: PathLike) -> list[str]:
    place = locate(source)
    path = downloaded(place) if isinstance(place, HubId) else place
    paths: Iterable[Path] = map(path.with_name, shard_names(path.name))
    if path.is_dir():
        patterns = [*SMALL_FILE_PATTERNS, INDEX, "*.safetensors"]
        paths = sorted({file for pattern in patterns for file in path.glob(pattern)})
    return [_hash_file(file) for file in paths]


def _corpus(source: str) -> Any:
    path = sampled_corpus() if source == SAMPLED else as_path(source)
    if path.is_file():
        return _hash_file(path)
    return read_documents(source)  # a bundled text, or one from the hub


def _weights(source: Source, tensors: list[Tensor]) -> Iterator[bytes]:
    """Every weight. Rounded and random ones follow from less, so they need not be made."""
    if isinstance(source, RandomSource):
        yield f"seed {source.seed}".encode()
        return
    yield " ".join(source.quant_of(t) for t in tensors if t.kind == "matrix").encode()
    if isinstance(source, Quantised):
        yield from _weights(source.source, tensors)
        return
    for tensor in tensors:
        for expert in tensor.copies:
            whole = [slice(0, tensor.shape[0])]
            for rows in row_chunks(tensor) if tensor.kind == "matrix" else whole:
                values = source.read(tensor, expert, rows)
                yield (values if isinstance(values, np.ndarray) else values.to_bytes()).tobytes()


def _hash_file(path: Path) -> str:
    """A hash of a file, which is read again only if it has been written to. The ctime reveals a
    writer that puts the old mtime back."""
    status = path.stat()
    stamp = status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
    return _hash_once(path.resolve(), stamp)


@functools.cache
def _hash_once(path: Path, _stamp: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
