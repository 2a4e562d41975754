"""Each kind of block as a short sequence of tasks. `x` is the block's normalised input."""

import numpy as np

from cflow.host.memory import round_up
from cflow.kernels.attention import merge, scan_kernel
from cflow.kernels.experts import Mix, Route, mix, route
from cflow.kernels.kv_cache import CHUNK, STATE_BYTES, Heads, place
from cflow.kernels.mamba import Channels, convolve, recur
from cflow.kernels.matvec import SLOT_BYTES
from cflow.kernels.rows import F32
from cflow.kernels.stream import Embed, embed
from cflow.model.nodes import Attention, Dense, Embedding, Experts, Head, Scan
from cflow.quants.formats import BLOCK
from cflow.runtime.interpreter import Request, request
from cflow.tasks.emitter import Buffer, Emitter, Routed, geometry
from cflow.tasks.plan import Arena, Fetch, Ref
from cflow.weights.tiles import PANEL

_SCAN_UNITS = 16  # KV heads times segments: how many workers one row's attention can occupy


def embedding(out: Emitter, node: Embedding) -> Buffer:
    tile = out.plan.layout.tile
    y = out.floats(node.width)
    operands = Embed(
        step=out.chain.step,
        table=out.weights("table"),
        panel_rows=1 if isinstance(tile, str) else PANEL,
        out=y.ref,
        out_stride=y.stride,
        **geometry(out.entries["table"], tile),
    )
    out.emit("embed", embed, operands, [], [y])
    return y


def head(out: Emitter, node: Head, x: Buffer) -> Buffer:
    logits = out.floats(node.width)
    out.matvec("table", x, logits)
    return logits


def dense(out: Emitter, node: Dense, x: Buffer) -> Buffer:
    gate_up = out.floats(out.entries["gate_up"].fused.rows)
    hidden = out.activations(node.hidden)
    y = out.floats(node.width)
    out.matvec("gate_up", x, gate_up, hidden=hidden)
    out.matvec("down", hidden, y)
    out.chain.release(x, gate_up, hidden)
    return y


def kv_cache_bytes(node: Attention, context: int, value_bytes: int) -> int:
    """For one KV head of one sequence."""
    return 2 * round_up(context, CHUNK) * round_up(node.head_dim, BLOCK) * value_bytes


def attention(out: Emitter, node: Attention, x: Buffer, cache: Ref) -> Buffer:
    options = out.options
    fused = out.entries["qkv"].fused
    group = node.heads // node.kv_heads
    padded = round_up(node.head_dim, BLOCK)
    segments = -(-_SCAN_UNITS // node.kv_heads)
    qkv = out.floats(fused.rows)
    queries = out.buffer("queries", F32 * node.kv_heads * (group + 2) * padded)
    pieces = out.buffer("pieces", node.heads * segments * (STATE_BYTES + F32 * padded))
    mixed = out.activations(node.heads * node.head_dim)
    y = out.floats(node.width)
    rope_key = ("rope", node.rope_theta, node.rope_dims, node.rope_scaling)
    rope_bytes = F32 * options.context * node.rope_dims
    heads = Heads(
        step=out.chain.step,
        first_head=0,
        last_head=node.kv_heads,
        kv_heads=node.kv_heads,
        group=group,
        head_dim=node.head_dim,
        padded_dim=padded,
        qkv=qkv.ref,
        qkv_stride=qkv.stride,
        qkv_head_bytes=F32 * fused.round_rows,
        query_gain=out.weights("query_norm"),
        key_gain=out.weights("key_norm"),
        norm_all_heads=int(node.qk_norm == "all"),
        eps=node.norm_eps,
        rope=out.plan.constant(rope_key, rope_bytes, lambda: _rope_table(node, options.context)),
        rope_pairs=node.rope_dims // 2,
        queries=queries.ref,
        cache=cache,
        value_bytes=options.kv_bytes,
        head_bytes=kv_cache_bytes(node, options.context, options.kv_bytes),
        strided=int(options.kv_layout == "strided"),
        window=node.window or options.context,
        segments=segments,
        pieces=pieces.ref,
        out=mixed.ref,
        out_stride=mixed.stride,
        out_blocks=out.entries["out"].fused.blocks,
        quantise=out.quantises("out"),
    )
    workers = out.workers(attention=True)
    scan_shards = len(workers) * max(1, out.plan.rows // 16)
    for part, owner in _head_parts(out, node):
        # Each part waits only for its own heads: ready signals in place of three barriers.
        rows = range(part.start * fused.round_rows, part.stop * fused.round_rows)
        task = out.matvec("qkv", x, qkv, rows=rows, owner=owner if owner in out.workers() else None)
        operands = heads._replace(first_head=part.start, last_head=part.stop)
        small = None if owner is None else 1
        for operator, kernel, source, target, shards in (
            ("rope", place, qkv, queries, small),
            ("scan", scan_kernel(options.kv_bytes, group), queries, pieces, small or scan_shards),
            ("merge", merge, pieces, mixed, small),
        ):
            task = out.emit(
                operator, kernel, operands, [source], [target],
                shards=shards, workers=workers, owner=owner, waits=[task],
            )  # fmt: skip
    out.matvec("out", mixed, y)
    out.chain.release(x, qkv, queries, pieces, mixed)
    return y


def _head_parts(out: Emitter, node: Attention) -> list[tuple[range, int | None]]:
    """The KV heads as one part that all workers share, or as an equal part for each to own."""
    workers = out.workers(attention=True)
    separable = node.qk_norm != "all" and node.head_dim % BLOCK == 0
    if out.options.schedule == "barrier" or not separable or node.kv_heads % len(workers):
        return [(range(node.kv_heads), None)]
    each = node.kv_heads // len(workers)
    return [(range(i * each, (i + 1) * each), worker) for i, worker in enumerate(workers)]


def _rope_table(node: Attention, context: int) -> np.ndarray:
    angles = np.arange(context)[:, None] * node.rope_frequencies()
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


def scan_state_bytes(node: Scan) -> int:
    """For one sequence: the convolution's history, then the state."""
    return F32 * node.inner * (node.taps + node.state)


def scan(out: Emitter, node: Scan, x: Buffer, memory: Ref) -> Buffer:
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
        sequence_bytes=scan_state_bytes(node),
        step_weights=out.weights("step"),
        **{
            role: out.weights(role)
            for role in ("convolution", "convolution_bias", "step_bias", "rate", "skip")
        },
    )
    shards = min(len(out.workers()), node.inner // BLOCK)  # by channels, since rows go in turn
    out.matvec("expand", x, expanded)
    out.emit("convolve", convolve, operands, [expanded], [u], shards=shards)
    out.matvec("select", u, selected)
    operands = operands._replace(quantise=out.quantises("out"))
    out.emit("recur", recur, operands, [expanded, u, selected], [gated], shards=shards)
    out.matvec("out", gated, y)
    out.chain.release(x, expanded, selected, u, gated)
    return y


def router(out: Emitter, node: Experts, x: Buffer) -> Routed:
    """Choose the experts and, if they are on disk, ask for them at once."""
    plan = out.plan
    bank = out.plan.layout.banks[node.weights]
    k = node.top_k
    pairs = plan.rows * k
    scores = out.floats(node.experts)
    tables = out.buffer("routes", 8 + (SLOT_BYTES + 24) * k)
    shares, places, picks, slots = (tables.ref + 8 * pairs * index for index in range(4))
    chosen = plan.reserve(8 * pairs)  # kept until the step ends, for whoever wants to look
    out.chain.chosen[node.name] = chosen, k
    records = None
    if out.options.storage != "ram":
        records = out.buffer("records", bank.record_bytes, k, Arena.DISK_BUFFERS)
    offsets = plan.constant(
        node.weights, 8 * node.experts, lambda: np.array(bank.offsets, np.int64)
    )
    operands = Route(
        step=out.chain.step,
        scores=scores.ref,
        scores_stride=scores.stride,
        experts=node.experts,
        top_k=k,
        renormalise=int(node.renormalise),
        offsets=offsets,
        bank=Ref.to(Arena.WEIGHTS),
        buffers=records.ref if records else 0,
        record_bytes=bank.record_bytes,
        chosen=chosen,
        shares=shares,
        places=places,
        picks=picks,
        slots=slots,
    )
    out.matvec("router", x, scores)
    out.emit("route", route, operands, [scores], [tables], shards=1)
    out.chain.release(scores)
    if records:
        fetch = Fetch(records.ref, pairs, bank.record_bytes, slots=slots, bank=node.weights)
        read_from_disk(out, fetch, records, tables.writers)
    return Routed(x, k, slots, picks, shares, places, (tables, records) if records else (tables,))


def read_from_disk(out: Emitter, fetch: Fetch, target: Buffer, waits: list[int]) -> None:
    operands = Request(write=0, pipe=0, task=len(out.plan.tasks), reads=fetch.count)
    out.emit("read", request, operands, [], [target], shards=1, waits=waits, fetch=fetch)


def experts(out: Emitter, node: Experts, routed: Routed) -> Buffer:
    k = routed.top_k
    gate_up = out.floats(out.entries["gate_up"].fused.rows, k)
    hidden = out.activations(node.hidden, k)
    results = out.floats(node.width, k)
    y = out.floats(node.width)
    out.matvec("gate_up", routed.x, gate_up, hidden=hidden, routed=routed)
    out.matvec("down", hidden, results, routed=routed)
    operands = Mix(
        out.chain.step, k, node.width, routed.shares, routed.places, results.ref, y.ref, y.stride
    )
    out.emit("mix", mix, operands, [results, *routed.buffers], [y])
    out.chain.release(routed.x, *routed.buffers, gate_up, hidden, results)
    return y
