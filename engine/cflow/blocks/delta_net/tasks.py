"""Gated DeltaNet as tasks: expand and control side by side, then convolve, recur and out."""

from collections.abc import Iterator

from cflow.blocks.delta_net.kernel import DeltaHeads, delta_rule, round_address, vectors_of
from cflow.blocks.delta_net.node import FOLD_POSITIONS, DeltaNet
from cflow.blocks.operators import Operator, Shard, Work
from cflow.blocks.short_conv.tasks import CONVOLUTION, convolution
from cflow.host.memory import round_up
from cflow.kernels.step import F32, FLOATS, share
from cflow.plan.emitter import Buffer, Emitter
from cflow.plan.runs import ACTIVATIONS, KV_CACHE, WEIGHTS, WRITE, Run, activation_runs, run
from cflow.quants.formats import BLOCK


def lower(out: Emitter, node: DeltaNet, x: Buffer) -> Buffer:
    expanded, controls = (out.floats(out.entries[role].fused.rows) for role in node.fusions())
    out.matvec("expand", x, expanded)
    out.matvec("control", x, controls)
    mixed = convolution(out, node, node.ring, expanded)
    gated, y = out.activations(node.value_width), out.floats(node.width)
    delta_at = F32 * round_up(node.key_dim, BLOCK)
    operands = DeltaHeads(
        step=out.chain.step,
        key_heads=node.key_heads,
        value_heads=node.value_heads,
        key_dim=node.key_dim,
        value_dim=node.value_dim,
        alternate=int(node.alternate),
        mixed=mixed.ref,
        mixed_stride=mixed.stride,
        gates=expanded.ref + F32 * node.ring.channels,
        gates_stride=expanded.stride,
        controls=controls.ref,
        controls_stride=controls.stride,
        step_bias=out.weights("step_bias"),
        rate=out.weights("rate"),
        gain=out.weights("value_norm"),
        eps=node.norm_eps,
        rounds=out.plan.states[node.name] + node.ring.size_bytes,
        sequence_bytes=node.state_bytes(),
        matrix_bytes=node.matrix_bytes,
        update_bytes=node.update_bytes,
        delta_at=delta_at,
        alpha_at=delta_at + F32 * round_up(node.value_dim, BLOCK),
        out=gated.ref,
        out_stride=gated.stride,
        quantise=out.quantises("out"),
    )
    # Workers can take heads apart only if no quant block lies across two of them.
    shards = 1 if node.value_dim % BLOCK else min(len(out.workers()), node.value_heads)
    out.emit("recur", delta_rule, operands, [expanded, controls, mixed], [gated], shards=shards)
    out.matvec("out", gated, y)
    out.chain.release(x, expanded, controls, mixed, gated)
    return y


def _recur_accesses(op: DeltaHeads, shard: Shard) -> Iterator[Run]:
    position = shard.moment.position
    earlier_bytes = position % FOLD_POSITIONS * op.update_bytes
    first, last = share(0, op.value_heads, shard.number, shard.of)
    yield run(op.controls, 2 * F32 * op.value_heads, ACTIVATIONS)
    yield from (run(table, F32 * op.value_heads, WEIGHTS) for table in (op.step_bias, op.rate))
    yield run(op.gain, F32 * op.value_dim, WEIGHTS)
    for head in range(first, last):
        q, k, v = vectors_of(op, 0, head)
        gate, here = op.gates + F32 * head * op.value_dim, round_address(op, 0, head, position)
        yield from (run(at, F32 * op.key_dim, ACTIVATIONS) for at in (q, k))
        yield from (run(at, F32 * op.value_dim, ACTIVATIONS) for at in (v, gate))
        yield run(here + op.matrix_bytes + earlier_bytes, op.update_bytes, WRITE)
        if earlier_bytes:
            yield run(here + op.matrix_bytes, earlier_bytes, KV_CACHE)
        if position >= FOLD_POSITIONS:
            yield run(here, op.matrix_bytes, KV_CACHE)
        if (position + 1) % FOLD_POSITIONS == 0:
            yield run(round_address(op, 0, head, position + 1), op.matrix_bytes, WRITE)
    blocks, start = -(-op.value_heads * op.value_dim // BLOCK), first * op.value_dim // BLOCK
    count = -(-last * op.value_dim // BLOCK) - start
    for quantise in {FLOATS, op.quantise}:
        yield from activation_runs(op.out, blocks, start, count, quantise, WRITE)


def _recur_work(op: DeltaHeads, tokens: int, position: int) -> Work:
    """Each value of S is read once, and multiplied for k and for q. The fold comes to one more
    multiply a token."""
    size = tokens * op.value_heads * op.matrix_bytes
    return Work(read_bytes=size, multiplies=3 * size // F32, sharers=2)


OPERATORS = {"convolve": CONVOLUTION, "recur": Operator(_recur_accesses, _recur_work)}
