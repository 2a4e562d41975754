"""A short convolution as three tasks: expand, gate and out. Other mixers borrow the second."""

from collections.abc import Iterator

from cflow.blocks.operators import Operator, Shard
from cflow.blocks.short_conv.kernel import Convolution, convolve
from cflow.blocks.short_conv.node import Ring, ShortConv
from cflow.kernels.step import F32, FLOATS, share
from cflow.model.nodes import Mixer
from cflow.plan.emitter import Buffer, Emitter
from cflow.plan.runs import ACTIVATIONS, KV_CACHE, WEIGHTS, WRITE, Run, activation_runs, run
from cflow.quants.formats import BLOCK


def lower(out: Emitter, node: ShortConv, x: Buffer) -> Buffer:
    expanded, y = out.floats(3 * node.input_width), out.floats(node.width)
    out.matvec("expand", x, expanded)
    gated = convolution(out, node, node.ring, expanded, out.quantises("out"), gated=True)
    out.matvec("out", gated, y)
    out.chain.release(x, expanded, gated)
    return y


def convolution(
    out: Emitter, node: Mixer, ring: Ring, x: Buffer, quantise: int = FLOATS, *, gated: bool = False
) -> Buffer:
    """Write the task that convolves the first values of `x`, for a mixer whose state begins with
    this ring."""
    y = out.activations(ring.channels)
    operands = Convolution(
        step=out.chain.step,
        channels=ring.channels,
        taps=ring.taps,
        gated=int(gated),
        x=x.ref,
        x_stride=x.stride,
        table=out.weights("convolution"),
        bias=out.weights("convolution_bias"),
        ring=out.plan.states[node.name],
        sequence_bytes=node.state_bytes(out.options.context, out.options.kv_bytes),
        kept_positions=ring.kept_positions,
        position_bytes=ring.position_bytes,
        out=y.ref,
        out_stride=y.stride,
        quantise=quantise,
    )
    shards = min(len(out.workers()), -(-ring.channels // BLOCK))  # by channels: tokens go in turn
    out.emit("gate" if gated else "convolve", convolve, operands, [x], [y], shards=shards)
    return y


def _accesses(op: Convolution, shard: Shard) -> Iterator[Run]:
    blocks, row_bytes = -(-op.channels // BLOCK), F32 * op.channels
    first, last = share(0, blocks, shard.number, shard.of)
    at, size = F32 * BLOCK * first, F32 * BLOCK * (last - first)
    position = shard.moment.position
    places = [
        op.ring + (position - ago) % op.kept_positions * op.position_bytes + at
        for ago in range(min(op.taps, position + 1))
    ]
    yield run(op.x + at, size, ACTIVATIONS, 3 if op.gated else 1, row_bytes)
    yield run(places[0], size, WRITE)
    yield run(op.table + at, size, WEIGHTS, op.taps, row_bytes)
    if op.bias:
        yield run(op.bias + at, size, WEIGHTS)
    yield from (run(place, size, KV_CACHE) for place in places)
    for quantise in {FLOATS, op.quantise}:
        yield from activation_runs(op.out, blocks, first, last - first, quantise, WRITE)


CONVOLUTION = Operator(_accesses)
OPERATORS = {"gate": CONVOLUTION}
