"""Which experts a long run of tokens leaves in the caches, if each token chooses them at random.

Every token reads the other weights, so one earlier token is enough to warm those. But an expert
may have been read many tokens ago and still be in the last cache.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from cflow.analysis.expert_hits import experts_nodes
from cflow.blocks.experts.node import Experts
from cflow.host.machine import Machine
from cflow.kernels.product import Matvec
from cflow.model.graph import Graph
from cflow.plan.plan import Plan, Task
from cflow.runtime.disk.expert_cache import frames_for

Routing = Mapping[str, Sequence[int]]  # experts node -> the experts that it chose
# A cache's sets fill unevenly, so some lines outlast a whole cache's worth of other reads.
_CACHEFULS = 1.5


def expert_tasks(tasks: Sequence[Task]) -> list[Task]:
    return [
        task for task in tasks if isinstance(task.operands, Matvec) and task.operands.assignments
    ]


def routers(graph: Graph) -> list[list[Experts]]:
    """The nodes of each router. Those that divide its choice between them share no expert."""
    groups: dict[object, list[Experts]] = {}
    for node in experts_nodes(graph):
        split = node.chosen > node.top_k
        groups.setdefault((node.weights, node.inputs) if split else node.name, []).append(node)
    return list(groups.values())


def random_routing(graph: Graph, generator: np.random.Generator) -> Routing:
    routing: dict[str, list[int]] = {}
    for nodes in routers(graph):
        drawn = generator.choice(nodes[0].experts, _most_chosen(nodes), replace=False)
        routing |= _divided(drawn.tolist(), nodes)
    return routing


def earlier_routings(
    plan: Plan, graph: Graph, machine: Machine, generator: np.random.Generator
) -> list[Routing]:
    """The experts of the tokens before this one, oldest first. There is at least one token.

    They are drawn backwards in time, until every expert has appeared or the caches are full. An
    LRU cache remembers only a line's latest use, so an expert is listed only at its latest use.
    """
    nodes = experts_nodes(graph)
    chosen_bytes: Counter[str] = Counter()
    for task in expert_tasks(plan.tasks):
        chosen_bytes[task.node] += task.weight_bytes
    room_bytes = _room_for_experts(plan, machine)
    unseen = {node.name: set(range(node.experts)) for node in nodes}
    cached: set[tuple[str, int]] = set()  # (bank, expert), since nodes may share a bank
    routings: list[Routing] = []
    while not routings or (room_bytes > 0 and any(unseen.values())):
        routing, drawn = {}, random_routing(graph, generator)
        for node in nodes:
            if new := [expert for expert in drawn[node.name] if expert in unseen[node.name]]:
                routing[node.name] = new
                unseen[node.name].difference_update(new)
                added = {(node.weights, expert) for expert in new} - cached
                cached |= added
                room_bytes -= len(added) * chosen_bytes[node.name] / node.top_k
        if routing or not routings:
            routings.append(routing)
    return routings[::-1]


def typical_routing(
    graph: Graph, earlier: Sequence[Routing], generator: np.random.Generator
) -> Routing:
    """Experts for the token after `earlier`, chosen so that its misses are near a run's average.

    One random token may be lucky, and find all its experts in the cache. So each router's experts
    are ranked by their latest use, and the choices are spread evenly over the ranks. This is
    called stratified sampling.
    """
    groups = routers(graph)
    offsets = (generator.permutation(len(groups)) + 0.5) / len(groups)  # evenly between 0 and 1
    routing: dict[str, list[int]] = {}
    for nodes, offset in zip(groups, offsets, strict=True):
        experts, chosen = nodes[0].experts, _most_chosen(nodes)
        used = [
            e for token in reversed(earlier) for node in nodes for e in token.get(node.name, ())
        ]
        ranked = list(dict.fromkeys([*used, *generator.permutation(experts).tolist()]))
        ranks = (np.arange(chosen) + offset) * experts / chosen
        routing |= _divided([ranked[int(rank)] for rank in ranks], nodes)
    return routing


def _most_chosen(nodes: Sequence[Experts]) -> int:
    return max(node.chosen for node in nodes)


def _divided(chosen: list[int], nodes: Sequence[Experts]) -> dict[str, list[int]]:
    return {node.name: chosen[node.stronger :][: node.top_k] for node in nodes}


def _room_for_experts(plan: Plan, machine: Machine) -> float:
    """The bytes of experts that can still be cached, beside the weights that every token reads."""
    if plan.options.storage != "ram" and not frames_for(plan):  # each token reads them again
        return 0
    threads = plan.options.threads
    largest = max(cache.size_bytes * (1 if cache.shared else threads) for cache in machine.caches)
    matrices = {
        (op.weights, op.rows.first): task.weight_bytes  # a shared matrix counts once
        for task in plan.tasks
        if isinstance(op := task.operands, Matvec) and not op.assignments
    }
    return _CACHEFULS * largest - sum(matrices.values())
