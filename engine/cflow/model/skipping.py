"""Leaving layers out of a graph. Their blocks add nothing, so the residual stream passes by."""

import dataclasses
from collections.abc import Collection

from cflow.blocks.norm.node import Norm
from cflow.blocks.sum.node import Sum
from cflow.errors import require
from cflow.model.graph import Graph
from cflow.model.nodes import Node, Sublayer


def without_layers(graph: Graph, layers: Collection[int]) -> Graph:
    """A block whose state another layer reads has to run even so. Its output is multiplied by 0."""
    kept: dict[str, Node] = {}
    muted = {n.lender for n in graph.nodes if n.layer not in layers and n.lender}
    muted = {name for name in muted if graph[name].layer in layers}
    for node in graph.nodes:
        places = [place for place, name in enumerate(node.inputs) if name in kept]
        if isinstance(node, Sublayer) and node.layer in layers and node.name not in muted:
            continue
        if isinstance(node, Norm) and node.inputs[0] in muted:
            muted.add(node.name)
        if isinstance(node, Sum | Norm) and not places:  # it only scales what was left out
            continue
        if isinstance(node, Sum):
            inputs = tuple(node.inputs[place] for place in places)
            factors = node.factors and tuple(node.factors[place] for place in places)
            if muted.intersection(inputs):
                factors = tuple(node.each_factor[n] * (node.inputs[n] not in muted) for n in places)
            node = dataclasses.replace(node, inputs=inputs, factors=factors)
        require(
            all(name in kept for name in node.inputs),
            f"Those layers cannot be left out: {node.name!r} would have no input, because no "
            "residual connection passes them by.",
        )
        kept[node.name] = node
    return Graph.of(kept.values(), graph.delays)
