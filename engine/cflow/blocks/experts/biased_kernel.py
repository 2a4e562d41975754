"""Routing with a `cache_bias`. `node.py` says the same in NumPy.

The router keeps a *history* of each sequence, much like a tiny KV cache: the experts that it chose
at every position. Which experts count as cached is worked out from that history anew for each
token, in whole numbers. So it cannot depend on how the tokens were divided into steps, and going
back to an earlier position needs nothing to be undone.
"""

from cflow.blocks.experts.kernel import TAKEN, Route, group, prioritise, rank_best, share_out
from cflow.blocks.experts.node import REMEMBERED_POSITIONS
from cflow.kernels.step import shard_tokens, token_at
from cflow.simd.system import floats, longs, read, words
from cflow.simd.vector import helper


@helper
def _count_uses(task: Route, history: int, position: int, count: int) -> int:
    """Write how much each expert was used before `position`, and return the largest such count."""
    uses, most = words(task.cache.uses), 0
    for expert in range(task.experts):
        uses[expert] = 0
    for ago in range(min(position, REMEMBERED_POSITIONS)):
        weight, first = words(task.cache.fading)[ago], (position - 1 - ago) * count
        for pair in range(first, first + count):
            uses[words(history)[pair]] += weight
        most += weight
    return most


@helper
def _threshold(task: Route, most: int) -> int:
    """The least count of uses that no more than `cached_experts` exceed, by binary search."""
    low, high = 0, most
    while low < high:
        middle, above = (low + high) >> 1, 0
        for expert in range(task.experts):
            above += words(task.cache.uses)[expert] > middle
        if above > task.cache.cached_experts:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def _add_bonus(task: Route, scores: int, threshold: int) -> None:
    """Copy the scores to `raised`, with the bonus for each expert that counts as cached."""
    lowest = highest = floats(scores)[0]
    for expert in range(task.experts):
        lowest, highest = min(lowest, floats(scores)[expert]), max(highest, floats(scores)[expert])
    bonus = task.cache.bias * (highest - lowest)
    for expert in range(task.experts):
        is_cached = words(task.cache.uses)[expert] > threshold
        floats(task.cache.raised)[expert] = floats(scores)[expert] + (bonus if is_cached else 0.0)


@helper
def _choose(task: Route, scores: int, count: int) -> None:
    """Write one token's experts to `ranking`, the strongest first."""
    ranking, raised, kept = longs(task.ranking), task.cache.raised, task.cache.always_chosen
    prioritise(task, scores, task.priorities)
    prioritise(task, raised, raised)
    rank_best(task, task.priorities, 0, kept)
    for rank in range(kept):
        floats(raised)[ranking[rank]] = TAKEN
    rank_best(task, raised, kept, count)
    # The bonus has decided who is chosen. Their order comes from their true priorities.
    for expert in range(task.experts):
        if floats(raised)[expert] != TAKEN:
            floats(task.priorities)[expert] = TAKEN
    rank_best(task, task.priorities, kept, count)


def biased_route(address: int, shard: int, shards: int, upcoming: int) -> int:
    """Route a step's tokens in their order, since each one's choice depends on those before it."""
    task = read(Route, address)
    first, last = shard_tokens(task.step, task.outputs_only, 0, 1)
    count, slot, threshold = task.stronger + task.top_k + task.weaker, -1, 0
    for index in range(first, last):
        token, scores = token_at(task.step, index), task.scores + index * task.scores_stride
        history = task.cache.history + token.slot * task.cache.sequence_bytes
        # A guess runs before this step's real choices are made. So all its tokens of one sequence
        # go by what was cached when the step began, and it adds nothing to the history.
        if token.slot != slot or not task.cache.is_guess:
            threshold = _threshold(task, _count_uses(task, history, token.position, count))
            slot = token.slot
        _add_bonus(task, scores, threshold)
        _choose(task, scores, count)
        share_out(task, scores, count, index)
        if not task.cache.is_guess:
            for rank in range(count):
                words(history)[token.position * count + rank] = longs(task.ranking)[rank]
    group(task, first * task.top_k, last * task.top_k)
    return 0
