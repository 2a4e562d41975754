"""A per-layer embedding as three tasks: gate, multiply and down."""

from collections.abc import Iterator

from cflow.blocks.layer_embedding.kernel import GatedPart, gate_part
from cflow.blocks.layer_embedding.node import LayerEmbedding
from cflow.blocks.operators import Operator, Shard
from cflow.kernels.step import F32
from cflow.plan.emitter import Buffer, Emitter
from cflow.plan.runs import ACTIVATIONS, WRITE, Run, activation_runs, run
from cflow.quants.formats import BLOCK
from cflow.simd.maths import FUNCTIONS


def lower(out: Emitter, node: LayerEmbedding, x: Buffer, p: Buffer) -> Buffer:
    gate, hidden, y = out.floats(node.hidden), out.activations(node.hidden), out.floats(node.width)
    operands = GatedPart(
        step=out.chain.step,
        outputs_only=out.outputs_only,
        width=node.hidden,
        function=FUNCTIONS.index(node.function),
        gate=gate.ref,
        gate_stride=gate.stride,
        part=p.ref + F32 * node.columns.start,
        part_stride=p.stride,
        out=hidden.ref,
        out_stride=hidden.stride,
        quantise=out.quantises("down"),
    )
    out.matvec("gate", x, gate)
    out.emit("multiply", gate_part, operands, [gate, p], [hidden])
    out.matvec("down", hidden, y)
    out.chain.release(x, gate, hidden)
    return y


def _accesses(op: GatedPart, shard: Shard) -> Iterator[Run]:
    blocks = -(-op.width // BLOCK)
    yield from (run(vector, F32 * op.width, ACTIVATIONS) for vector in (op.gate, op.part))
    yield from activation_runs(op.out, blocks, 0, blocks, op.quantise, WRITE)


OPERATORS = {"multiply": Operator(_accesses)}
