"""A dense FFN as two tasks. The first applies the activation function too."""

from cflow.blocks.dense.node import Dense
from cflow.blocks.operators import Operator
from cflow.plan.emitter import Buffer, Emitter


def lower(out: Emitter, node: Dense, x: Buffer) -> Buffer:
    gate_up = out.floats(out.entries["gate_up"].fused.rows)
    hidden = out.activations(node.hidden)
    y = out.floats(node.width)
    out.matvec("gate_up", x, gate_up, hidden=hidden)
    out.matvec("down", hidden, y)
    out.chain.release(x, gate_up, hidden)
    return y


OPERATORS: dict[str, Operator] = {}  # matrix products and the norm need no entry
