"""Choosing experts, and mixing what they return."""

import math
from typing import NamedTuple

from cflow.kernels.matvec import Slot, slot_address
from cflow.kernels.rows import F32, shard_rows
from cflow.simd.maths import exp
from cflow.simd.system import floats, longs, read, write
from cflow.simd.vector import F32x32, fma, helper, keep_lanes, lane_sum, load, splat, store


class Route(NamedTuple):
    """A pair is one row with one of its experts. Pair j of row r has the index r * top_k + j."""

    step: int
    scores: int
    scores_stride: int
    experts: int
    top_k: int
    renormalise: int
    offsets: int  # the offset table
    bank: int  # what the offsets count from
    buffers: int  # or, if not 0, where the reader puts the records, one after another
    record_bytes: int
    chosen: int  # out: each pair's expert
    shares: int  # out: each pair's weight in the mix
    places: int  # out: each pair's row in the experts' results, where pairs are grouped by expert
    picks: int  # out: for each such place, the row of the step
    slots: int  # out: the distinct experts


@helper
def _choose(task: Route, row: int) -> None:
    """The top_k of softmax(scores), best first. A tie goes to the lower index."""
    scores_at = task.scores + row * task.scores_stride
    scores, k = floats(scores_at), task.top_k
    chosen = longs(task.chosen + 8 * row * k)
    shares = floats(task.shares + F32 * row * k)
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
    for j in range(k):
        shares[j] /= total


def route(address: int, shard: int, shards: int, upcoming: int) -> int:
    task = read(Route, address)
    _, rows = shard_rows(task.step, 0, 0, 1)
    pairs = rows * task.top_k
    chosen = longs(task.chosen)
    places = longs(task.places)
    for row in range(rows):
        _choose(task, row)
    for pair in range(pairs):
        places[pair] = -1
    slots = placed = 0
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
            record = task.buffers + slots * task.record_bytes
        else:
            record = task.bank + longs(task.offsets)[expert]
        write(slot_address(task.slots, slots), Slot(expert, record, first, placed))
        slots += 1
    longs(task.slots)[0] = slots
    return 0


class Mix(NamedTuple):
    """out = Σ share * result, over each row's experts from the best down."""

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
    first, last = shard_rows(task.step, 0, shard, shards)
    for row in range(first, last):
        for at in range(0, F32 * task.width, 32 * F32):
            total = splat(F32x32, 0.0)
            for pair in range(row * task.top_k, (row + 1) * task.top_k):
                result = load(F32x32, task.results + longs(task.places)[pair] * task.stride + at)
                total = fma(result, floats(task.shares)[pair], total)
            store(task.out + row * task.stride + at, total)
    return 0
