"""The dependency graph of one token, with its critical path lit."""

from collections import Counter
from html import escape
from itertools import pairwise

from cflow.analysis.traffic import Traffic, active_weights
from cflow.host.units import size_text
from cflow.model.graph import Graph
from cflow.model.nodes import Embedding, Head, Node, Sum
from cflow_lab.figures.colours import GREY, RED, colour
from cflow_lab.figures.markup import CENTRED, drawing, heading, rect, text_at

Point = tuple[float, float]
_LANES = {"attention": 14, "stream": 50, "dense": 86, "experts": 122}
_LEFT, _WIDTH, _LEAST_LAYER_WIDTH = 88, 720, 80
_BOX_WIDTH, _BOX_HEIGHT = 28, 20
_END_LABELS = {"embedding": "in", "head": "out"}
_LIGHT_KINDS = ("dense", "scan")  # whose colour needs black text


def dag_panel(graph: Graph, traffic: Traffic, bits: int, *, label: str = "") -> str:
    share = traffic.path_bytes / max(traffic.layer_bytes, 1)
    size = size_text(traffic.path_bytes)
    subject = f"{label}, the critical path" if label else "The critical path"
    answer = f"{subject} carries {size}: {share:.0%} of the layers' bytes"
    if share == 1:
        answer += ", so nothing can overlap"
    detail = (
        "Analytic. Red is the heaviest chain, pale blocks can run beside it, dashes are delays."
    )
    if _places(graph)[1] > _WIDTH:
        detail += " Scroll for more layers."
    return heading(answer, "" if label else detail) + dag(graph, traffic.critical_path, bits)


def dag(graph: Graph, critical_path: tuple[str, ...], bits: int) -> str:
    body, width, height = _picture(graph, critical_path, bits)
    return drawing(body, width, height, least_width=0.9 * width if width > _WIDTH else 0)


def dag_file(graph: Graph, critical_path: tuple[str, ...], bits: int) -> str:
    """An SVG that stands alone, on white, for a paper or a slide."""
    body, width, height = _picture(graph, critical_path, bits)
    size = f'width="{width:.0f}" height="{height:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
    look = 'font-family="sans-serif" font-size="11" color="black"'
    paper = rect(0, 0, width, height, 'fill="white"')
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {look}>{paper}{body}</svg>\n'


def _picture(graph: Graph, critical_path: tuple[str, ...], bits: int) -> tuple[str, float, float]:
    """SVG elements, and the width and height that they take."""
    places, width = _places(graph)
    lit = set(pairwise(critical_path))
    plain: list[str] = []
    heavy: list[str] = []  # drawn last, so that no other edge hides them
    latest = graph.nodes[0].name
    for node in graph.nodes:
        for source in map(graph.__getitem__, node.inputs):
            on_path = (source.name, node.name) in lit
            delayed = _is_delayed(source, node, latest, graph)
            (heavy if on_path else plain).append(_edge(source, node, places, on_path, delayed))
        if _lane(node) == "stream":
            latest = node.name
    nodes = [
        _node(node, number, places[node.name], node.name in critical_path, bits)
        for number, node in enumerate(graph.nodes)
    ]
    lanes = {_lane(node) for node in graph.nodes}
    titles = {"attention": "scan/attn"} if any(n.kind == "scan" for n in graph.nodes) else {}
    names = [
        text_at(0, y + 4, titles.get(lane, lane), 'opacity=".7"')
        for lane, y in _LANES.items()
        if lane in lanes
    ]
    return "".join(names + plain + heavy + nodes), width, max(map(_LANES.__getitem__, lanes)) + 24


def _lane(node: Node) -> str:
    if isinstance(node, Sum | Embedding | Head):
        return "stream"
    return "attention" if node.kind == "scan" else node.kind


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
        column = layers.index(node.layer) + seen[node.layer] / per_layer[node.layer]
        places[node.name] = _LEFT + layer_width * column, _LANES[_lane(node)]
    return places, end + 60


def _is_delayed(source: Node, target: Node, latest: str, graph: Graph) -> bool:
    """A block that reads an older stream than there is, or an output that is added late."""
    if _lane(target) != "stream":
        on_time = graph.delays and not graph.delays[0]  # however many streams the wiring has
        return not on_time and _lane(source) == "stream" and source.name != latest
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
    tint, thickness = (colour(block.kind), 1.6) if delayed else (GREY, 1)
    if on_path:
        tint, thickness = RED, 3
    look = f'fill="none" stroke="{tint}" stroke-width="{thickness}"'
    words = f"{target.name} reads {source.name}"
    if delayed:
        look += ' stroke-dasharray="6 3"'
        words += " (delayed)"
    return f'<path d="M{x0:.1f},{y0} {route}" {look}><title>{escape(words)}</title></path>'


def _node(node: Node, number: int, place: Point, on_path: bool, bits: int) -> str:
    x, y = place
    if isinstance(node, Sum):
        words = f"{node.name} = {' + '.join(node.inputs)}"
        shape = f'<circle cx="{x:.1f}" cy="{y}" r="3.5" fill="{RED if on_path else GREY}"/>'
    else:
        size = active_weights(node) * bits / 8
        words = f"{node.name}: {size_text(size)} a token" if size else node.name
        shape = _block(node, x, y, on_path)
    return f'<g data-link="{number}"><title>{escape(words)}</title>{shape}</g>'


def _block(node: Node, x: float, y: float, on_path: bool) -> str:
    label = _END_LABELS.get(node.kind, f"{node.kind[0].upper()}{node.layer}")
    box = x - _BOX_WIDTH / 2, y - _BOX_HEIGHT / 2, _BOX_WIDTH, _BOX_HEIGHT
    tint, ink = colour(node.kind), "black" if node.kind in _LIGHT_KINDS else "white"
    opacity, ink = (1, ink) if on_path else (0.25, "currentColor")
    return (
        rect(*box, 'rx="4" class="cf-paper" fill="white"')
        + rect(*box, f'rx="4" fill="{tint}" fill-opacity="{opacity}" stroke="{tint}"')
        + text_at(x, y + 4, label, f'{CENTRED} fill="{ink}"')
    )
