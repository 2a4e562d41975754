"""Specs with one kind of work and nothing else, so that it can be timed or simulated alone."""

from collections.abc import Callable
from typing import Any

from cflow.errors import check_int
from cflow.model.net import Net, Value
from cflow.model.nodes import MAX_WIDTH
from cflow.model.spec import ModelSpec


def one_matrix(rows: int, columns: int) -> ModelSpec:
    """Nothing but a head, so that one matvec runs as it does inside any model."""

    def head_alone(net: Net) -> Value:
        return net.head(net.embedding())

    return ModelSpec(
        name=f"{rows}×{columns}",
        wiring=head_alone,
        vocab_size=check_int("rows", rows, 1, MAX_WIDTH),
        width=check_int("columns", columns, 1, MAX_WIDTH),
        layers=1,
        heads=1,
        dense_width=0,
    )


def only_blocks(block: Callable[[Net, Value], Value], **shape: Any) -> ModelSpec:
    """A residual stack of one block, such as `Net.dense`."""

    def stack(net: Net) -> Value:
        x = net.embedding()
        for _ in net.layers():
            x = x + block(net, x)
        return net.head(x)

    shape.setdefault("dense_width", 0)
    return ModelSpec(wiring=stack, heads=1, **shape)
