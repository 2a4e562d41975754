"""The output head as one task."""

from cflow.blocks.head.node import Head
from cflow.blocks.operators import Operator
from cflow.plan.emitter import Buffer, Emitter


def lower(out: Emitter, node: Head, x: Buffer) -> Buffer:
    logits = out.floats(node.width)
    out.matvec("table", x, logits)
    return logits


OPERATORS: dict[str, Operator] = {}
