"""Attention as tasks.

They are qkv, rope (which also adds the token's key and value to the cache), attend (over
segments of the cache), merge (of the segments' results) and out. In a step of many tokens, attend
does the merging too.
"""

import math
from collections.abc import Iterator

from cflow.blocks.attention import kv_cache as kv
from cflow.blocks.attention.kernel import attend_kernel, lanes_together, merge, queries_together
from cflow.blocks.attention.node import Attention
from cflow.blocks.operators import Operator, Shard, Work
from cflow.host.memory import round_up
from cflow.kernels.step import F32, share
from cflow.plan.emitter import Buffer, Emitter
from cflow.plan.plan import Plan
from cflow.plan.runs import ACTIVATIONS, KV_CACHE, WRITE, Run, activation_runs, run
from cflow.quants.formats import BLOCK

_ATTEND_UNITS = 16  # KV heads times segments: how many workers one token's attention can occupy
_SHARD_TOKENS = 8  # of a prompt. They share each chunk of the KV cache while it is in L1


def lower(out: Emitter, node: Attention, x: Buffer) -> Buffer:
    options = out.options
    fused = out.entries["qkv"].fused
    group = node.heads // node.kv_heads
    padded = round_up(node.head_dim, BLOCK)
    segments = -(-_ATTEND_UNITS // node.kv_heads)
    qkv = out.floats(fused.rows)
    queries = out.buffer("queries", F32 * node.kv_heads * (group + 2) * padded)
    pieces = out.buffer("pieces", node.heads * segments * (kv.STATE_BYTES + F32 * padded))
    mixed = out.activations(node.heads * node.head_dim)
    y = out.floats(node.width)
    table, frequencies = _rope_constants(out.plan, node)
    late_rope = out.buffer("angles", F32 * node.kv_heads * node.rope_dims if frequencies else 0)
    round_rows = node.fusions()["qkv"]
    heads = kv.Heads(
        step=out.chain.step,
        outputs_only=out.outputs_only,
        first_head=0,
        last_head=node.kv_heads,
        by_tokens=0,
        kv_heads=node.kv_heads,
        group=group,
        head_dim=node.head_dim,
        padded_dim=padded,
        qkv=qkv.ref + F32 * round_rows.get("gate", 0),
        qkv_stride=qkv.stride,
        qkv_head_bytes=F32 * fused.round_rows,
        projected=len(round_rows.keys() & {"key", "value"}),
        gate=qkv.ref if node.output_gate else 0,
        sinks=out.weights("sinks"),
        query_gain=out.weights("query_norm"),
        key_gain=out.weights("key_norm"),
        norm_all_heads=int(node.qk_norm == "all"),
        value_norm=int(node.value_norm),
        eps=node.norm_eps,
        query_growth=node.query_growth,
        query_growth_positions=node.query_growth_positions,
        score_divisor=1 / node.score_scale if node.score_scale else math.sqrt(node.head_dim),
        rope=table,
        late_rope=late_rope.ref,
        frequencies=frequencies,
        rope_gain=node.rope_gain,
        rope_pairs=node.rope_dims // 2,
        queries=queries.ref,
        cache=out.plan.states[node.kv_from or node.name],
        value_bytes=options.kv_bytes,
        head_bytes=node.head_bytes(options.context, options.kv_bytes),
        chunks=node.cached_chunks(options.context),
        strided=int(options.kv_layout == "strided"),
        window=node.window or options.context,
        segments=segments,
        pieces=pieces.ref,
        merge_kernel=0,
        out=mixed.ref,
        out_stride=mixed.stride,
        out_blocks=out.entries["out"].fused.blocks,
        quantise=out.quantises("out"),
    )
    place = kv.place_kernel(options.kv_bytes, bool(node.qk_norm or node.value_norm))
    attend = attend_kernel(options.kv_bytes, group, padded)
    workers = out.workers(attention=True)
    for part, team in _head_parts(out, node):
        # Each part waits only for its own heads, so no worker waits for all the others.
        rows = range(part.start * fused.round_rows, part.stop * fused.round_rows)
        owners = team if team.start in out.workers() and team != workers else None
        task = out.matvec("qkv", x, qkv, rows=rows, owner=owners)
        operands = heads._replace(first_head=part.start, last_head=part.stop)
        rope_shards, attend_shards, merge_shards = _shards(node, part, team, out.plan.tokens)
        attended = [pieces] if merge_shards else [pieces, mixed]
        if not merge_shards:
            operands = operands._replace(by_tokens=1, merge_kernel=out.plan.kernel(merge))
        placing = operands
        if options.kv_bytes == kv.INT8_BYTES:  # a key needs its anchor, so tokens go in order
            placing, rope_shards = operands._replace(by_tokens=0), min(len(team), len(part))
        for operator, kernel, given, source, targets, shards in (
            ("rope", place, placing, qkv, [queries, late_rope], rope_shards),
            ("attend", attend, operands, queries, attended, attend_shards),
            ("merge", merge, operands, pieces, [mixed], merge_shards),
        ):
            if shards:
                task = out.emit(
                    operator, kernel, given, [source, qkv], targets, shards=shards,
                    workers=workers, owner=None if team == workers else team[:shards], waits=[task],
                )  # fmt: skip
    out.matvec("out", mixed, y)
    out.chain.release(x, qkv, late_rope, queries, pieces, mixed)
    return y


def _rope_constants(plan: Plan, node: Attention) -> tuple[int, int]:
    """RoPE's table, and its frequencies if the context goes beyond the table, or else 0."""
    key = node.rope_theta, node.rope_dims, node.rope_scaling, node.rope_gain
    rows, row_bytes = min(plan.options.context, kv.TABLE_POSITIONS), F32 * node.rope_dims
    table = plan.constant(("rope", key), rows * row_bytes, lambda: node.rope_table(rows))
    if rows == plan.options.context:
        return table, 0
    return table, plan.constant(
        ("frequencies", key), 8 * node.rope_dims // 2, node.rope_frequencies
    )


def _head_parts(out: Emitter, node: Attention) -> list[tuple[range, range]]:
    """Equal parts of the KV heads, as many as can each have an equal team of workers.

    With 8 KV heads, each of 2 workers has 4 to itself, and each pair of 16 workers shares one.
    """
    workers = out.workers(attention=True)
    separable = node.qk_norm != "all" and node.head_dim % BLOCK == 0
    apart = separable and out.options.schedule != "barrier"
    parts = math.gcd(node.kv_heads, len(workers)) if apart else 1
    heads, size = node.kv_heads // parts, len(workers) // parts
    return [(range(i * heads, (i + 1) * heads), workers[i * size :][:size]) for i in range(parts)]


def _shards(node: Attention, part: range, team: range, tokens: int) -> tuple[int, int, int]:
    """The shards of rope, attend and merge.

    With many tokens, a worker takes the same ones all the way, so their queries and pieces stay in
    its cache, and merge is no task. Otherwise heads are shared.
    """
    size = len(team)
    if tokens >= 2 * max(_SHARD_TOKENS, size):
        return size, size * max(1, tokens // (_SHARD_TOKENS * size)), 0
    # Heads can be merged apart only if no quant block lies across two of them.
    mergeable = 1 if node.head_dim % BLOCK else len(part) * node.heads // node.kv_heads
    return min(size, len(part)), size, min(size, mergeable)


def _rope_accesses(op: kv.Heads, shard: Shard) -> Iterator[Run]:
    position = shard.moment.position
    heads = range(*kv.shard_part(op, 1, shard.number, shard.of))
    size, members = op.value_bytes, op.group + 2 * bool(op.projected)
    gate_bytes = op.qkv - op.gate if op.gate else 0
    angles = kv.angles_address(op, 0, heads.start, position)
    is_late = position >= kv.TABLE_POSITIONS
    yield run(angles, max(2 * F32 * op.rope_pairs, 1), WRITE if is_late else ACTIVATIONS)
    for head in heads:
        yield run(op.qkv + head * op.qkv_head_bytes, op.qkv_head_bytes - gate_bytes, ACTIVATIONS)
        yield run(kv.query_address(op, 0, head, 0), F32 * op.padded_dim * members, WRITE)
        if not op.projected:
            continue
        chunk, within = divmod(position, kv.CHUNK)
        keys, values, scales = kv.chunk_parts(op, 0, head, chunk)
        yield run(keys[0] + within * size, size, WRITE, op.padded_dim, keys[1])
        yield run(values[0] + within * values[1], op.padded_dim * size, WRITE)
        if size == kv.INT8_BYTES:
            yield from (run(at + F32 * within, F32, WRITE) for at in scales)


def _attend_accesses(op: kv.Heads, shard: Shard) -> Iterator[Run]:
    position, dim, size = shard.moment.position, op.padded_dim, op.value_bytes
    first, last, segments = kv.visible_chunks(op, position)
    low, high = kv.shard_part(op, segments, shard.number, shard.of)
    lanes = lanes_together(op.group, dim)
    for head, segment in (divmod(unit, segments) for unit in range(low, high)):
        yield run(kv.query_address(op, 0, head, 0), F32 * dim * op.group, ACTIVATIONS)
        for chunk in range(*share(first, last, segment, segments)):
            keys, values, scales = kv.chunk_parts(op, 0, head, chunk)
            seen = position + 1 - chunk * kv.CHUNK
            start = max(seen - op.window, 0)
            stop = min(seen, kv.CHUNK)
            skipped = kv.unread_keys(start, lanes, size)
            key_bytes = (round_up(stop, lanes) - skipped) * size
            yield run(keys[0] + skipped * size, key_bytes, KV_CACHE, op.head_dim, keys[1])
            if size == kv.INT8_BYTES:
                yield from (run(at, F32 * kv.CHUNK, KV_CACHE) for at in scales)
            yield run(values[0] + start * values[1], dim * size, KV_CACHE, stop - start, values[1])
        for member in range(head * op.group, (head + 1) * op.group):
            yield run(kv.piece_address(op, 0, member, segment), kv.STATE_BYTES + F32 * dim, WRITE)


def _merge_accesses(op: kv.Heads, shard: Shard) -> Iterator[Run]:
    segments = kv.visible_chunks(op, shard.moment.position)[2]
    heads = range(*kv.shard_part(op, op.group, shard.number, shard.of))
    for head in heads:
        yield run(
            kv.piece_address(op, 0, head, 0),
            segments * (kv.STATE_BYTES + F32 * op.padded_dim),
            ACTIVATIONS,
        )
        if op.gate:
            kv_head, member = divmod(head, op.group)
            gates = op.gate + kv_head * op.qkv_head_bytes + F32 * member * op.head_dim
            yield run(gates, F32 * op.head_dim, ACTIVATIONS)
    first = heads.start * op.head_dim // 32
    count = -(-len(heads) * op.head_dim // 32)
    for quantise in {0, op.quantise}:
        yield from activation_runs(op.out, op.out_blocks, first, count, quantise, WRITE)


def _rope_work(op: kv.Heads, tokens: int, position: int) -> Work:
    """The work of rope: each KV head after the first is like one more small task."""
    return Work(small_tasks=tokens * (op.last_head - op.first_head - 1))


def _attend_work(op: kv.Heads, tokens: int, position: int) -> Work:
    """The work of attend: a cached value is read once, and multiplied for each query head."""
    seen = min(position + 1, op.window)
    vectors = tokens * (op.last_head - op.first_head) * 2 * seen
    size = vectors * kv.vector_bytes(op.padded_dim, op.value_bytes)
    return _rope_work(op, tokens, position)._replace(
        read_bytes=size,
        multiplies=op.group * vectors * op.padded_dim,
        kv_cache_bytes=size,
        sharers=queries_together(op.group),
    )


OPERATORS = {
    "rope": Operator(_rope_accesses, _rope_work),
    "attend": Operator(_attend_accesses, _attend_work),
    "merge": Operator(_merge_accesses),
}
