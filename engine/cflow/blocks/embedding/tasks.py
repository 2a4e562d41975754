"""The embedding as tasks: one for each table, and a sum if there are two tables or a scale."""

from collections.abc import Iterator

from cflow.blocks.embedding.kernel import Embed, embed_kernel, embedding_block
from cflow.blocks.embedding.node import Embedding
from cflow.blocks.operators import Operator, Shard
from cflow.blocks.sum import tasks as sums
from cflow.plan.emitter import Buffer, Emitter, tiling_of
from cflow.plan.runs import WEIGHTS, WRITE, Run, run
from cflow.weights.tiles import PANEL


def lower(out: Emitter, node: Embedding) -> Buffer:
    rows = [_look_up(out, role) for role in node.tensors()]
    if len(rows) == 1 and node.scale == 1:
        return rows[0]
    y = sums.add(out, [sums.Term(row) for row in rows], node.scale)
    out.chain.release(*rows)
    return y


def _look_up(out: Emitter, role: str) -> Buffer:
    tile = out.plan.layout.tile
    y = out.floats(out.node.width)
    operands = Embed(
        step=out.chain.step,
        table=out.weights(role),
        by_position=int(role == "positions"),
        panel_rows=1 if isinstance(tile, str) else PANEL,
        out=y.ref,
        out_stride=y.stride,
        tiling=tiling_of(out.entries[role].sections[0], tile),
    )
    out.emit("embed", embed_kernel(out.entries[role].quant), operands, [], [y])
    return y


def _accesses(op: Embed, shard: Shard) -> Iterator[Run]:
    size = op.panel_rows * op.tiling.panel_block_bytes // PANEL
    row = shard.moment.position if op.by_position else shard.moment.token
    for block in range(op.tiling.blocks):
        yield run(embedding_block(op, row, block), size, WEIGHTS)
    yield run(op.out, 128 * op.tiling.blocks, WRITE)


OPERATORS = {"embed": Operator(_accesses)}
