"""A projection as one task."""

from cflow.blocks.operators import Operator
from cflow.blocks.projection.node import Projection
from cflow.plan.emitter import Buffer, Emitter


def lower(out: Emitter, node: Projection, x: Buffer) -> Buffer:
    y = out.floats(node.width)
    out.matvec("matrix", x, y)
    out.chain.release(x)
    return y


OPERATORS: dict[str, Operator] = {}
