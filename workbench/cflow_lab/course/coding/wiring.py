"""Lesson 5's exercise: a wiring with δd = 1, held to the engine's own.

Two wirings are the same if each block reads the same sum of results, however that was added up.
"""

from collections import Counter

import cflow
from cflow.errors import first_few
from cflow_lab.course.coding.trial import Function, errors_as_hints, expect

_STREAM = (
    "Each layer makes h[l] = x[l] + Attention(x[l]), and then x[l + 1] = h[l] + the FFN's result."
)


def try_wiring(function: Function) -> None:
    for layers in (6, 1, 9):
        plain = cflow.preset("standard", size="tiny", experts=0, layers=layers)
        with errors_as_hints(function, f"a model with layers={layers}"):
            given = _what_blocks_read(plain.replace(wiring=function))
        right = _what_blocks_read(plain.replace(dense_delay=1))
        missing = [name for name in right if name not in given]
        expect(not missing, f"The output head never gets {first_few(missing)}. {_STREAM}")
        spare = [name for name in given if name not in right]
        expect(not spare, f"Leave out {first_few(spare)}. A layer has one attention and one FFN.")
        for name, terms in right.items():
            extra, lacking = list(given[name] - terms), list(terms - given[name])
            expect(
                not extra,
                f"The input of {name} has too much of {first_few(extra)}. {_advice(name)}",
            )
            expect(not lacking, f"The input of {name} lacks {first_few(lacking)}. {_advice(name)}")


def _what_blocks_read(spec: cflow.ModelSpec) -> dict[str, Counter[str]]:
    """For each block, the results whose sum is its input, and how often each is added."""
    terms: dict[str, Counter[str]] = {}
    reads = {}
    for node in spec.graph.nodes:
        total = sum((terms[name] for name in node.inputs), Counter[str]())
        is_sum = node.is_junction and not node.tensors()
        if is_sum and node.forward({}, *[1] * len(node.inputs)) == len(node.inputs):
            terms[node.name] = total
        else:  # a sum that scales its terms counts as a block
            terms[node.name], reads[node.name] = Counter([node.name]), total
    return reads


def _advice(block: str) -> str:
    if block == "dense.0":
        return (
            "Layer 0 has no layer before it, so its FFN reads x[0]. In Python, h[-1] is no error."
        )
    return "It must read h[l - 1], the h of the layer before." if "dense" in block else _STREAM
