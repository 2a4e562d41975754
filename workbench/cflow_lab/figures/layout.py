"""Where a model's bytes lie: a strip for each kind of file, and one matrix with its tiles."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cflow.host.units import size_text
from cflow.model.graph import Graph
from cflow.model.layout import Layout
from cflow.model.quant import BLOCK
from cflow.model.tiles import tile_name
from cflow_lab.figures.colours import GREY, colour
from cflow_lab.figures.markup import drawing, heading, key, rect, text_at

_WIDTH, _LEFT, _STRIP_HEIGHT, _BAND_HEIGHT = 720, 70, 26, 20
_MOST_BANDS, _MOST_TILES = 3, 400
_NUMBER_WIDTH = 40


class _Piece(NamedTuple):
    kind: str
    name: str
    offset: int
    size_bytes: int


def layout_panel(graph: Graph, layouts: Mapping[str, Layout]) -> str:
    """`layouts` are by the file's suffix. They differ only in their order."""
    first = next(iter(layouts.values()))
    scale = (_WIDTH - _LEFT) / first.size_bytes
    parts = []
    for row, (suffix, layout) in enumerate(layouts.items()):
        top = _STRIP_HEIGHT * row
        parts.append(text_at(0, top + 15, suffix))
        for kind, name, offset, size in _pieces(graph, layout):
            box = _LEFT + scale * offset, top, max(scale * size - 0.6, 0.3), _STRIP_HEIGHT - 4
            hover = f"{name}: {size_text(size)} at byte {offset:,}"
            parts.append(rect(*box, f'fill="{colour(kind)}"', hover))
    top = _STRIP_HEIGHT * len(layouts) + 18
    parts += _tiles(first, top)
    answer = f"A file of {size_text(first.size_bytes)} holds its blocks in the order they are read"
    if first.banks:
        answer += f", then {size_text(first.bank_bytes)} of experts"
    detail = (
        "Analytic. A .cflow goes layer by layer; a .vflow groups four layers' attention, then "
        "their dense FFNs. Point at a piece to name it."
    )
    picture = drawing("".join(parts), _WIDTH, top + _MOST_BANDS * _BAND_HEIGHT + 2)
    kinds = dict.fromkeys(piece.kind for piece in _pieces(graph, first))
    return heading(answer, detail) + key(kinds) + picture


def _pieces(graph: Graph, layout: Layout) -> Iterator[_Piece]:
    for node in graph.nodes:
        kind = "embedding and head" if node.kind in ("embedding", "head") else node.kind
        for entry in layout.entries_of(node).values():
            if entry.fused.is_matrix and not entry.fused.experts:
                yield _Piece(kind, entry.fused.name, entry.offset, entry.size_bytes)
    for name, bank in layout.banks.items():
        count = len(bank.offsets)
        yield _Piece(
            "experts", f"{name}, {count} records", bank.offsets[0], count * bank.record_bytes
        )


def _tiles(layout: Layout, top: float) -> Iterator[str]:
    """The top of the widest matrix."""
    matrices = (entry.fused for entry in layout.entries.values() if entry.fused.is_matrix)
    matrix = max(matrices, key=lambda fused: (fused.blocks, fused.rows))
    columns = matrix.blocks * BLOCK
    height, width = (1, columns) if isinstance(layout.tile, str) else layout.tile
    across, bands = -(-columns // width), min(-(-matrix.rows // height), _MOST_BANDS)
    pieces = "rows" if isinstance(layout.tile, str) else f"{tile_name(layout.tile)} tiles"
    caption = (
        f"The first {pieces} of {matrix.name} ({matrix.rows:,}×{columns:,}), as they are stored:"
    )
    yield text_at(0, top - 5, caption)
    numbered_every = math.ceil(_NUMBER_WIDTH * across / _WIDTH)
    for index in range(min(bands * across, _MOST_TILES)):
        band, left = index // across, index % across * width
        x, y = _WIDTH * left / columns, top + _BAND_HEIGHT * band
        span = _WIDTH * min(width, columns - left) / columns
        yield rect(x, y, max(span - 1, 0.5), _BAND_HEIGHT - 1, f'fill="{GREY}" opacity=".3"')
        if index % across % numbered_every == 0:
            yield text_at(x + 2, y + 14, str(index))
