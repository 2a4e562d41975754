"""A whole model in plain NumPy. Read this file first.

A model is a graph of nodes. Each node reads the outputs of earlier ones, and the last gives the
logits: a score for each token that could come next. An ordinary transformer is this graph:

    x = Embedding(ids)
    for each layer:
        h = x + Attention(norm(x))      blocks/attention/node.py
        x = h + Dense(norm(h))          blocks/dense/node.py
    logits = Head(norm(x))              blocks/head/node.py

`model/wirings.py` writes such graphs, and the loop below runs any of them. It computes all
positions at once, and keeps nothing. The engine gives the same logits one token at a time, and is
faster because it keeps each layer's keys and values, and multiplies weights as they are stored.
"""

from typing import Any

from cflow.model.maths import Floats, Weights
from cflow.model.nodes import Node
from cflow.text.prompts import Prompt, prompt_ids
from cflow.weights.model import Model, check_model
from cflow.weights.sources import Source

MAX_POSITIONS = 8192  # attention takes memory in proportion to the square of this


def reference_logits(model: Model, ids: Prompt) -> Floats:
    """The logits for the token after each of `ids`, as float32 [position, vocabulary].

    Quantised weights are turned back into floats, one node at a time. The engine also rounds the
    activations and the KV cache of a quantised model, so its logits then differ a little.
    """
    check_model(model)
    graph = model.spec.graph
    ids = prompt_ids(model, ids, graph.context_within(MAX_POSITIONS))

    values: dict[str, Floats] = {}  # each node's output, [position, width]
    for node in graph.nodes:  # a node comes after its inputs
        inputs: list[Any] = [values[name] for name in node.inputs] or [ids]  # the embedding's
        if node.lender:  # such as attention that reads an earlier layer's keys and values
            lender = graph[node.lender]
            w = weights_of(lender, model.weights.source)
            inputs.append(lender.lend(w, values[lender.inputs[0]]))
        values[node.name] = node.forward(weights_of(node, model.weights.source), *inputs)
    return values[graph.nodes[-1].name]


def weights_of(node: Node, source: Source) -> Weights:
    """A node's weights as floats, by their roles, such as "query" or "down"."""
    return {role: source.floats(tensor) for role, tensor in node.tensors().items()}
