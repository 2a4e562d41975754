"""A dense FFN as two tasks. The first applies the activation function too.

A shared expert has two more: one scores the token, and the other scales the output by that.
"""

from collections.abc import Iterator

from cflow.blocks.dense.kernel import GateOutput, gate_output
from cflow.blocks.dense.node import Dense
from cflow.blocks.operators import Operator, Shard
from cflow.kernels.step import F32
from cflow.plan.emitter import Buffer, Emitter
from cflow.plan.runs import ACTIVATIONS, WRITE, Run, run


def lower(out: Emitter, node: Dense, x: Buffer) -> Buffer:
    gate_up = out.floats(out.entries["gate_up"].fused.rows)
    hidden = out.activations(node.hidden)
    y = out.floats(node.width)
    scores = out.floats(1) if node.shared_expert else None
    if scores:
        out.matvec("output_gate", x, scores)
    out.matvec("gate_up", x, gate_up, hidden=hidden)
    out.matvec("down", hidden, y)
    if scores:
        operands = GateOutput(
            out.chain.step, out.outputs_only, node.width, scores.ref, scores.stride, y.ref, y.stride
        )
        out.emit("gate_output", gate_output, operands, [scores, y], [y])
        out.chain.release(scores)
    out.chain.release(x, gate_up, hidden)
    return y


def _accesses(op: GateOutput, shard: Shard) -> Iterator[Run]:
    yield run(op.scores, F32, ACTIVATIONS)
    yield run(op.y, F32 * op.width, ACTIVATIONS)
    yield run(op.y, F32 * op.width, WRITE)


OPERATORS = {"gate_output": Operator(_accesses)}
