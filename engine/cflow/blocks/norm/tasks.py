"""A norm: (x - mean) / sqrt(variance + eps) * gain + bias. An RMS norm has no mean and no bias.

Every block starts with this task. A norm that is a node of its own is a block with no other task.
"""

from collections.abc import Iterator, Sequence

from cflow.blocks.norm.kernel import AddNorm, add_norm
from cflow.blocks.norm.node import Norm
from cflow.blocks.operators import Operator, Shard
from cflow.blocks.sum import tasks as sums
from cflow.blocks.sum.node import Sum
from cflow.kernels.step import F32, FLOATS
from cflow.model.nodes import Block
from cflow.plan.emitter import Buffer, Emitter
from cflow.plan.runs import WEIGHTS, WRITE, Run, activation_runs, run
from cflow.quants.formats import BLOCK


def lower(out: Emitter, node: Norm, x: Buffer) -> Buffer:
    return x


def normalise(out: Emitter, block: Block, value: Buffer, matrix: str | None) -> Buffer:
    """norm(value), stored as the block's `matrix` wants its input, or else as plain floats."""
    operands = sums.operands(out, block.input_width, [sums.Term(value)], None)
    return _emit(out, block, matrix, operands, [value], [])


def normalise_apart(out: Emitter, block: Block, value: Buffer, gain: str, scale: float) -> Buffer:
    """scale * rms_norm(value) as floats, with the `gain` of that role: a block's second norm."""
    x = out.activations(block.input_width)
    operands = sums.operands(out, block.input_width, [sums.Term(value)], None)._replace(
        gain=out.weights(gain), eps=block.norm_eps, out_scale=scale, out=x.ref, out_stride=x.stride
    )
    out.emit("norm", add_norm, operands, [value], [x])
    return x


def add_and_normalise(
    out: Emitter, block: Block, terms: Sequence[sums.Term], node: Sum, matrix: str | None
) -> tuple[Buffer, Buffer]:
    """A sum and its norm, from one task."""
    total = out.floats(block.input_width)
    operands = sums.operands(out, block.input_width, terms, total, node.scale, node.scalar)
    # The sum's other readers may need more of the tokens than this block does.
    operands = operands._replace(outputs_only=int(node.name in out.plan.for_outputs))
    return total, _emit(out, block, matrix, operands, [term.value for term in terms], [total])


def _emit(
    out: Emitter,
    block: Block,
    matrix: str | None,
    operands: AddNorm,
    reads: Sequence[Buffer],
    writes: Sequence[Buffer],
) -> Buffer:
    x = out.activations(block.input_width) if matrix else out.floats(block.input_width)
    operands = operands._replace(
        norm_width=block.norm_width,
        gain=out.weights("norm"),
        bias=out.weights("norm_bias"),
        eps=block.norm_eps,
        out_scale=block.input_scale,
        out=x.ref,
        out_stride=x.stride,
        quantise=out.quantises(matrix) if matrix else FLOATS,
    )
    out.emit("norm", add_norm, operands, reads, [*writes, x])
    return x


def _accesses(op: AddNorm, shard: Shard) -> Iterator[Run]:
    quant_blocks = -(-op.width // BLOCK)
    yield from sums.accesses(op, shard)
    yield from (run(at, F32 * op.norm_width, WEIGHTS) for at in (op.gain, op.bias) if at)
    for quantise in {FLOATS, op.quantise}:
        yield from activation_runs(op.out, quant_blocks, 0, quant_blocks, quantise, WRITE)


OPERATORS = {"norm": Operator(_accesses)}
