"""Cache misses, simulated by replaying the plan's addresses."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from cflow.analysis.accesses import shard_traces
from cflow.analysis.dry_run import as_model, decode_plan
from cflow.analysis.lru import Hierarchy
from cflow.analysis.routings import (
    ExpertAddresses,
    Routing,
    completed_routing,
    earlier_routings,
    expert_tasks,
    random_routing,
    typical_routing,
)
from cflow.errors import check_callback, check_choice, require
from cflow.host.machine import Machine, check_machine
from cflow.kernels.step import share
from cflow.model.graph import Graph
from cflow.model.isolated import one_matrix
from cflow.model.nodes import Node
from cflow.model.spec import ModelSpec
from cflow.plan.plan import Plan, Task
from cflow.plan.runs import CAUSES, Moment
from cflow.weights.model import Model
from cflow.weights.sources import Progress
from cflow.weights.tiles import PAPER_TILE, Tile

Levels = tuple[int, ...]  # misses in L1, L2, ...
_MAX_TOKEN_BYTES = 2 * 10**12  # beyond a dense model of 405 B parameters in f32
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
    by_node: dict[str, Levels] = field(default_factory=dict)  # a fused sum counts as its reader's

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
    tile: Tile = PAPER_TILE,
    activations: str | None = None,
    quant: str = "q4_0",
    machine: Machine | str | None = None,
    progress: Progress | None = None,
) -> Misses:
    """The misses of one matrix times one vector, as in the paper: on one core, a band at a time,
    from cold caches."""
    check_callback("progress", progress)
    computer = check_machine(machine)
    model = as_model(one_matrix(rows, columns), quant)
    options = {"threads": 1, "read_streams": 1, "tile": tile, "activations": activations}
    plan = decode_plan(model, computer, 0, options)
    return _simulate(
        plan, model.spec.graph, plan.tasks[-1:], computer, [Moment(0, 0, {})], progress
    )


def misses(
    model: Model | ModelSpec,
    *,
    quant: str | None = None,
    machine: Machine | str | None = None,
    position: int = 64,
    warm: bool = True,
    routing: Routing | None = None,
    progress: Progress | None = None,
    **engine_options: Any,
) -> Misses:
    """The misses of one decoded token, with the Engine's options. If `warm`, it is a typical token
    of a long run, and otherwise the caches start empty.

    `routing` gives that token's experts by node; by default they are drawn at random.
    """
    check_callback("progress", progress)
    computer = check_machine(machine)
    model = as_model(model, quant)
    require(
        routing is None
        or (isinstance(routing, Mapping) and all(isinstance(v, Sized) for v in routing.values())),
        'routing must be a dict such as {"experts.0": [3, 5]}.',
    )
    check_choice("warm", warm, (True, False))
    plan = decode_plan(model, computer, position, engine_options)
    graph = model.spec.graph
    require(plan.tokens == 1, "Misses are simulated for one sequence. Leave `sequences` out.")
    generator = np.random.default_rng(0)
    if not warm:
        now = _moment_at(plan, graph, position, routing or {}, generator)
        return _simulate(plan, graph, plan.tasks, computer, [now], progress)
    earlier = earlier_routings(plan, graph, computer, generator)
    chosen = completed_routing(graph, routing or {}, typical_routing(graph, earlier, generator))
    addresses = ExpertAddresses(plan, graph)
    history = [Moment(0, 0, addresses.next_token(experts)) for experts in earlier[:-1]]
    before = _moment_at(plan, graph, max(position - 1, 0), earlier[-1], generator, addresses)
    now = _moment_at(plan, graph, position, chosen, generator, addresses)
    return _simulate(plan, graph, plan.tasks, computer, [before, now], progress, history)


def _moment_at(
    plan: Plan,
    graph: Graph,
    position: int,
    routing: Routing,
    generator: np.random.Generator,
    addresses: ExpertAddresses | None = None,
) -> Moment:
    """A random token at `position`, with the experts of `routing` and otherwise random ones.
    `addresses` remembers the earlier tokens. Without it, the expert cache is empty."""
    chosen = completed_routing(graph, routing, random_routing(graph, generator))
    token = int(generator.integers(graph.vocab_size))
    return Moment(token, position, (addresses or ExpertAddresses(plan, graph)).next_token(chosen))


def _simulate(
    plan: Plan,
    graph: Graph,
    tasks: Sequence[Task],
    machine: Machine,
    moments: Sequence[Moment],
    progress: Progress | None,
    history: Sequence[Moment] = (),
) -> Misses:
    """The misses of the last of `moments`, each of which replays `tasks`.

    Workers take turns, a shard at a time. The moments in `history` come first, and of them only the
    experts are replayed.
    """
    caches = Hierarchy(machine, plan.options.threads)
    token_bytes = sum(task.weight_bytes for task in tasks)
    require(
        token_bytes <= _MAX_TOKEN_BYTES,
        f"A token reads {token_bytes / 1e12:,.1f} TB of weights, and the simulator takes at most "
        f"{_MAX_TOKEN_BYTES / 1e12:g} TB. Choose a smaller shape, or use cflow.traffic.",
    )
    fraction = min(1.0, max(_SAMPLE_BYTES, 4 * machine.caches[-1].size_bytes) / token_bytes)
    shape = (plan.options.threads, len(machine.caches), len(CAUSES))
    experts = expert_tasks(tasks)
    passes: list[tuple[Moment, Sequence[Task]]] = [
        *((moment, [t for t in experts if t.node in moment.records]) for moment in history),
        *((moment, tasks) for moment in moments),
    ]
    total_bytes = sum(task.weight_bytes for _, replayed in passes for task in replayed)
    done = 0.0
    for moment, replayed in passes:
        by_operator: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(shape))
        by_node: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(shape))
        for task in replayed:
            # What arrives from the disk is in RAM, and in no cache.
            if (fetch := task.fetch) and not task.guess:
                size_bytes = fetch.end - fetch.start or fetch.count * fetch.size_bytes
                caches.overwrite(int(fetch.target), size_bytes)
            missed = np.zeros(shape)  # [thread, level, cause]
            for thread, shard, weight in _turns(task, fraction):
                for trace in shard_traces(plan, task, shard, moment):
                    missed[thread] += weight * caches.replay(trace, thread)
                    if progress:
                        progress(int(done), total_bytes)
                done += weight * task.weight_bytes / task.shards
            by_operator[_label(task, graph[task.node])] += missed
            by_node[task.node] += missed

    def levels(values: Iterable[float]) -> Levels:
        return tuple(round(value) for value in values)

    total = np.sum(list(by_operator.values()), axis=0)
    overall = levels(total.sum((0, 2)))
    return Misses(
        l1=overall[0],
        l2=overall[1] if len(overall) > 1 else None,
        l3=overall[2] if len(overall) > 2 else None,
        by_cause={cause: levels(total.sum(0)[:, index]) for index, cause in enumerate(CAUSES)},
        by_operator={name: levels(count.sum((0, 2))) for name, count in by_operator.items()},
        by_thread=tuple(levels(thread) for thread in total.sum(2)),
        machine=machine.name,
        sampled=any(weight != 1 for task in tasks for *_, weight in _turns(task, fraction)),
        by_node={name: levels(count.sum((0, 2))) for name, count in by_node.items()},
    )


def _label(task: Task, node: Node) -> str:
    """A task's name in `by_operator`. Blocks have tasks of like names, so theirs say the kind."""
    name = task.operator
    if task.guess:
        return f"{node.kind} guess"
    return f"{node.kind} {name}" if node.paper_weights else name


def _turns(task: Task, fraction: float) -> Iterator[tuple[int, int, float]]:
    """The shards to replay, in order, as (thread, shard, how many shards it stands for)."""
    owners = task.owners or task.workers[:1]
    lanes = []
    for lane, thread in enumerate(owners):
        shards = range(*share(0, task.shards, lane, len(owners)))
        kept = shards[: max(4, int(len(shards) * fraction))]
        lanes.append([(thread, shard, len(shards) / len(kept)) for shard in kept])
    return (turn for turns in zip_longest(*lanes) for turn in turns if turn)
