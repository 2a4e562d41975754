"""Which wiring to try for a file that names none, as the first release's files do not.

This rule describes files that already exist. So it reads only what they store, calls no wiring,
and must not change when a wiring is edited or added.
"""

from cflow.blocks.dense.node import Dense
from cflow.model.graph import Graph
from cflow.model.hyperparameters import Hyperparameters


def wiring_of_unnamed(spec: Hyperparameters, graph: Graph) -> str:
    """A key of `wirings.BUILT_IN`. The caller checks that it gives this graph."""
    names = {node.name for node in graph.nodes}
    dense = [node for node in graph.nodes if isinstance(node, Dense)]
    if graph.delays is None:
        return "scans_and_experts"
    if "mix[0]" in names:
        return "two_streams"
    if "h[1]+register" in names:
        return "register"
    if any(node.weights != node.name for node in dense):
        return "shared_blocks"
    if any(node.inputs[0].startswith("x[") for node in dense):
        return "parallel"
    # In a very shallow model, `register` and `shared_blocks` differ from `delayed` only in that
    # they ignore the spec's experts and their delay.
    if (spec.experts and not graph.has_experts) or graph.delays[1] != spec.expert_delay:
        return "register" if spec.layers <= graph.delays[0] + 1 else "shared_blocks"
    return "delayed"
