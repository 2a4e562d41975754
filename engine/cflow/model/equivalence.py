"""Whether two graphs compute the same function, however their wirings were written."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable

from cflow.blocks.sum.node import Sum
from cflow.model.graph import Graph

_Mixture = dict[int, float]  # the number of a block's output -> its factor


def same_function(first: Graph, second: Graph) -> bool:
    """Names, the order of the nodes, and the order and grouping of sums make no difference."""
    if first.nodes == second.nodes:
        return True
    numbers: dict[Hashable, int] = {}
    return _logits(first, numbers) == _logits(second, numbers)


def _logits(graph: Graph, numbers: dict[Hashable, int]) -> _Mixture:
    """Write every value as a weighted sum of blocks' outputs. Two blocks get the same number if
    they apply the same weights in the same way to the same sum. This is called value numbering."""
    values: dict[str, _Mixture] = {}
    for node in graph.nodes:
        inputs = [values[name] for name in node.inputs]
        if isinstance(node, Sum) and not node.scalar:
            total: _Mixture = defaultdict(float)
            for term, factor in zip(inputs, node.each_factor, strict=True):
                for number, share in term.items():
                    total[number] += node.scale * factor * share
            values[node.name] = total
        else:
            fields = dataclasses.asdict(node) | dict.fromkeys(("name", "layer", "inputs"))
            key = node.kind, tuple(fields.items()), tuple(map(_rounded, inputs))
            values[node.name] = {numbers.setdefault(key, len(numbers)): 1.0}
    return values[graph.nodes[-1].name]


def _rounded(mixture: _Mixture) -> frozenset[tuple[int, str]]:
    return frozenset((number, f"{share:.9g}") for number, share in mixture.items() if share)
