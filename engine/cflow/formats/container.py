"""The .cflow and .vflow files. docs/formats.md is their specification."""

import itertools
import json
import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from cflow.blocks.experts.node import Experts
from cflow.errors import check_choice, check_int, require
from cflow.formats.description import VERSION, describe, interpret
from cflow.host.files import check_version, malformed, replacing, require_disk_space
from cflow.host.memory import LINE_BYTES, PAGE_BYTES
from cflow.host.open_file import SMALL_FILE_BYTES, CheckedSpan, OpenFile, unnamed_file
from cflow.model.graph import Graph
from cflow.quants.formats import QUANTS
from cflow.weights.fusion import Fused, fused_tensors
from cflow.weights.layout import Bank, Entry, Layout, can_mix
from cflow.weights.model import Model
from cflow.weights.packing import TiledFile, pack_entry, warn_of_rounding
from cflow.weights.retiling import retilers_of
from cflow.weights.sources import Progress, quant_for
from cflow.weights.tiles import ROW_MAJOR, Tile, check_tile

MAGIC = {".cflow": b"\x89CFLOW\r\n", ".vflow": b"\x89VFLOW\r\n"}
VERIFY_ON_LOAD_BYTES = SMALL_FILE_BYTES
_PREAMBLE = struct.Struct("<8sIIQQ")  # magic, version, header's CRC-32, data bytes, header bytes
_CHECKSUM_BYTES = 4 << 20
_MAX_HEADER_BYTES = 256 << 20


@dataclass(frozen=True)
class Container:
    """An open .cflow or .vflow file."""

    kind: str  # its proper suffix
    version: int
    model: Model
    packed: TiledFile
    checksums: list[CheckedSpan]  # of the data


def save_container(model: Model, path: Path, tile: Tile, progress: Progress | None = None) -> None:
    kind = path.suffix.lower()
    with replacing(path, holds_weights=True) as partial, partial.open("wb") as file:
        _write(model, file, kind, tile, partial.parent, progress)


def spill(model: Model, tile: Tile, progress: Progress | None = None) -> TiledFile:
    """The model's weights in a temporary file, which goes when they do."""
    weights = model.weights
    if weights.spilled and weights.spilled.serves(model.spec.graph, tile):
        return weights.spilled
    with unnamed_file(", or use cflow.save and load that file") as (file, folder):
        _write(model, file, ".cflow", tile, folder, progress)
        os.fsync(file.fileno())
        weights.spilled = _open(OpenFile(folder, os.dup(file.fileno()))).packed
        weights.spilled.file.spans = []  # it is new and has no name, so it needs no verifying
    return weights.spilled


def _write(
    model: Model, file: BinaryIO, kind: str, tile: Tile, folder: Path, progress: Progress | None
) -> None:
    source = model.weights.source
    layout = model.file_layout(kind, tile)
    require_disk_space(folder, layout.size_bytes)
    warn_of_rounding(source, layout)
    file.write(bytes(PAGE_BYTES))
    checksums = []
    position = 0
    for piece in _data(model, layout):
        file.write(piece)
        for start in range(0, len(piece), _CHECKSUM_BYTES):
            span = piece[start : start + _CHECKSUM_BYTES]
            checksums.append([len(span), zlib.crc32(span)])
        position += len(piece)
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
    file.write(_PREAMBLE.pack(MAGIC[kind], VERSION, zlib.crc32(text), layout.size_bytes, len(text)))
    file.flush()


def _data(model: Model, layout: Layout) -> Iterator[memoryview]:
    """The data section from front to back, with only one tensor in memory at a time. Each comes
    with the padding after it, so no piece reaches from one expert's record into the next."""
    pieces = sorted(layout.pieces(), key=lambda piece: piece[2])
    retilers = retilers_of(layout, model.weights.source.file_rows)
    ends = [offset for _, _, offset in pieces[1:]] + [layout.size_bytes]
    for (entry, expert, offset), end in zip(pieces, ends, strict=True):
        padded = np.zeros(end - offset, np.uint8)
        if retiler := retilers.get(entry.fused.name):
            retiler.load(expert, padded)
        else:
            pack_entry(model.weights.source, entry, expert, layout.tile, padded[: entry.size_bytes])
        yield padded.data


def open_container(
    path: Path, *, verify: bool | None = None, progress: Progress | None = None
) -> Container:
    """Open a .cflow or a .vflow. Weights are always verified when they are first read. With
    `verify`, which is the default for a small file, all of them are verified now."""
    container = _open(OpenFile(path))
    data_bytes = container.packed.layout.size_bytes
    if data_bytes <= VERIFY_ON_LOAD_BYTES if verify is None else verify:
        for span in container.checksums:
            container.packed.file.verify_span(span)
            if progress:
                progress(span.start + span.size_bytes - PAGE_BYTES, data_bytes)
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
        checksums = _spans(header["checksums"], version, data_bytes)
    file.spans = [*checksums, CheckedSpan(PAGE_BYTES + data_bytes, header_bytes, checksum)]
    packed = TiledFile(layout, file, PAGE_BYTES)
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
    """One tensor's place in the layout. `stored` is a format, or a list of one for each part."""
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


def _spans(stored: list[Any], version: int, data_bytes: int) -> list[CheckedSpan]:
    """The spans of the data, with their checksums. Before version 3, the header gave no sizes: each
    checksum was of the next 4 MiB."""
    if version < 3:
        starts = range(0, data_bytes, _CHECKSUM_BYTES)
        sizes = [min(_CHECKSUM_BYTES, data_bytes - start) for start in starts]
        stored = list(itertools.zip_longest(sizes, stored))
    spans, start = [], PAGE_BYTES
    for size_bytes, checksum in stored:
        check_int("The size of a span", size_bytes, 1)
        spans.append(CheckedSpan(start, size_bytes, check_int("A checksum", checksum, 0)))
        start += size_bytes
    require(start == PAGE_BYTES + data_bytes, "Checksums are missing.")
    return spans
