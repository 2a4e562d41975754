"""Lesson 1's exercise: `forward(ids, embedding, layers, head)`, held to `reference_logits`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import cflow
from cflow_lab.course.coding.trial import (
    Case,
    Function,
    MistakeError,
    expect,
    is_close,
    numbers_in,
    recognise,
    result_of,
)

Layers = Sequence[Sequence[Function]]


def try_forward_pass(function: Function) -> None:
    model = cflow.load("standard")
    random, blocks = np.random.default_rng(1), _blocks_of(model)
    texts = [random.integers(model.spec.vocab_size, size=n).tolist() for n in (7, 1, 19)]
    cases = [Case(f"a text of length {len(ids)}", {"ids": ids, **blocks}) for ids in texts]
    results = [numbers_in(result_of(function, case), "an array of logits") for case in cases]
    rights = [cflow.reference_logits(model, ids)[-1] for ids in texts]
    if all(map(is_close, results, rights)):
        return
    first = results[0]
    expect(
        first.shape[-1:] != (model.spec.width,),
        "That is the residual stream. The output head turns it into logits.",
    )
    expect(
        first.shape == rights[0].shape,
        f"Your result has the shape {first.shape}. Return only the last token's row of logits, "
        f"whose shape is {rights[0].shape}.",
    )
    expect(not is_close(first.sum(), 1), "Those are probabilities. Leave out the softmax.")
    recognise(results, cases, _SLIPS)
    raise MistakeError(
        "Your logits are not the model's. In every layer, each of the three blocks in turn reads "
        "the stream, and its result is added to the stream once."
    )


def _blocks_of(model: cflow.Model) -> dict[str, Any]:
    """The arguments that a student is given, apart from the text."""
    graph, source = model.spec.graph, model.weights.source

    def block(name: str) -> Function:
        node = graph[name]
        weights = {role: source.floats(tensor) for role, tensor in node.tensors().items()}
        return lambda x: node.forward(weights, np.atleast_2d(x)).reshape(*np.shape(x)[:-1], -1)

    kinds = ("attention", "dense", "experts")
    return {
        "embedding": source.floats(graph["embedding"].tensors()["table"]),
        "layers": [[block(f"{kind}.{l}") for kind in kinds] for l in range(model.spec.layers)],
        "head": block("head"),
    }


def _wrong_pass(
    ids: list[int],
    embedding: np.ndarray,
    layers: Layers,
    head: Function,
    *,
    tokens: slice = slice(None),
    used_layers: slice = slice(None),
    used_blocks: slice = slice(None),
    adds: bool = True,
    takes_turns: bool = True,
) -> Any:
    """A forward pass in which each option makes one mistake."""
    x = embedding[ids[tokens]]
    for layer in layers[used_layers]:
        start = x
        for block in layer[used_blocks]:
            x = adds * x + block(x if takes_turns else start)
    return head(x)[-1]


_SLIPS = {
    "A block's result is added to the stream, and does not replace it.": partial(
        _wrong_pass, adds=False
    ),
    "Each block must read the stream after the block before has added to it.": partial(
        _wrong_pass, takes_turns=False
    ),
    "Only the last token went in, but attention needs the earlier ones too.": partial(
        _wrong_pass, tokens=slice(-1, None)
    ),
    "Those are the first token's logits. Take the last row.": partial(_wrong_pass, tokens=slice(1)),
    "Only one layer ran. Is `return` inside the loop?": partial(_wrong_pass, used_layers=slice(1)),
    "The experts are missing. A layer has three blocks.": partial(
        _wrong_pass, used_blocks=slice(2)
    ),
}
