"""Choosing experts, and mixing what they return."""

import math
from typing import NamedTuple

from cflow.kernels.product import Assignment, assignment_address
from cflow.kernels.step import F32, shard_tokens
from cflow.simd.maths import exp
from cflow.simd.system import floats, longs, read, write
from cflow.simd.vector import F32x32, fma, helper, keep_lanes, lane_sum, load, splat, store


class Route(NamedTuple):
    """A pair is one token with one of its experts. Pair j of token t is number t * top_k + j."""

    step: int
    scores: int
    scores_stride: int
    experts: int
    top_k: int
    stronger: int  # chosen experts that rank above these top_k, and are left to another node
    weaker: int  # the same, below them
    renormalise: int
    ranking: int  # room for one token's chosen experts, followed by their scores
    offsets: int  # the offset table
    bank: int  # what the offsets count from
    buffers: int  # or, if not 0, where the reader puts the records, one after another
    record_bytes: int
    chosen: int  # out: each pair's expert
    shares: int  # out: each pair's weight in the mix
    places: int  # out: each pair's place in the experts' results, where pairs are grouped by expert
    picks: int  # out: for each such place, the token of the step
    assignments: int  # out: the distinct experts


@helper
def _choose(task: Route, token: int) -> None:
    """The top k of softmax(scores), best first. A tie goes to the lower index."""
    scores_at = task.scores + token * task.scores_stride
    scores, k = floats(scores_at), task.stronger + task.top_k + task.weaker
    chosen, shares = longs(task.ranking), floats(task.ranking + 8 * k)
    for expert in range(task.experts):
        score, place = scores[expert], min(expert, k)
        while place > 0 and score > shares[place - 1]:
            if place < k:
                chosen[place] = chosen[place - 1]
                shares[place] = shares[place - 1]
            place -= 1
        if place < k:
            chosen[place], shares[place] = expert, score
    best, total = shares[0], 0.0
    for j in range(k):
        shares[j] = math.exp(shares[j] - best)
        total += shares[j]
    if not task.renormalise:
        totals = splat(F32x32, 0.0)
        for start in range(0, task.experts, 32):
            values = exp(load(F32x32, scores_at + F32 * start) - best)
            totals = totals + keep_lanes(values, 0, task.experts - start, 0.0)
        total = lane_sum(totals)
    for j in range(task.top_k):
        longs(task.chosen)[token * task.top_k + j] = chosen[task.stronger + j]
        floats(task.shares)[token * task.top_k + j] = shares[task.stronger + j] / total


def route(address: int, shard: int, shards: int, upcoming: int) -> int:
    task = read(Route, address)
    _, tokens = shard_tokens(task.step, 0, 0, 1)
    pairs = tokens * task.top_k
    chosen = longs(task.chosen)
    places = longs(task.places)
    for token in range(tokens):
        _choose(task, token)
    for pair in range(pairs):
        places[pair] = -1
    distinct = placed = 0
    for pair in range(pairs):
        if places[pair] >= 0:
            continue
        expert, first = chosen[pair], placed
        for other in range(pair, pairs):
            if chosen[other] == expert:
                places[other] = placed
                longs(task.picks)[placed] = other // task.top_k
                placed += 1
        if task.buffers:
            record = task.buffers + distinct * task.record_bytes
        else:
            record = task.bank + longs(task.offsets)[expert]
        write(
            assignment_address(task.assignments, distinct),
            Assignment(expert, record, first, placed),
        )
        distinct += 1
    longs(task.assignments)[0] = distinct
    return 0


class Mix(NamedTuple):
    """out = Σ share * result, over each token's experts from the best down."""

    step: int
    top_k: int
    width: int
    shares: int
    places: int
    results: int
    out: int
    stride: int


def mix(address: int, shard: int, shards: int, upcoming: int) -> int:
    task = read(Mix, address)
    first, last = shard_tokens(task.step, 0, shard, shards)
    for token in range(first, last):
        for at in range(0, F32 * task.width, 32 * F32):
            total = splat(F32x32, 0.0)
            for pair in range(token * task.top_k, (token + 1) * task.top_k):
                result = load(F32x32, task.results + longs(task.places)[pair] * task.stride + at)
                total = fma(result, floats(task.shares)[pair], total)
            store(task.out + token * task.stride + at, total)
    return 0
