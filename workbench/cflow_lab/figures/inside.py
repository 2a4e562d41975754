"""Inside a model: the experts that each token chooses, and where its bytes lie."""

from collections.abc import Mapping, Sequence
from html import escape

from cflow.host.units import size_text
from cflow.model.graph import Graph
from cflow.model.layout import Layout
from cflow.model.quant import BLOCK
from cflow.model.tiles import tile_name
from cflow_lab.figures.style import GREEN, GREY, colour, drawing, heading, key

Choices = Mapping[str, Sequence[int]]  # one token's experts, by node
_WIDTH, _LEFT, _LAYER_HEIGHT, _MOST_LAYERS, _MOST_TILES = 880, 70, 48, 6, 400


def routing_panel(
    tokens: Sequence[str], choices: Sequence[Choices], experts: Mapping[str, int], origin: str
) -> str:
    used = sum(len({e for one in choices for e in one[node]}) for node in experts)
    each, total = sum(map(len, choices[0].values())), sum(experts.values())
    shown = f" The first {_MOST_LAYERS} layers are shown." * (len(experts) > _MOST_LAYERS)
    title = heading(
        f"Each token reads {each} of the {total} experts, and {len(tokens)} tokens touch {used} "
        "of them",
        f"Measured; weights {origin}. A column is a token and a row an expert. The darkest is the "
        f"router's first choice.{shown}",
    )
    step = (_WIDTH - _LEFT - 30) / len(tokens)
    top = 48
    parts = []
    for column, token in enumerate(tokens):
        parts.append(
            f'<text transform="translate({_LEFT + step * (column + 0.6):.1f},{top - 4}) '
            f'rotate(-50)">{escape(token[:9])}</text>'
        )
    for node, count in list(experts.items())[:_MOST_LAYERS]:
        parts.append(f'<text y="{top + _LAYER_HEIGHT / 2 + 4}">{escape(node[:11])}</text>')
        parts.append(
            f'<rect x="{_LEFT}" y="{top}" width="{step * len(tokens):.1f}" '
            f'height="{_LAYER_HEIGHT}" fill="{GREY}" opacity=".12"/>'
        )
        for column, one in enumerate(choices):
            for rank, expert in enumerate(one[node][:16]):
                box = (
                    f'x="{_LEFT + step * column:.1f}" '
                    f'y="{top + _LAYER_HEIGHT * expert / count:.1f}" width="{step - 1:.1f}" '
                    f'height="{max(_LAYER_HEIGHT / count, 1):.1f}"'
                )
                words = escape(f"{tokens[column]!r} chose expert {expert}")
                parts.append(
                    f'<rect {box} fill="{GREEN}" '
                    f'opacity="{0.45 if rank else 1}"><title>{words}</title></rect>'
                )
        top += _LAYER_HEIGHT + 6
    return title + drawing("".join(parts), _WIDTH, top)


def layout_panel(graph: Graph, layouts: Mapping[str, Layout]) -> str:
    """A strip for each file's bytes, and under them the largest matrix with its tiles numbered."""
    parts = []
    kinds = dict[str, None]()
    scale = (_WIDTH - _LEFT) / max(layout.size_bytes for layout in layouts.values())
    for row, (name, layout) in enumerate(layouts.items()):
        parts.append(f'<text y="{26 * row + 15}">{name}</text>')
        pieces = [
            (n.kind, e.fused.name, e.offset, e.size_bytes)
            for n in graph.nodes
            for e in layout.entries_of(n).values()
            if e.fused.is_matrix and not e.fused.experts
        ]
        pieces += [
            (
                "experts",
                f"{n}: {len(b.offsets)} records",
                min(b.offsets),
                len(b.offsets) * b.record_bytes,
            )
            for n, b in layout.banks.items()
        ]
        for kind, label, offset, size in pieces:
            kinds[kind if colour(kind) != GREY else "embedding and head"] = None
            box = (
                f'x="{_LEFT + scale * offset:.1f}" y="{26 * row}" '
                f'width="{max(scale * size - 0.6, 0.3):.1f}" height="22"'
            )
            parts.append(
                f'<rect {box} fill="{colour(kind)}"><title>{escape(label)}: {size_text(size)} at '
                f"byte {offset:,}</title></rect>"
            )
    entry = max(
        (e for e in layout.entries.values() if e.fused.is_matrix), key=lambda e: e.size_bytes
    )
    rows = entry.fused.rows
    columns = entry.fused.blocks * BLOCK
    height, width = (1, columns) if isinstance(layout.tile, str) else layout.tile
    across = -(-columns // width)
    count = -(-rows // height) * -(-columns // width)
    top = 26 * len(layouts) + 18
    parts.append(
        f'<text y="{top - 5}">The first bands of {escape(entry.fused.name)} '
        f"({rows:,}×{columns:,}), numbered in the order they are stored:</text>"
    )
    for index in range(min(count, 3 * across, _MOST_TILES)):
        left = index % across * width
        x = _WIDTH * left / columns
        y = top + 20 * (index // across)
        span = _WIDTH * min(width, columns - left) / columns
        parts.append(
            f'<rect x="{x:.1f}" y="{y}" width="{span - 1:.1f}" height="19" fill="{GREY}" '
            'opacity=".3"/>'
        )
        parts.append(
            f'<text x="{x + span / 2:.1f}" y="{y + 14}" text-anchor="middle">{index}</text>'
            * (span > 18)
        )
    banks = sum(len(bank.offsets) * bank.record_bytes for bank in layout.banks.values())
    title = heading(
        f"A file of {size_text(layout.size_bytes)} holds the blocks in {tile_name(layout.tile)} "
        f"order, then {size_text(banks)} of experts",
        "Analytic. A .cflow goes layer by layer; a .vflow groups four layers' attention, then "
        "their dense FFNs. Point at a piece to name it.",
    )
    return title + drawing("".join(parts), _WIDTH, top + 62) + key(kinds)
