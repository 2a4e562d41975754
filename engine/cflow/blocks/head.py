"""The head: logits = table x."""

from cflow.blocks.kind import Kind, all_bytes, not_counted
from cflow.model.nodes import Head
from cflow.plan.emitter import Buffer, Emitter


def lower(out: Emitter, node: Head, x: Buffer) -> Buffer:
    logits = out.floats(node.width)
    out.matvec("table", x, logits)
    return logits


KIND = Kind(
    lower=lower,
    operators={},
    weight_bytes=all_bytes,
    paper_weights=not_counted,
    first_matrix="table",
)
