"""Where a model's bytes lie: a strip for each kind of file, and one matrix with its tiles."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from cflow.host.units import size_text
from cflow.quants.formats import BLOCK
from cflow.weights.tiles import tile_blocks, tile_name
from cflow_lab.drawing.answer import Answer, Picture
from cflow_lab.drawing.bars import size_unit
from cflow_lab.drawing.charts import PAGE_WIDTH, Axis, Chart, horizontal_bars
from cflow_lab.drawing.colours import GREY, colour
from cflow_lab.drawing.markup import rect, text_at
from cflow_lab.widgets.view import View

if TYPE_CHECKING:
    from cflow.model.graph import Graph
    from cflow.weights.layout import Layout


_BAND_HEIGHT = 20
_MOST_BANDS = 3
_NUMBER_WIDTH, _LEAST_TILE_WIDTH = 40, 3


class _Piece(NamedTuple):
    kind: str
    name: str
    offset_bytes: int
    size_bytes: int


class LayoutView(View):
    def _answer(self) -> Answer:
        model, tile = self._subject.model, self._subject.settings.tile
        layouts = {suffix: model.file_layout(suffix, tile) for suffix in (".cflow", ".vflow")}
        return layout_answer(model.spec.graph, layouts)


def layout_answer(graph: Graph, layouts: Mapping[str, Layout]) -> Answer:
    """Where the bytes lie in each kind of file. `layouts` are by the file's suffix. They differ
    only in their order."""
    first = next(iter(layouts.values()))
    pieces = {suffix: list(_pieces(graph, layout)) for suffix, layout in layouts.items()}
    title = f"The {size_text(first.size_bytes)} file stores its blocks in the order they are read"
    if first.banks:
        title += f", and ends with {size_text(first.bank_bytes)} of experts"
    return Answer(
        title,
        "Analytic. Point at a piece to see its name and its size, or drag to zoom in.",
        [_strips(pieces, first.size_bytes), _tiles(first)],
        "A .cflow file goes layer by layer. A .vflow file takes four layers at a time, and stores "
        "their attention first and then their dense FFNs. Inside a matrix, the tiles are stored "
        "in the order of their numbers, which is the order in which the kernel reads them.",
        [{"file": suffix, **piece._asdict()} for suffix in pieces for piece in pieces[suffix]],
    )


def _pieces(graph: Graph, layout: Layout) -> Iterator[_Piece]:
    for node in graph.nodes:
        kind = "embedding and head" if node.lane == "stream" else node.kind
        for entry in layout.entries_of(node).values():
            if entry.fused.is_matrix and not entry.fused.experts:
                yield _Piece(kind, entry.fused.name, entry.offset, entry.size_bytes)
    for name, bank in layout.banks.items():
        count = len(bank.offsets)
        yield _Piece(
            "experts", f"{name}, {count} records", bank.offsets[0], count * bank.record_bytes
        )


def _strips(pieces: Mapping[str, list[_Piece]], file_bytes: int) -> Chart:
    """A row for each file, in which every piece lies at its offset."""
    unit = size_unit("offset in the file", file_bytes)
    by_kind = defaultdict(list)
    for row, strip in enumerate(pieces.values()):
        for piece in strip:
            by_kind[piece.kind].append((row, piece))
    traces = [
        horizontal_bars(
            kind,
            colour(kind),
            [_hover(piece) for _, piece in placed],
            y=[row for row, _ in placed],
            base=[piece.offset_bytes / unit.size for _, piece in placed],
            x=[piece.size_bytes / unit.size for _, piece in placed],
        )
        for kind, placed in by_kind.items()
    ]
    for trace in traces:  # an edge parts neighbours of one colour
        trace["marker"]["line"] = {"color": "rgba(0,0,0,0.35)", "width": 0.5}
    files = Axis("", ticks=[(row, f"{suffix} ") for row, suffix in enumerate(pieces)]).layout()
    layout = {
        "barmode": "overlay",
        "xaxis": Axis(unit.title, span=(0, file_bytes / unit.size)).layout(),
        "yaxis": files | {"autorange": "reversed", "showgrid": False, "fixedrange": True},
    }
    return Chart(traces, layout, height=190)


def _hover(piece: _Piece) -> str:
    return f"{piece.name}: {size_text(piece.size_bytes)}\nfrom byte {piece.offset_bytes:,} on"


def _tiles(layout: Layout) -> Picture:
    """The top of the widest matrix."""
    sections = (section for entry in layout.entries.values() for section in entry.sections)
    widest = max(sections, key=lambda section: (section.fused.blocks, section.fused.rows))
    matrix, tile = widest.fused, widest.tile(layout.tile)
    columns = matrix.blocks * BLOCK
    height, width = 1, columns
    if not isinstance(tile, str):
        height, width = tile[0], BLOCK * tile_blocks(tile[1], widest.quant)
    across, bands = -(-columns // width), min(-(-matrix.rows // height), _MOST_BANDS)
    pieces = "rows" if isinstance(tile, str) else f"{tile_name((height, width))} tiles"
    caption = f"The first {pieces} of {matrix.name} ({matrix.rows:,}×{columns:,}), in stored order:"
    parts = [text_at(0, 15, caption)]
    scale = PAGE_WIDTH / columns
    merged = math.ceil(_LEAST_TILE_WIDTH / (scale * width))  # tiles too thin to see are joined
    numbered_every = math.ceil(_NUMBER_WIDTH / (scale * width))
    for band in range(bands):
        y = 21 + _BAND_HEIGHT * band
        for left in range(0, columns, merged * width):
            span = scale * min(merged * width, columns - left)
            box = scale * left, y, max(span - 1, 0.5), _BAND_HEIGHT - 1
            parts.append(rect(*box, f'fill="{GREY}" opacity=".3"'))
        for index in range(0, across, numbered_every):
            if (x := scale * width * index) <= PAGE_WIDTH - _NUMBER_WIDTH:
                parts.append(text_at(x + 2, y + 14, str(band * across + index)))
    return Picture("".join(parts), PAGE_WIDTH, 23 + _BAND_HEIGHT * bands)
