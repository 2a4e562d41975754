"""A model's bytes: those that it stores, and those that one token reads.

`ModelBytes.of` counts them from a graph and its layout. For a model that has no graph, because the
engine cannot run it, `header_bytes.py` counts the same bytes from the headers of its files.
"""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from cflow.model.graph import Graph
from cflow.model.nodes import Node
from cflow.runtime.options import kv_value_bytes
from cflow.weights.layout import Layout
from cflow.weights.model import Model

# A graph gives every size. A header may not prove one, which is then None.
Size = TypeVar("Size", bound=int | None, covariant=True)


@dataclass(frozen=True, kw_only=True)
class ModelBytes(Generic[Size]):
    """The bytes of a model, as its weights are stored: with their scales and their padding."""

    stored_bytes: Size  # all its weights
    stored_expert_bytes: Size  # those of them that are routed experts, and could stay on a disk
    weight_bytes: Size  # the weights that one token reads
    expert_bytes: Size  # those of them that it reads in blocks of experts
    kv_cache_bytes: Size  # what that token reads of the KV cache, and of any recurrent state
    by_node: dict[str, tuple[int, int]] = field(default_factory=dict)  # (weights, KV cache)

    @staticmethod
    def of(
        model: Model, layout: Layout, position: int, kv_cache: str = "float"
    ) -> "ModelBytes[int]":
        """The bytes for the token at `position`. `kv_cache` is the Engine's option."""
        nodes, quant = model.spec.graph.nodes, model.quant
        by_node = {
            node.name: (
                node_bytes(node, layout),
                kv_cache_bytes(node, position, quant, kv_cache=kv_cache),
            )
            for node in nodes
        }
        return ModelBytes(
            stored_bytes=layout.size_bytes,
            stored_expert_bytes=layout.bank_bytes,
            weight_bytes=sum(weights for weights, _ in by_node.values()),
            expert_bytes=sum(by_node[node.name][0] for node in model.spec.graph.routed_nodes),
            kv_cache_bytes=sum(cached for _, cached in by_node.values()),
            by_node=by_node,
        )


def node_bytes(node: Node, layout: Layout) -> int:
    """What a token reads of a node's stored weights: scales, padding, norms and router included."""
    return node.weight_bytes(layout.entries_of(node).values())


def streamed_bytes(graph: Graph, layout: Layout) -> int:
    """What a token reads of all the stored weights."""
    return sum(node_bytes(node, layout) for node in graph.nodes)


def kv_cache_bytes(node: Node, position: int, quant: str, *, kv_cache: str = "float") -> int:
    """What the token at `position` reads of a node's KV cache, or of its recurrent state, in a
    model stored in `quant`. `kv_cache` is the Engine's option."""
    return node.state_read_bytes(position, kv_value_bytes(quant, kv_cache))
