"""A dense FFN: y = down(f(gate x) * up x)."""

from cflow.blocks.kind import Kind, all_bytes, matrix_weights
from cflow.model.nodes import Dense
from cflow.plan.emitter import Buffer, Emitter


def lower(out: Emitter, node: Dense, x: Buffer) -> Buffer:
    gate_up = out.floats(out.entries["gate_up"].fused.rows)
    hidden = out.activations(node.hidden)
    y = out.floats(node.width)
    out.matvec("gate_up", x, gate_up, hidden=hidden)
    out.matvec("down", hidden, y)
    out.chain.release(x, gate_up, hidden)
    return y


KIND = Kind(
    lower=lower,
    operators={},
    weight_bytes=all_bytes,
    paper_weights=matrix_weights,
    first_matrix="gate_up",
    streamable=True,
)
