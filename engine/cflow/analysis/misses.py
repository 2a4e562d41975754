"""Cache misses, simulated by replaying the plan's addresses."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from cflow.analysis.accesses import Moment, shard_traces
from cflow.analysis.lru import CAUSES, Hierarchy
from cflow.analysis.subject import as_model, decode_plan
from cflow.errors import check_choice, check_int, require
from cflow.host.machine import Machine, check_machine
from cflow.kernels.rows import share
from cflow.model.graph import Graph
from cflow.model.isolated import one_matrix
from cflow.model.model import Model
from cflow.model.nodes import Experts
from cflow.model.spec import ModelSpec
from cflow.model.tiles import DEFAULT_TILE, Tile
from cflow.model.weights import Progress
from cflow.runtime.plan import Plan, Task

Levels = tuple[int, ...]  # misses in L1, L2, ...
_LAYER_KINDS = ("attention", "scan", "dense", "experts")
_SAMPLE_BYTES = 250_000_000  # of weights to replay, or 4 last-level caches if that is more


@dataclass(frozen=True)
class Misses:
    """Simulated read misses, in cache lines. A level that the machine lacks is None."""

    l1: int
    l2: int | None
    l3: int | None
    by_cause: dict[str, Levels]
    by_operator: dict[str, Levels]
    by_thread: tuple[Levels, ...]
    machine: str
    sampled: bool  # whether only the start of each large matrix was replayed, and scaled up

    @property
    def levels(self) -> Levels:
        return tuple(count for count in (self.l1, self.l2, self.l3) if count is not None)

    def __repr__(self) -> str:
        counts = ", ".join(f"L{level} {count:,}" for level, count in enumerate(self.levels, 1))
        basis = "simulated, sampled" if self.sampled else "simulated"
        return f"Read misses ({basis}, {self.machine}): {counts}"


def matvec_misses(
    rows: int,
    columns: int,
    *,
    tile: Tile = DEFAULT_TILE,
    activations: str | None = None,
    quant: str = "q4_0",
    machine: Machine | str | None = None,
    progress: Progress | None = None,
) -> Misses:
    """One matrix times one vector, as in the paper: on one core, a band at a time, from cold
    caches."""
    computer = check_machine(machine)
    model = as_model(one_matrix(rows, columns), quant)
    options = {"threads": 1, "read_streams": 1, "tile": tile, "activations": activations}
    plan = decode_plan(model, computer, 0, options)
    return simulate(
        plan, model.spec._graph, plan.tasks[-1:], computer, [Moment(0, 0, {})], progress
    )


def misses(
    model: Model | ModelSpec,
    *,
    quant: str | None = None,
    machine: Machine | str | None = None,
    position: int = 64,
    warm: bool = True,
    routing: Mapping[str, Sequence[int]] | None = None,
    progress: Progress | None = None,
    **engine_options: Any,
) -> Misses:
    """One decoded token, with the Engine's options. If `warm`, another token has just gone by.

    `routing` gives the chosen experts by node; by default they are drawn at random.
    """
    computer = check_machine(machine)
    subject = as_model(model, quant)
    check_choice("warm", warm, (True, False))
    plan = decode_plan(subject, computer, position, engine_options)
    graph = subject.spec._graph
    require(plan.rows == 1, "Misses are simulated for one sequence. Leave `sequences` out.")
    generator = np.random.default_rng(0)
    before = moment_at(plan, graph, max(position - 1, 0), {}, generator)
    now = moment_at(plan, graph, position, routing or {}, generator)
    return simulate(plan, graph, plan.tasks, computer, [before, now] if warm else [now], progress)


def moment_at(
    plan: Plan,
    graph: Graph,
    position: int,
    routing: Mapping[str, Sequence[int]],
    generator: np.random.Generator,
) -> Moment:
    nodes = {node.name: node for node in graph.nodes if isinstance(node, Experts)}
    for name in routing:
        check_choice("A node in routing", name, nodes)
    records = {}
    for name, node in nodes.items():
        chosen = routing.get(name, generator.choice(node.experts, node.top_k, replace=False))
        require(len(chosen) == node.top_k, f"routing must give {node.top_k} experts for {name!r}.")
        offsets = plan.layout.banks[node.weights].offsets
        records[name] = [offsets[check_int("An expert", e, 0, node.experts - 1)] for e in chosen]
    return Moment(int(generator.integers(graph.vocab_size)), position, records)


def simulate(
    plan: Plan,
    graph: Graph,
    tasks: Sequence[Task],
    machine: Machine,
    moments: Sequence[Moment],
    progress: Progress | None,
) -> Misses:
    """Only the last moment is counted. Workers take turns, a shard at a time."""
    caches = Hierarchy(machine, plan.options.threads)
    total_bytes = sum(task.weight_bytes for task in tasks)
    fraction = min(1.0, max(_SAMPLE_BYTES, 4 * machine.caches[-1].size_bytes) / total_bytes)
    shape = (plan.options.threads, len(machine.caches), len(CAUSES))
    done = 0.0
    for moment in moments:
        counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(shape))
        for task in tasks:
            kind = graph[task.node].kind
            name = f"{kind} {task.operator}" if kind in _LAYER_KINDS else task.operator
            for thread, shard, weight in _turns(task, fraction):
                for trace in shard_traces(plan, task, shard, moment):
                    counts[name][thread] += weight * caches.replay(trace, thread)
                    if progress:
                        progress(int(done), total_bytes * len(moments))
                done += weight * task.weight_bytes / task.shards

    def levels(values: Iterable[float]) -> Levels:
        return tuple(round(value) for value in values)

    total = np.sum(list(counts.values()), axis=0)
    overall = levels(total.sum((0, 2)))
    return Misses(
        l1=overall[0],
        l2=overall[1] if len(overall) > 1 else None,
        l3=overall[2] if len(overall) > 2 else None,
        by_cause={cause: levels(total.sum(0)[:, index]) for index, cause in enumerate(CAUSES)},
        by_operator={name: levels(count.sum((0, 2))) for name, count in counts.items()},
        by_thread=tuple(levels(thread) for thread in total.sum(2)),
        machine=machine.name,
        sampled=any(weight != 1 for task in tasks for *_, weight in _turns(task, fraction)),
    )


def _turns(task: Task, fraction: float) -> Iterator[tuple[int, int, float]]:
    """(thread, shard, how many shards it stands for)"""
    owners = task.owners or task.workers[:1]
    lanes = []
    for lane, thread in enumerate(owners):
        shards = range(*share(0, task.shards, lane, len(owners)))
        kept = shards[: max(4, int(len(shards) * fraction))]
        lanes.append([(thread, shard, len(shards) / len(kept)) for shard in kept])
    return (turn for turns in zip_longest(*lanes) for turn in turns if turn)
