"""Routed experts as tasks: router and route in `start`; gate_up, down and mix in `lower`.

The router runs early and the experts late. In between, their weights can be read from the disk.
"""

from collections.abc import Iterator

import numpy as np

from cflow.blocks.experts.biased_kernel import biased_route
from cflow.blocks.experts.kernel import CacheBias, Mix, Route, mix, route
from cflow.blocks.experts.node import FADING, Experts
from cflow.blocks.norm import tasks as norm
from cflow.blocks.operators import Operator, Shard
from cflow.host.memory import round_up
from cflow.kernels.product import ASSIGNMENT_BYTES
from cflow.kernels.step import F32
from cflow.plan.emitter import Buffer, Emitter, Routed
from cflow.plan.plan import Arena, Fetch, Ref
from cflow.plan.runs import ACTIVATIONS, WRITE, Run, run
from cflow.quants.formats import BLOCK


def start(out: Emitter, node: Experts, value: Buffer, x: Buffer) -> Routed:
    """Choose the experts and, if they are on the disk, say what has to be read. A guess needs no
    buffer for them. `x` is `value` after the experts' norm."""
    plan = out.plan
    bank = out.plan.layout.banks[node.weights]
    k = node.top_k
    pairs = plan.tokens * k
    scores = out.floats(node.experts)
    tables = out.buffer("routes", 8 + (ASSIGNMENT_BYTES + 24) * k + 16 * node.chosen)
    shares, places, picks, assignments = (tables.ref + 8 * pairs * index for index in range(4))
    chosen = plan.reserve(8 * pairs)  # kept until the step ends, for whoever wants to look
    priorities_bytes = F32 * round_up(node.experts, BLOCK)
    unbiased_bytes = priorities_bytes + 16 * node.experts  # the tokens use it one after another
    room_bytes = unbiased_bytes + (2 * priorities_bytes if node.cache_bias else 0)
    room = out.buffer("choosing", -(-room_bytes // plan.tokens))
    distinct = min(pairs, node.experts)  # each is read once, however many tokens choose it
    records = None
    if not out.guess:
        out.chain.chosen[node.name] = chosen, k
        if out.options.storage != "ram":
            # Layers may differ in format. With room for the largest record, all share one ring.
            largest = max(other.record_bytes for other in plan.layout.banks.values())
            records = out.disk_buffer("records", largest, distinct)
    offsets = plan.constant(
        node.weights, 8 * node.experts, lambda: np.array(bank.offsets, np.int64)
    )
    operands = Route(
        step=out.chain.step,
        outputs_only=out.outputs_only,
        scores=scores.ref,
        scores_stride=scores.stride,
        experts=node.experts,
        top_k=k,
        stronger=node.stronger,
        weaker=node.weaker,
        is_sigmoid=int(node.is_sigmoid),
        choice_bias=out.weights("choice_bias"),
        renormalise=int(node.renormalise),
        divisor_eps=node.divisor_eps,
        routed_scale=node.routed_scale,
        expert_scales=out.weights("expert_scales"),
        priorities=room.ref,
        counts=room.ref + priorities_bytes,
        ranking=assignments + 8 + ASSIGNMENT_BYTES * pairs,
        offsets=offsets,
        bank=Ref.to(Arena.WEIGHTS),
        buffers=records.ref if records else 0,
        record_bytes=bank.record_bytes,
        chosen=chosen,
        shares=shares,
        places=places,
        picks=picks,
        assignments=assignments,
        cache=_cache_bias(out, node, room.ref + unbiased_bytes) if node.cache_bias else CacheBias(),
    )
    if node.router_norm:
        own = norm.normalise_apart(out, node, value, "router_norm", node.router_input_scale)
        out.matvec("router", own, scores)
        out.chain.release(own)
    else:
        out.matvec("router", x, scores)
    kernel = biased_route if node.cache_bias else route
    out.emit("route", kernel, operands, [scores], [tables, room], shards=1)
    out.chain.release(scores, room)
    if out.options.storage == "ram":
        return Routed(x, k, assignments, picks, shares, places, (tables,))
    target = records.ref if records else Ref.to(Arena.DISK_BUFFERS)
    fetch = Fetch(target, distinct, bank.record_bytes, assignments=assignments, bank=node.weights)
    buffers = (tables, records) if records else (tables,)
    return Routed(x, k, assignments, picks, shares, places, buffers, fetch)


def _cache_bias(out: Emitter, node: Experts, room: Ref) -> CacheBias:
    return CacheBias(
        bias=node.cache_bias,
        cached_experts=node.cache_size,
        always_chosen=node.always_chosen,
        is_guess=int(out.guess),
        history=out.plan.states[node.name],
        sequence_bytes=node.state_bytes(out.options.context),
        fading=out.plan.constant("fading uses", FADING.nbytes, FADING.copy),
        uses=room,
        raised=room + F32 * round_up(node.experts, BLOCK),
    )


def lower(out: Emitter, node: Experts, routed: Routed) -> Buffer:
    k = routed.top_k
    gate_up = out.floats(out.entries["gate_up"].fused.rows, k)
    hidden = out.activations(node.hidden, k)
    results = out.floats(node.width, k)
    y = out.floats(node.width)
    out.matvec("gate_up", routed.x, gate_up, hidden=hidden, routed=routed)
    out.matvec("down", hidden, results, routed=routed)
    operands = Mix(
        step=out.chain.step,
        outputs_only=out.outputs_only,
        top_k=k,
        width=node.width,
        shares=routed.shares,
        places=routed.places,
        results=results.ref,
        out=y.ref,
        stride=y.stride,
    )
    out.emit("mix", mix, operands, [results, *routed.buffers], [y])
    out.chain.release(routed.x, *routed.buffers, gate_up, hidden, results)
    return y


def _route_accesses(op: Route, shard: Shard) -> Iterator[Run]:
    yield run(op.scores, F32 * op.experts, ACTIVATIONS)


def _mix_accesses(op: Mix, shard: Shard) -> Iterator[Run]:
    yield run(op.results, F32 * op.width, ACTIVATIONS, op.top_k, op.stride)
    yield run(op.out, F32 * op.width, WRITE)


OPERATORS = {"route": Operator(_route_accesses), "mix": Operator(_mix_accesses)}
