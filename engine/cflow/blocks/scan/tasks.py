"""The selective scan as tasks: expand, convolve, select, recur and out."""

from collections.abc import Iterator

from cflow.blocks.operators import Operator, Shard, Work
from cflow.blocks.scan.kernel import Channels, recur
from cflow.blocks.scan.node import Scan
from cflow.blocks.short_conv.tasks import CONVOLUTION, convolution
from cflow.kernels.step import F32, share
from cflow.plan.emitter import Buffer, Emitter
from cflow.plan.runs import ACTIVATIONS, KV_CACHE, WEIGHTS, WRITE, Run, activation_runs, run
from cflow.quants.formats import BLOCK


def lower(out: Emitter, node: Scan, x: Buffer) -> Buffer:
    expanded, selected = out.floats(2 * node.inner), out.floats(node.rank + 2 * node.state)
    gated = out.activations(node.inner)
    y = out.floats(node.width)
    out.matvec("expand", x, expanded)
    u = convolution(out, node, node.ring, expanded, out.quantises("select"))
    out.matvec("select", u, selected)
    operands = Channels(
        step=out.chain.step,
        inner=node.inner,
        state=node.state,
        rank=node.rank,
        expanded=expanded.ref,
        expanded_stride=expanded.stride,
        selected=selected.ref,
        selected_stride=selected.stride,
        u=u.ref,
        out=gated.ref,
        out_stride=u.stride,
        quantise=out.quantises("out"),
        states=out.plan.states[node.name] + node.ring.size_bytes,
        sequence_bytes=node.state_bytes(),
        step_weights=out.weights("step"),
        **{role: out.weights(role) for role in ("step_bias", "rate", "skip")},
    )
    shards = min(len(out.workers()), node.inner // BLOCK)  # by channels, as tokens go in turn
    out.emit("recur", recur, operands, [expanded, u, selected], [gated], shards=shards)
    out.matvec("out", gated, y)
    out.chain.release(x, expanded, selected, u, gated)
    return y


def _recur_accesses(op: Channels, shard: Shard) -> Iterator[Run]:
    tables = [(op.step_weights, op.rank), (op.step_bias, 1), (op.rate, op.state), (op.skip, 1)]
    first, last = share(0, op.inner // BLOCK, shard.number, shard.of)
    at, size = F32 * BLOCK * first, F32 * BLOCK * (last - first)
    yield run(op.selected, F32 * (op.rank + 2 * op.state), ACTIVATIONS)
    yield from (run(table + at, size, WEIGHTS, count, F32 * op.inner) for table, count in tables)
    yield run(op.expanded + F32 * op.inner + at, size, ACTIVATIONS)
    yield run(op.states + at * op.state, size * op.state, KV_CACHE)
    yield from activation_runs(op.out, op.inner // BLOCK, first, last - first, op.quantise, WRITE)


def _recur_work(op: Channels, tokens: int, position: int) -> Work:
    """Each value of the state costs an exp, which is about 8 multiplies. One more updates it, and
    another adds it to the output."""
    values = tokens * op.inner * op.state
    return Work(read_bytes=F32 * values, multiplies=10 * values)


OPERATORS = {"convolve": CONVOLUTION, "recur": Operator(_recur_accesses, _recur_work)}
