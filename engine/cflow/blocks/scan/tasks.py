"""The selective scan as tasks: expand, convolve, select, recur and out."""

from collections.abc import Iterator

from cflow.blocks.operators import Operator, Shard, Work
from cflow.blocks.scan.kernel import Channels, convolve, recur
from cflow.blocks.scan.node import Scan
from cflow.kernels.step import F32, share
from cflow.plan.emitter import Buffer, Emitter
from cflow.plan.runs import ACTIVATIONS, KV_CACHE, WEIGHTS, WRITE, Run, activation_runs, run
from cflow.quants.formats import BLOCK


def lower(out: Emitter, node: Scan, x: Buffer) -> Buffer:
    memory = out.plan.states[node.name]
    expanded, selected = out.floats(2 * node.inner), out.floats(node.rank + 2 * node.state)
    u = out.activations(node.inner)
    gated = out.activations(node.inner)
    y = out.floats(node.width)
    operands = Channels(
        step=out.chain.step,
        inner=node.inner,
        state=node.state,
        rank=node.rank,
        taps=node.taps,
        expanded=expanded.ref,
        expanded_stride=expanded.stride,
        selected=selected.ref,
        selected_stride=selected.stride,
        u=u.ref,
        out=gated.ref,
        out_stride=u.stride,
        quantise=out.quantises("select"),
        history=memory,
        states=memory + F32 * node.inner * node.taps,
        sequence_bytes=node.state_bytes(),
        step_weights=out.weights("step"),
        **{
            role: out.weights(role)
            for role in ("convolution", "convolution_bias", "step_bias", "rate", "skip")
        },
    )
    shards = min(len(out.workers()), node.inner // BLOCK)  # by channels, as tokens go in turn
    out.matvec("expand", x, expanded)
    out.emit("convolve", convolve, operands, [expanded], [u], shards=shards)
    out.matvec("select", u, selected)
    operands = operands._replace(quantise=out.quantises("out"))
    out.emit("recur", recur, operands, [expanded, u, selected], [gated], shards=shards)
    out.matvec("out", gated, y)
    out.chain.release(x, expanded, selected, u, gated)
    return y


def _convolve_accesses(op: Channels, shard: Shard) -> Iterator[Run]:
    tables = [(op.convolution, op.taps), (op.convolution_bias, 1)]
    return _channel_runs(op, shard, tables, op.expanded, (op.history, op.taps), op.u)


def _recur_accesses(op: Channels, shard: Shard) -> Iterator[Run]:
    tables = [(op.step_weights, op.rank), (op.step_bias, 1), (op.rate, op.state), (op.skip, 1)]
    z = op.expanded + F32 * op.inner
    yield run(op.selected, F32 * (op.rank + 2 * op.state), ACTIVATIONS)
    yield from _channel_runs(op, shard, tables, z, (op.states, op.state), op.out)


def _channel_runs(
    op: Channels,
    shard: Shard,
    tables: list[tuple[int, int]],
    source: int,
    memory: tuple[int, int],
    target: int,
) -> Iterator[Run]:
    """The shard's channels of each. `tables` and `memory` are (address, values for a channel)."""
    first, last = share(0, op.inner // BLOCK, shard.number, shard.of)
    at, size = F32 * BLOCK * first, F32 * BLOCK * (last - first)
    yield from (run(table + at, size, WEIGHTS, count, F32 * op.inner) for table, count in tables)
    yield run(source + at, size, ACTIVATIONS)
    yield run(memory[0] + at * memory[1], size * memory[1], KV_CACHE)
    yield from activation_runs(target, op.inner // BLOCK, first, last - first, op.quantise, WRITE)


def _recur_work(op: Channels, tokens: int, position: int) -> Work:
    """Each value of the state costs an exp, which is about 8 multiplies. One more updates it, and
    another adds it to the output."""
    values = tokens * op.inner * op.state
    return Work(read_bytes=F32 * values, multiplies=10 * values)


OPERATORS = {
    "convolve": Operator(_convolve_accesses),
    "recur": Operator(_recur_accesses, _recur_work),
}
