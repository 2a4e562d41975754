"""A model that llama-gguf-split has cut into files, such as name-00001-of-00003.gguf.

Each shard is a GGUF file with some of the tensors. Only the first has the model's settings.
"""

import dataclasses
import re
from pathlib import Path

from cflow.errors import require
from cflow.formats.gguf.header import Header, read_header
from cflow.host.files import malformed
from cflow.host.open_file import OpenFile

_SHARD = re.compile(r"(?P<model>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I)


def shard_names(name: str) -> list[str]:
    """All the files of a model, in order, from the name of any one. It may have folders in it."""
    shard = _SHARD.fullmatch(name)
    if not shard or not 1 <= int(shard["number"]) <= int(shard["count"]):
        return [name]
    numbers = range(1, int(shard["count"]) + 1)
    return [f"{shard['model']}-{n:05}-of-{shard['count']}{shard['suffix']}" for n in numbers]


def model_name(path: Path) -> str:
    shard = _SHARD.fullmatch(path.name)
    return shard["model"] if shard else path.stem


def join_shards(headers: dict[str, Header]) -> Header:
    """One header for the whole model, from those of its files, by their names and in order."""
    first = next(iter(headers.values()))
    tensors = {}
    for shard, (name, header) in enumerate(headers.items()):
        # A file that was merged again keeps these keys, with a count of 0.
        count = header.settings.get("split.count") or 1
        number = header.settings.get("split.no", 0)
        require(
            (number, count) == (shard, len(headers)),
            f"{name} says that it is shard {number + 1} of {count}, but its name does not. Give "
            "the files their original names back, such as name-00001-of-00003.gguf.",
        )
        for key, tensor in header.tensors.items():
            require(key not in tensors, f"{name} repeats {key!r}: the shards are of two models.")
            tensors[key] = dataclasses.replace(tensor, shard=shard)
    expected = first.settings.get("split.tensors.count", len(tensors))
    require(
        len(headers) == 1 or len(tensors) == expected,
        f"The shards hold {len(tensors)} tensors, not {expected}: they are not all of one model.",
    )
    return Header(first.settings, tensors)


def open_shards(path: Path) -> tuple[list[OpenFile], Header]:
    """The open files of the model that `path` is all or a part of, and their joint header."""
    paths = [path.with_name(name) for name in shard_names(path.name)]
    missing = [shard.name for shard in paths if not shard.exists()]
    require(
        len(paths) == 1 or not missing,
        f"{path} is one of {len(paths)} shards, and its folder lacks {', '.join(missing)}. "
        "Download every shard into that folder.",
    )
    files, headers = zip(*map(_open, paths), strict=True)
    with malformed(path, "GGUF file"):
        return list(files), join_shards({p.name: h for p, h in zip(paths, headers, strict=True)})


def _open(path: Path) -> tuple[OpenFile, Header]:
    file = OpenFile(path)
    file.take_fingerprint()
    with malformed(path, "GGUF file"):
        return file, read_header(lambda *extent: file.read(*extent).tobytes(), file.size_bytes)
