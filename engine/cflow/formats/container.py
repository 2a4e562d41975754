"""The .cflow and .vflow files. docs/formats.md is their specification."""

import json
import os
import shutil
import struct
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from cflow.errors import CflowError, check_choice, check_int, require
from cflow.formats.description import VERSION, check_version, describe, interpret, version_needed
from cflow.host.files import cache_folder, malformed, read_bytes, replacing
from cflow.host.memory import LINE_BYTES, PAGE_BYTES
from cflow.host.open_file import SMALL_FILE_BYTES, OpenFile, Span
from cflow.model.graph import Graph
from cflow.model.nodes import Experts
from cflow.quants.formats import QUANTS
from cflow.weights.fusion import Fused, fused_tensors
from cflow.weights.layout import Bank, Entry, Layout, can_mix, stage_major
from cflow.weights.model import Model
from cflow.weights.sources import Backing, Packed, Progress, pack_entry, quant_for, warn_of_rounding
from cflow.weights.tiles import ROW_MAJOR, Tile, check_tile

MAGIC = {".cflow": b"\x89CFLOW\r\n", ".vflow": b"\x89VFLOW\r\n"}
GROUP_LAYERS = 4  # in a vertical group of a .vflow
VERIFY_ON_LOAD_BYTES = SMALL_FILE_BYTES
_PREAMBLE = struct.Struct("<8sIIQQ")  # magic, version, header's CRC-32, data bytes, header bytes
_CHECKSUM_BYTES = 4 << 20
_MAX_HEADER_BYTES = 256 << 20


@dataclass(frozen=True)
class Container:
    kind: str  # its proper suffix
    version: int
    model: Model
    packed: Packed
    checksums: list[int]  # of the data, 4 MiB at a time


def save_container(model: Model, path: Path, tile: Tile, progress: Progress | None = None) -> None:
    kind = path.suffix.lower()
    with replacing(path) as partial, partial.open("wb") as file:
        _write(model, file, kind, tile, partial.parent, progress)


def spill(model: Model, tile: Tile, progress: Progress | None = None) -> Packed:
    """The model's weights in a file: its own, or a temporary one that goes when they do."""
    weights = model.weights
    for copy in (weights.source, weights.spilled):
        if isinstance(copy, Packed) and copy.backing and copy.serves(model.spec.graph, tile):
            return copy
    folder = cache_folder()  # the system's temporary folder is often in RAM
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            _write(model, file, ".cflow", tile, folder, progress)
            os.fsync(file.fileno())
            weights.spilled = _open(OpenFile(folder, os.dup(file.fileno()))).packed
    except OSError as error:
        raise CflowError(
            f"Cannot write the model to {folder}: {error.strerror}. Set CFLOW_CACHE to a folder "
            "with room, or use cflow.save and load that file."
        ) from error
    return weights.spilled


def _write(
    model: Model, file: BinaryIO, kind: str, tile: Tile, folder: Path, progress: Progress | None
) -> None:
    graph, source = model.spec.graph, model.weights.source
    order = stage_major(graph, GROUP_LAYERS) if kind == ".vflow" else None
    layout = Layout.of(graph, source.quant_of, tile, order)
    free = shutil.disk_usage(folder).free
    require(
        layout.size_bytes < free,
        f"The model takes {layout.size_bytes / 1e9:,.2f} GB, and the disk that holds {folder} has "
        f"only {free / 1e9:,.2f} GB free. Free some space or choose another place.",
    )
    warn_of_rounding(source, layout)
    file.write(bytes(PAGE_BYTES))
    checksums: list[int] = []
    position = 0
    for piece in _data(model, layout):
        file.write(piece)
        while piece:
            if position % _CHECKSUM_BYTES == 0:
                checksums.append(0)
            room = _CHECKSUM_BYTES - position % _CHECKSUM_BYTES
            checksums[-1] = zlib.crc32(piece[:room], checksums[-1])
            position = position + len(piece[:room])
            piece = piece[room:]
        if progress:
            progress(position, layout.size_bytes)
    entries, banks = layout.entries.items(), layout.banks.items()
    header = describe(model) | {
        "tile": tile,
        "tensors": {
            name: {"quant": e.part_quants or e.quant, "offset": e.offset} for name, e in entries
        },
        "banks": {
            n: {"record_bytes": b.record_bytes, "offsets": list(b.offsets)} for n, b in banks
        },
        "checksums": checksums,
    }
    text = json.dumps(header, separators=(",", ":")).encode()
    file.write(text)
    file.seek(0)
    mixed = any(entry.part_quants for entry in layout.entries.values())
    version = max(version_needed(model, layout.quants), 2 if mixed else 1)
    file.write(_PREAMBLE.pack(MAGIC[kind], version, zlib.crc32(text), layout.size_bytes, len(text)))
    file.flush()


def _data(model: Model, layout: Layout) -> Iterator[memoryview]:
    """The data section from front to back, with only one tensor in memory at a time."""
    position = 0
    for entry, expert, offset in sorted(layout.pieces(), key=lambda piece: piece[2]):
        padded = np.zeros(offset - position + entry.size_bytes, np.uint8)
        pack_entry(model.weights.source, entry, expert, layout.tile, padded[offset - position :])
        position += len(padded)
        yield padded.data
    yield memoryview(bytes(layout.size_bytes - position))


def open_container(
    path: Path, *, verify: bool | None = None, progress: Progress | None = None
) -> Container:
    """Map the file. By default its checksums are verified only if it is small."""
    read_bytes(path, 64)
    file = OpenFile(path)
    container = _open(file)
    if len(container.packed.data) <= VERIFY_ON_LOAD_BYTES if verify is None else verify:
        _verify(file, container, progress)
    return container


def _open(file: OpenFile) -> Container:
    path, file_bytes = file.path, file.size_bytes
    preamble = file.read(0, min(PAGE_BYTES, file_bytes)).tobytes()
    with malformed(path, "model file"):
        kind = next((kind for kind, magic in MAGIC.items() if preamble.startswith(magic)), "")
        require(kind or len(preamble) < 8, "This is not a .cflow or .vflow file.")
        require(len(preamble) == PAGE_BYTES, "The file is truncated. Get a fresh copy.")
        _, version, checksum, data_bytes, header_bytes = _PREAMBLE.unpack_from(preamble)
        check_version(version, VERSION, "file")
        expected = PAGE_BYTES + data_bytes + header_bytes
        require(
            file_bytes == expected and header_bytes <= _MAX_HEADER_BYTES,
            f"The file is truncated or corrupt: it has {file_bytes:,} bytes, but its header "
            f"describes {expected:,}. Get a fresh copy.",
        )
        text = file.read(PAGE_BYTES + data_bytes, header_bytes).tobytes()
        require(
            zlib.crc32(text) == checksum and not any(preamble[_PREAMBLE.size :]),
            "The header is corrupt: its checksum is wrong. Get a fresh copy.",
        )
        header = json.loads(text)
        spec, tokenizer, card = interpret(header)
        layout = _layout(header, spec.graph, data_bytes)
        checksums = [int(value) for value in header["checksums"]]
        require(len(checksums) == -(-data_bytes // _CHECKSUM_BYTES), "Checksums are missing.")
    file.spans = [Span(PAGE_BYTES + data_bytes, header_bytes, checksum)]
    file.spans += _data_spans(checksums, data_bytes)
    packed = Packed.from_file(layout, Backing(path, file, PAGE_BYTES))
    return Container(kind, version, Model(spec, packed, tokenizer, card), packed, checksums)


def _layout(header: dict[str, Any], graph: Graph, data_bytes: int) -> Layout:
    """The stored layout, checked so that no kernel can read outside the file."""

    def inside(name: str, offset: Any, size: int, limit: int, alignment: int) -> int:
        start = check_int(f"The offset of {name!r}", offset, 0)
        require(
            start + size <= limit and start % alignment == 0,
            f"{name!r} ({size:,} bytes at {start:,}) is misplaced: it is unaligned, or it ends "
            f"beyond the {limit:,} bytes that there are. The file is corrupt.",
        )
        return start

    tile = check_tile(header["tile"])
    entries = {}
    banks = {}
    for node in graph.nodes:
        if isinstance(node, Experts):
            stored = header["banks"][node.weights]
            record = inside(node.name, stored["record_bytes"], 0, data_bytes, PAGE_BYTES)
            require(len(stored["offsets"]) == node.experts, f"{node.name!r} lacks some experts.")
            offsets = [
                inside(node.name, at, record, data_bytes, PAGE_BYTES) for at in stored["offsets"]
            ]
            banks[node.weights] = Bank(offsets, record)
        for fused in fused_tensors(node).values():
            stored = header["tensors"][fused.name]
            entries[fused.name] = entry = _entry(fused, stored["quant"], stored["offset"], tile)
            limit = record if fused.experts else data_bytes
            inside(fused.name, entry.offset, entry.size_bytes, limit, LINE_BYTES)
    return Layout(tile, entries, banks, data_bytes)


def _entry(fused: Fused, stored: Any, offset: Any, tile: Tile) -> Entry:
    """`stored` is a format, or a list of one for each part."""
    allowed = list(QUANTS) if fused.parts[0].kind == "matrix" else ["f32"]
    allowed = [quant for quant in allowed if quant_for(fused.parts[0], quant) == quant]
    if tile == ROW_MAJOR:
        allowed = [quant for quant in allowed if not QUANTS[quant].row_major_stand_in]
    mixed = isinstance(stored, list)
    for quant in stored if mixed else [stored]:
        check_choice(f"The quant of {fused.name!r}", quant, allowed)
    if not mixed:
        return Entry(fused, stored, offset)
    require(
        len(stored) == len(fused.parts) and tile != ROW_MAJOR and can_mix(fused, stored),
        f"{fused.name!r} cannot be stored as {stored}. The file is corrupt.",
    )
    return Entry(fused, stored[0], offset, tuple(stored))


def _data_spans(checksums: list[int], data_bytes: int) -> list[Span]:
    starts = range(0, data_bytes, _CHECKSUM_BYTES)
    return [
        Span(PAGE_BYTES + start, min(_CHECKSUM_BYTES, data_bytes - start), checksum)
        for start, checksum in zip(starts, checksums, strict=True)
    ]


def _verify(file: OpenFile, container: Container, progress: Progress | None) -> None:
    data_bytes = len(container.packed.data)
    for span in _data_spans(container.checksums, data_bytes):
        start = span.start - PAGE_BYTES
        end = start + span.size_bytes
        require(
            file.is_intact(span),
            f"{file.path} is corrupt: the checksum of its weights from byte {start:,} to {end:,} "
            "is wrong. Get a fresh copy.",
        )
        if progress:
            progress(end, data_bytes)
