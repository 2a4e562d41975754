"""The dependency graph of one token, with its critical path lit."""

from collections import Counter
from html import escape
from itertools import pairwise

from cflow.analysis.traffic import Traffic, active_weights
from cflow.host.units import size_text
from cflow.model.graph import Graph
from cflow.model.nodes import Embedding, Head, Node, Sum
from cflow_lab.figures.style import GREY, RED, colour, drawing, heading

Point = tuple[float, float]
_LANES = {"attention": 20, "stream": 62, "dense": 104, "experts": 146}
_LEFT, _WIDTH, _LEAST_LAYER_WIDTH = 92, 880, 62
_BOX_WIDTH, _BOX_HEIGHT = 28, 20


def dag_panel(graph: Graph, traffic: Traffic, bits: int) -> str:
    share = traffic.path_bytes / max(traffic.layer_bytes, 1)
    answer = (
        f"The critical path carries {size_text(traffic.path_bytes)}: {share:.0%} of the layers' "
        "bytes"
    )
    if share == 1:
        answer += ", so nothing can overlap"
    detail = (
        "Analytic. Red is the heaviest chain. Dashed edges are delayed. Pale blocks can run "
        "beside the chain."
    )
    return heading(answer, detail) + dag(graph, traffic.critical_path, bits)


def dag(graph: Graph, critical_path: tuple[str, ...], bits: int) -> str:
    places, width = _places(graph)
    lit = set(pairwise(critical_path))
    lanes = [lane for lane in _LANES if any(_lane(node) == lane for node in graph.nodes)]
    parts = [f'<text x="0" y="{_LANES[lane] + 4}" opacity=".7">{lane}</text>' for lane in lanes]
    edges = []
    latest = graph.nodes[0].name
    for node in graph.nodes:
        for source in map(graph.__getitem__, node.inputs):
            on_path = (source.name, node.name) in lit
            edges.append(
                (
                    on_path,
                    _edge(source, node, places, on_path, _is_delayed(source, node, latest, graph)),
                )
            )
        latest = node.name if _lane(node) == "stream" else latest
    parts += [edge for _, edge in sorted(edges, key=lambda edge: edge[0])]
    parts += [
        _node(node, n, places[node.name], node.name in critical_path, bits)
        for n, node in enumerate(graph.nodes)
    ]
    height = max(_LANES[lane] for lane in lanes) + 24
    return drawing("".join(parts), width, height, least_width=0.8 * width if width > _WIDTH else 0)


def _lane(node: Node) -> str:
    return (
        node.kind
        if node.kind in _LANES
        else "stream"
        if isinstance(node, Sum | Embedding | Head)
        else "attention"
    )


def _places(graph: Graph) -> tuple[dict[str, Point], float]:
    """Layers share the width equally, and a layer's nodes share it in compute order."""
    first, *inner, head = graph.nodes
    per_layer = Counter(node.layer for node in inner)
    layers = sorted(per_layer)
    layer_width = max((_WIDTH - _LEFT - 60) / max(len(layers), 1), _LEAST_LAYER_WIDTH)
    end = _LEFT + layer_width * len(layers)
    places = {
        first.name: (_LEFT - 14.0, float(_LANES["stream"])),
        head.name: (end + 38, _LANES["stream"]),
    }
    seen: Counter[int] = Counter()
    for node in inner:
        seen[node.layer] += 1
        x = _LEFT + layer_width * (
            layers.index(node.layer) + seen[node.layer] / per_layer[node.layer]
        )
        places[node.name] = x, _LANES[_lane(node)]
    return places, end + 60


def _is_delayed(source: Node, target: Node, latest: str, graph: Graph) -> bool:
    """A block that reads an older stream than there is, or an output that is added late."""
    if _lane(target) != "stream":
        return _lane(source) == "stream" and source.name != latest
    late = target.layer > source.layer or (
        target.name == "final" and source.name not in graph[latest].inputs
    )
    return _lane(source) != "stream" and late


def _edge(
    source: Node, target: Node, places: dict[str, Point], on_path: bool, delayed: bool
) -> str:
    (x0, y0), (x1, y1) = places[source.name], places[target.name]
    block = source if _lane(source) != "stream" else target
    if y0 == y1:
        route = f"L{x1:.1f},{y1}"
    elif block is target:  # leave the stream at once, and come to the block from its side
        route = (
            f"C{x0:.1f},{y1 - 0.25 * (y1 - y0):.1f} "
            f"{x0:.1f},{y1 - 0.4 * (y1 - y0) * delayed:.1f} {x1:.1f},{y1}"
        )
    else:  # a late output swings out, so that it passes under the blocks between
        swing = y0 + (26 if y0 > y1 else -26) * delayed
        route = f"C{x1:.1f},{swing} {x1:.1f},{y0 + (swing - y0) * 0.8:.1f} {x1:.1f},{y1}"
    tint = RED if on_path else colour(block.kind) if delayed else GREY
    look = (
        f'stroke="{tint}" stroke-width="{3 if on_path else 1.6 if delayed else 1}"'
        + ' stroke-dasharray="6 3"' * delayed
    )
    words = escape(f"{target.name} reads {source.name}" + " (delayed)" * delayed)
    return f'<path d="M{x0:.1f},{y0} {route}" fill="none" {look}><title>{words}</title></path>'


def _node(node: Node, number: int, place: Point, on_path: bool, bits: int) -> str:
    x, y = place
    weights = active_weights(node)
    if isinstance(node, Sum):
        words = f"{node.name} = {' + '.join(node.inputs)}"
        shape = f'<circle cx="{x:.1f}" cy="{y}" r="3.5" fill="{RED if on_path else GREY}"/>'
    else:
        words = f"{node.name}: {size_text(weights * bits / 8)} a token" if weights else node.name
        label = (
            f"{node.kind[0].upper()}{node.layer}"
            if weights
            else "in"
            if isinstance(node, Embedding)
            else "out"
        )
        box = (
            f'x="{x - _BOX_WIDTH / 2:.1f}" y="{y - _BOX_HEIGHT / 2}" width="{_BOX_WIDTH}" '
            f'height="{_BOX_HEIGHT}" rx="4"'
        )
        ink = (
            ("black" if node.kind in ("dense", "scan") else "white") if on_path else "currentColor"
        )
        shape = (
            f'<rect {box} fill="var(--jp-layout-color1, white)"/>'
            f'<rect {box} fill="{colour(node.kind)}" fill-opacity="{1 if on_path else 0.25}" '
            f'stroke="{colour(node.kind)}"/>'
            f'<text x="{x:.1f}" y="{y + 4}" text-anchor="middle" fill="{ink}">{label}</text>'
        )
    return f'<g data-link="{number}"><title>{escape(words)}</title>{shape}</g>'
