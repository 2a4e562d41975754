"""Fingerprints of the files that a sweep reads, so that it notices when one is replaced."""

import functools
import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cflow.errors import CflowError, require
from cflow.formats.shipped import shipped_specs
from cflow.weights.model import Model

THE_MODEL, THE_TEXT = "the model", "the text"
_FILE_KEYS = ("preset", "machine", "corpus", "validation")  # settings that may name a file
_MODEL_SUFFIXES = (".json", ".safetensors")  # of the files in a model's folder
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 20


def fingerprints(base: object, points: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """For "the model", and for each file that a point names, a hash of what it holds now."""
    named = (point.get(key) for point in points for key in _FILE_KEYS)
    sources: dict[str, object] = {name: name for name in named if isinstance(name, str)}
    files = {name: _files_of(source) for name, source in (sources | {THE_MODEL: base}).items()}
    hashes = {name: "".join(map(_hash, paths)) for name, paths in files.items() if paths}
    return hashes | {THE_MODEL: _hash_weights(base)} if isinstance(base, Model) else hashes


def used_by(inputs: dict[str, str], points: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    named = [THE_MODEL, THE_TEXT, *(point.get(key) for point in points for key in _FILE_KEYS)]
    return {name: fingerprint for name, fingerprint in inputs.items() if name in named}


def require_unchanged(before: dict[str, str], now: dict[str, str], when: str) -> None:
    for name, fingerprint in now.items():
        require(
            before.get(name, fingerprint) == fingerprint,
            f"The contents of {name} have changed {when}, so the rows would mix old and new. "
            "Start the sweep again with another file as out.",
        )


def _files_of(source: object) -> list[Path]:
    """A spec, a preset, a shipped checkpoint and a hub id have no file that a user replaces."""
    if not isinstance(source, str | os.PathLike) or not source or source in shipped_specs():
        return []
    try:
        path = Path(source).expanduser()
        if path.is_dir():
            return sorted(file for file in path.iterdir() if file.suffix in _MODEL_SUFFIXES)
        return [path] if path.is_file() else []
    except (OSError, RuntimeError):  # the point that needs it will say what is wrong
        return []


def _hash_weights(model: Model) -> str:
    """Of each tensor's first row. A Model's file may have been replaced since it was loaded."""
    digest = hashlib.sha256()
    for tensor in model.spec.graph.tensors.values():
        row = model.weights.source.read(tensor, tensor.copies[0], slice(0, 1))
        digest.update((row if isinstance(row, np.ndarray) else row.to_bytes()).tobytes())
    return digest.hexdigest()[:16]


def _hash(path: Path) -> str:
    try:
        status = path.stat()
        return _hash_once(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ino)
    except OSError as error:
        raise CflowError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


@functools.lru_cache
def _hash_once(path: Path, size_bytes: int, *_version: int) -> str:
    """Of all the file up to 64 MiB. Of a larger one, 64 evenly spaced parts, with both ends."""
    last = max(size_bytes - _SAMPLE_BYTES, 0)
    step = max(-(-last // (_SAMPLES - 1)), _SAMPLE_BYTES)
    digest = hashlib.sha256(str(size_bytes).encode())
    with path.open("rb") as file:
        for offset in (*range(0, last, step), last):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
