"""One matrix-vector product, replayed in slow motion to show what is in L1 as it goes."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from cflow.analysis.accesses import shard_traces
from cflow.analysis.dry_run import as_model, decode_plan
from cflow.analysis.lru import COUNT, WEAVE, Hierarchy, Longs
from cflow.analysis.miss_causes import ADDRESS_SHIFT, MissCounter, ShadowedCache
from cflow.blocks.embedding.kernel import embedding_block
from cflow.errors import require
from cflow.host.caches import Cache
from cflow.host.machine import Machine
from cflow.kernels.step import F32
from cflow.model.isolated import one_matrix
from cflow.plan.plan import Plan, Task
from cflow.plan.runs import ACTIVATIONS, CAUSES, WEIGHTS, Moment, run
from cflow.quants.formats import BLOCK
from cflow.simd.fresh import fresh_copy
from cflow.simd.tracing import run_traced
from cflow.weights.sources import Progress
from cflow.weights.tiles import Tile

_ACCESSES_PER_WEIGHT = 16  # that a walk keeps at most. A plain kernel makes 2 to 4


@dataclass(frozen=True)
class CacheContents:
    """What L1 holds at one point of the product. A *block* is a few neighbouring columns."""

    weights: np.ndarray  # [row, block]: whether it is in L1
    done: np.ndarray  # [row, block]: whether it has been read
    activations: np.ndarray  # [block]: whether it is in L1
    misses: tuple[int, int]  # so far, for weights and for activations


def scaled_down(cache: Cache, factor: float) -> Cache:
    """A cache with the same ways and lines, and `factor` times fewer sets."""
    sets = max(round(cache.sets / factor), 1)
    return replace(cache, size_bytes=sets * cache.ways * cache.line_bytes)


def walk_kernel(
    kernel: Any, shape: tuple[int, int], l1: Cache, snapshots: int, progress: Progress
) -> list[CacheContents]:
    """Evenly spaced snapshots of L1, while a user's Numba function f(w, x, y) multiplies a float32
    matrix by a vector. A block is as wide as a cache line."""
    rows, columns = shape
    arrays = [np.ones(shape, np.float32), np.ones(columns, np.float32), np.zeros(rows, np.float32)]
    counter = MissCounter(_with_only(l1), _ACCESSES_PER_WEIGHT * rows * columns)
    for name, array in zip("wxy", arrays, strict=True):
        counter.allocated(name, array.ctypes.data, array.nbytes)
    run_traced(fresh_copy(kernel), arrays, counter, progress)
    require(np.all(arrays[2] == columns), "Its result is wrong at this shape.")
    blocks = np.arange(0, F32 * columns, l1.line_bytes)
    weights = counter.space.start_of(0) + F32 * columns * np.arange(rows)[:, None] + blocks
    activations = counter.space.start_of(1) + blocks
    cache, done, walk = ShadowedCache(l1), np.zeros(weights.shape, bool), []
    for part in np.array_split(counter.first[:, 0].copy(), snapshots):
        cache.outcomes(part, counter.space.size_bytes)
        done = done | np.isin(weights // l1.line_bytes, (part >> ADDRESS_SHIFT) // l1.line_bytes)
        so_far = int(cache.misses[0].sum()), int(cache.misses[1].sum())
        walk.append(CacheContents(cache.holds(weights), done, cache.holds(activations), so_far))
    return walk


def walk_l1(rows: int, blocks: int, tile: Tile, l1: Cache, snapshots: int) -> list[CacheContents]:
    """Evenly spaced snapshots of L1, while one core multiplies a Q4_0 matrix by float32
    activations."""
    machine = _with_only(l1)
    model = as_model(one_matrix(rows, BLOCK * blocks), "q4_0")
    plan = decode_plan(model, machine, 0, {"tile": tile, "activations": "f32", "read_streams": 1})
    task = plan.tasks[-1]
    table = plan.tasks[0].operands  # the head is tied, so the embedding can find any block of it
    weights = np.array(
        [[embedding_block(table, row, block) for block in range(blocks)] for row in range(rows)]
    )
    activations = int(task.operands.x.address) + F32 * BLOCK * np.arange(blocks)
    cache = Hierarchy(machine, 1)
    misses = np.zeros(len(CAUSES), np.int64)
    read_until = 0  # the weights are stored in the order in which they are read
    walk = []
    for part in np.array_split(_pieces(plan, task), snapshots):
        misses += cache.replay(part)[0]
        ends = (at + size for at, size, _, _, cause, _ in part.tolist() if cause == WEIGHTS)
        read_until = max(ends, default=read_until)
        resident = cache.resident()
        held = [np.isin(at - at % l1.line_bytes, resident) for at in (weights, activations)]
        so_far = int(misses[WEIGHTS]), int(misses[ACTIVATIONS])
        walk.append(CacheContents(held[0], weights < read_until, held[1], so_far))
    return walk


def _with_only(l1: Cache) -> Machine:
    return Machine("a toy", 1, (l1,), "described")


def _pieces(plan: Plan, task: Task) -> Longs:
    """The task's trace with its runs unwoven, so that the replay can pause anywhere."""
    shards = (shard_traces(plan, task, shard, Moment(0, 0, {})) for shard in range(task.shards))
    trace = np.concatenate(list(chain.from_iterable(shards)))
    pieces = []
    while len(trace):
        woven, trace = np.split(trace, [trace[0, WEAVE]])
        for turn in range(woven[0, COUNT]):
            for address, size, _, stride, cause, _ in woven.tolist():
                pieces.append(run(address + turn * stride, size, cause))
    return np.array(pieces, np.int64)
