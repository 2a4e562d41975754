"""The output head as one task, and a second if its logits have a soft cap."""

from collections.abc import Iterator

from cflow.blocks.head.kernel import SoftCap, soft_cap
from cflow.blocks.head.node import Head
from cflow.blocks.operators import Operator, Shard, Work
from cflow.kernels.step import F32, share
from cflow.plan.emitter import Buffer, Emitter
from cflow.plan.runs import ACTIVATIONS, WRITE, Run, run
from cflow.quants.formats import BLOCK

_SMALL_TASK_BLOCKS = 64  # capping so many blocks of logits is counted as one small task


def lower(out: Emitter, node: Head, x: Buffer) -> Buffer:
    logits = out.floats(node.width)
    out.matvec("table", x, logits)
    if node.logit_cap:
        blocks = -(-node.width // BLOCK)
        operands = SoftCap(
            out.chain.step, out.outputs_only, blocks, logits.ref, logits.stride, node.logit_cap
        )
        shards = min(len(out.workers()), -(-blocks // _SMALL_TASK_BLOCKS))
        out.emit("soft cap", soft_cap, operands, [logits], [logits], shards=shards)
    return logits


def _accesses(op: SoftCap, shard: Shard) -> Iterator[Run]:
    first, last = share(0, op.blocks, shard.number, shard.of)
    for cause in (ACTIVATIONS, WRITE):
        yield run(op.logits + F32 * BLOCK * first, F32 * BLOCK * (last - first), cause)


def _work(op: SoftCap, tokens: int, position: int) -> Work:
    return Work(small_tasks=tokens * op.blocks // _SMALL_TASK_BLOCKS)


OPERATORS = {"soft cap": Operator(_accesses, _work)}
