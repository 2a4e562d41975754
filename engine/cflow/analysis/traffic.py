"""Bytes per token, by arithmetic alone."""

from collections import defaultdict
from dataclasses import dataclass

from cflow.blocks import kind_of
from cflow.host.units import MIB
from cflow.model.graph import Graph
from cflow.model.nodes import Node
from cflow.model.spec import ModelSpec, check_spec
from cflow.quants.formats import quant_with_bits
from cflow.runtime.options import kv_value_bytes
from cflow.weights.layout import Layout
from cflow.weights.sources import quant_for
from cflow.weights.tiles import DEFAULT_TILE


@dataclass(frozen=True)
class Traffic:
    """Analytic. The first three follow the paper: bare weights, without routers, norms or head."""

    layer_bytes: int  # the plain sum over the layers
    path_bytes: int  # along the heaviest chain of dependencies
    law_bytes: int | None  # Σ max(attention, dense / (δd + 1), experts / (δe + 1)), if it applies
    streamed_bytes: int  # all the weights that a token reads, as they are stored
    critical_path: tuple[str, ...]  # the nodes of that heaviest chain

    def __repr__(self) -> str:
        figures = {
            "layer": self.layer_bytes,
            "path": self.path_bytes,
            "law": self.law_bytes,
            "streamed": self.streamed_bytes,
        }
        parts = [f"{name} {size / MIB:,.2f}" for name, size in figures.items() if size is not None]
        return f"Traffic per token in MiB (analytic): {', '.join(parts)}"


def traffic(spec: ModelSpec, *, bits: int = 4) -> Traffic:
    """What one token costs in bytes, at `bits` per weight. It needs no weights."""
    check_spec(spec)
    quant = quant_with_bits(bits)
    graph = spec.graph
    path, nodes = graph.heaviest_path(active_weights)
    law = _law(graph)
    layout = Layout.of(graph, lambda tensor: quant_for(tensor, quant), DEFAULT_TILE)
    return Traffic(
        layer_bytes=round(sum(map(active_weights, graph.nodes)) * bits / 8),
        path_bytes=round(path * bits / 8),
        law_bytes=None if law is None else round(law * bits / 8),
        streamed_bytes=streamed_bytes(graph, layout),
        critical_path=nodes,
    )


def active_weights(node: Node) -> int:
    """The weights of a node that the paper counts: its matrices, and of experts the chosen ones."""
    return kind_of(node).paper_weights(node)


def node_bytes(node: Node, layout: Layout) -> int:
    """What a token reads of a node's stored weights: scales, padding, norms and router included."""
    return kind_of(node).weight_bytes(node, layout.entries_of(node).values())


def streamed_bytes(graph: Graph, layout: Layout) -> int:
    return sum(node_bytes(node, layout) for node in graph.nodes)


def kv_cache_bytes(node: Node, position: int, quant: str) -> int:
    """What the token at `position` reads of a node's KV cache, or of a scan's state, in a model
    stored in `quant`."""
    state = kind_of(node).state
    return state.read_bytes(node, position, kv_value_bytes(quant)) if state else 0


def _law(graph: Graph) -> float | None:
    if graph.delays is None:
        return None
    spread = {"dense": graph.delays[0] + 1, "experts": graph.delays[1] + 1}
    heaviest: dict[int, float] = defaultdict(float)
    for node in graph.nodes:
        heaviest[node.layer] = max(
            heaviest[node.layer], active_weights(node) / spread.get(node.kind, 1)
        )
    return sum(heaviest.values())
