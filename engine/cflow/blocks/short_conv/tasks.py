"""A short convolution as three tasks: expand, gate and out."""

from collections.abc import Iterator

from cflow.blocks.operators import Operator, Shard
from cflow.blocks.short_conv.kernel import GatedConvolution, gate_and_convolve, ring_address
from cflow.blocks.short_conv.node import ShortConv
from cflow.kernels.step import F32, StepToken, share
from cflow.plan.emitter import Buffer, Emitter
from cflow.plan.runs import ACTIVATIONS, KV_CACHE, WEIGHTS, WRITE, Run, activation_runs, run
from cflow.quants.formats import BLOCK


def lower(out: Emitter, node: ShortConv, x: Buffer) -> Buffer:
    channels = node.input_width
    expanded, gated, y = out.floats(3 * channels), out.activations(channels), out.floats(node.width)
    operands = GatedConvolution(
        step=out.chain.step,
        channels=channels,
        taps=node.taps,
        expanded=expanded.ref,
        expanded_stride=expanded.stride,
        table=out.weights("convolution"),
        bias=out.weights("convolution_bias"),
        rings=out.plan.states[node.name],
        kept_positions=node.kept_positions,
        position_bytes=node.position_bytes,
        out=gated.ref,
        out_stride=gated.stride,
        quantise=out.quantises("out"),
    )
    shards = min(len(out.workers()), -(-channels // BLOCK))  # by channels, as tokens go in turn
    out.matvec("expand", x, expanded)
    out.emit("gate", gate_and_convolve, operands, [expanded], [gated], shards=shards)
    out.matvec("out", gated, y)
    out.chain.release(x, expanded, gated)
    return y


def _accesses(op: GatedConvolution, shard: Shard) -> Iterator[Run]:
    blocks, row_bytes = -(-op.channels // BLOCK), F32 * op.channels
    first, last = share(0, blocks, shard.number, shard.of)
    at, size = F32 * BLOCK * first, F32 * BLOCK * (last - first)
    token = StepToken(shard.moment.token, shard.moment.position, 0)
    yield run(op.expanded + at, size, ACTIVATIONS, 3, row_bytes)
    yield run(ring_address(op, token, 0) + at, size, WRITE)
    yield run(op.table + at, size, WEIGHTS, op.taps, row_bytes)
    if op.bias:
        yield run(op.bias + at, size, WEIGHTS)
    for ago in range(min(op.taps, token.position + 1)):
        yield run(ring_address(op, token, ago) + at, size, KV_CACHE)
    yield from activation_runs(op.out, blocks, first, last - first, op.quantise, WRITE)


OPERATORS = {"gate": Operator(_accesses)}
