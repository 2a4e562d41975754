"""Choosing experts, and mixing what they return."""

import math
from typing import NamedTuple

from cflow.kernels.product import Assignment, assignment_address
from cflow.kernels.step import F32, shard_tokens
from cflow.simd.maths import exp, sigmoid
from cflow.simd.system import floats, longs, read, write
from cflow.simd.vector import (
    F32x32,
    I32x32,
    fma,
    helper,
    keep_lanes,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    maximum,
    minimum,
    reinterpret,
    splat,
    store,
)

_BOUND, TAKEN = 3e38, -math.inf  # priorities lie within ±_BOUND, until an expert has been chosen


class CacheBias(NamedTuple):
    """The operands that only `biased_route` reads."""

    bias: float = 0.0
    cached_experts: int = 0
    always_chosen: int = 0
    is_guess: int = 0
    history: int = 0  # the first sequence's chosen experts, as int32 [position, rank]
    sequence_bytes: int = 0  # from one sequence's history to the next one's
    fading: int = 0  # what a use counts for, by its age
    uses: int = 0  # room for an int32 for each expert
    raised: int = 0  # room for a float for each expert


class Route(NamedTuple):
    """A pair is one token with one of its experts. Pair j of token t is number t * top_k + j."""

    step: int
    outputs_only: int
    scores: int
    scores_stride: int
    experts: int
    top_k: int
    stronger: int  # chosen experts that rank above these top_k, and are left to another node
    weaker: int  # the same, below them
    is_sigmoid: int
    choice_bias: int  # or 0
    renormalise: int
    divisor_eps: float
    routed_scale: float
    expert_scales: int  # or 0
    priorities: int  # room for a float for each expert
    counts: int  # room for two integers for each expert
    ranking: int  # room for one token's chosen experts, followed by a float for each
    offsets: int  # the offset table
    bank: int  # what the offsets count from
    buffers: int  # or, if not 0, where the reader puts the records, one after another
    record_bytes: int
    chosen: int  # out: each pair's expert
    shares: int  # out: each pair's weight in the mix
    places: int  # out: each pair's place in the experts' results, where pairs are grouped by expert
    picks: int  # out: for each such place, the token of the step
    assignments: int  # out: the distinct experts
    cache: CacheBias


@helper
def prioritise(task: Route, scores: int, out: int) -> None:
    """Write each expert's priority: the experts of the highest are chosen. A softmax keeps the
    order of the scores, so it is not needed here."""
    for start in range(0, task.experts, 32):
        priorities = load(F32x32, scores + F32 * start)
        if task.is_sigmoid:
            priorities = sigmoid(priorities)
        if task.choice_bias:
            priorities = priorities + load(F32x32, task.choice_bias + F32 * start)
        # Whatever the scores are, the choice must be of real experts. So a NaN becomes -_BOUND,
        # an infinity becomes finite, and adding 0 turns -0 into 0.
        priorities = minimum(maximum(splat(F32x32, -_BOUND), priorities), _BOUND) + 0.0
        priorities = keep_lanes(priorities, 0, task.experts - start, TAKEN)
        store(out + F32 * start, priorities)


@helper
def rank_best(task: Route, priorities: int, first: int, last: int) -> None:
    """Fill the places [first, last) of `ranking` with the best experts that are not taken yet."""
    for rank in range(first, last):
        expert = _argmax(priorities, task.experts)
        longs(task.ranking)[rank] = expert
        floats(priorities)[expert] = TAKEN


@helper
def _argmax(values: int, count: int) -> int:
    """The index of the largest value, 32 values at a time. A tie goes to the lower index."""
    tops = load(F32x32, values)
    for start in range(32, count, 32):
        tops = maximum(tops, load(F32x32, values + F32 * start))
    largest, marks = lane_max(tops), splat(I32x32, 0)
    for start in range(0, count, 32):
        # A smaller value's mark is -1, its sign bit spread. The others' fall as their index rises.
        is_smaller = reinterpret(load(F32x32, values + F32 * start) - largest) >> 31
        marks = maximum(marks, (splat(I32x32, count - start) - lane_numbers(I32x32)) | is_smaller)
    return count - lane_max(marks)


@helper
def share_out(task: Route, scores: int, count: int, token: int) -> None:
    """Write this node's part of a token's `ranking`, and each of those experts' weight."""
    ranking, powers = longs(task.ranking), floats(task.ranking + 8 * count)
    best, total = floats(scores)[ranking[0]], task.divisor_eps
    for rank in range(1, count):
        best = max(best, floats(scores)[ranking[rank]])
    for rank in range(count):
        score = floats(scores)[ranking[rank]]
        powers[rank] = 1 / (1 + math.exp(-score)) if task.is_sigmoid else math.exp(score - best)
        total += powers[rank]
    if not task.renormalise:
        total = 1.0 if task.is_sigmoid else _sum_of_powers(scores, task.experts, best)
    for j in range(task.top_k):
        expert = ranking[task.stronger + j]
        share = powers[task.stronger + j] / total * task.routed_scale
        if task.expert_scales:
            share *= floats(task.expert_scales)[expert]
        longs(task.chosen)[token * task.top_k + j] = expert
        floats(task.shares)[token * task.top_k + j] = share


@helper
def _sum_of_powers(scores: int, experts: int, best: float) -> float:
    """A softmax's divisor: Σ exp(score - best), over all the experts."""
    totals = splat(F32x32, 0.0)
    for start in range(0, experts, 32):
        values = exp(load(F32x32, scores + F32 * start) - best)
        totals = totals + keep_lanes(values, 0, experts - start, 0.0)
    return lane_sum(totals)


@helper
def group(task: Route, first: int, last: int) -> None:
    """Group the pairs [first, last) by expert, so that an expert's weights are read once for all.
    This is a counting sort. The experts come in the order in which they were first chosen."""
    chosen, counts = longs(task.chosen), longs(task.counts)
    for pair in range(first, last):
        counts[chosen[pair]] = 0
    for pair in range(first, last):
        counts[chosen[pair]] += 1
    next_place = longs(task.counts + 8 * task.experts)
    distinct = placed = 0
    for pair in range(first, last):
        expert = chosen[pair]
        if counts[expert]:  # its first pair sets aside the places of them all
            if task.buffers:
                record = task.buffers + distinct * task.record_bytes
            else:
                record = task.bank + longs(task.offsets)[expert]
            assignment = Assignment(expert, record, placed, placed + counts[expert])
            write(assignment_address(task.assignments, distinct), assignment)
            next_place[expert], counts[expert] = placed, 0
            distinct, placed = distinct + 1, assignment.last
        longs(task.places)[pair] = next_place[expert]
        longs(task.picks)[next_place[expert]] = pair // task.top_k
        next_place[expert] += 1
    longs(task.assignments)[0] = distinct


def route(address: int, shard: int, shards: int, upcoming: int) -> int:
    task = read(Route, address)
    first, last = shard_tokens(task.step, task.outputs_only, 0, 1)
    count = task.stronger + task.top_k + task.weaker
    for token in range(first, last):
        scores = task.scores + token * task.scores_stride
        prioritise(task, scores, task.priorities)
        rank_best(task, task.priorities, 0, count)
        share_out(task, scores, count, token)
    group(task, first * task.top_k, last * task.top_k)
    return 0


class Mix(NamedTuple):
    """out = Σ share * result, over each token's experts from the best down."""

    step: int
    outputs_only: int
    top_k: int
    width: int
    shares: int
    places: int
    results: int
    out: int
    stride: int


def mix(address: int, shard: int, shards: int, upcoming: int) -> int:
    task = read(Mix, address)
    first, last = shard_tokens(task.step, task.outputs_only, shard, shards)
    for token in range(first, last):
        for at in range(0, F32 * task.width, 32 * F32):
            total = splat(F32x32, 0.0)
            for pair in range(token * task.top_k, (token + 1) * task.top_k):
                result = load(F32x32, task.results + longs(task.places)[pair] * task.stride + at)
                total = fma(result, floats(task.shares)[pair], total)
            store(task.out + token * task.stride + at, total)
    return 0
