"""The experts that the simulated tokens choose, and the addresses at which they read them.

A simulation of a typical token needs what a long run of tokens leaves in the caches. Every token
reads the weights that are no experts, so one earlier token is enough to warm those. But an expert
may have been read many tokens ago and still be in the last cache. Tokens choose at random.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from cflow.blocks.experts.node import Experts
from cflow.errors import check_choice, check_int, require
from cflow.host.machine import Machine
from cflow.kernels.product import Matvec
from cflow.model.graph import Graph
from cflow.plan.plan import Arena, Plan, Ref, Task
from cflow.runtime.disk.expert_cache import ExpertCache, frame_bytes, frames_for
from cflow.runtime.disk.policies import Key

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
    for node in graph.routed_nodes:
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
    nodes = graph.routed_nodes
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
    """The experts of the token after `earlier`, chosen to bring its misses near a run's average.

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


def completed_routing(graph: Graph, given: Routing, otherwise: Routing) -> Routing:
    """The experts that were given, checked, and `otherwise` for the other nodes."""
    nodes = {node.name: node for node in graph.routed_nodes}
    routing = dict(otherwise)
    for name, chosen in given.items():
        check_choice("A node in routing", name, nodes)
        node = nodes[name]
        require(len(chosen) == node.top_k, f"routing must give {node.top_k} experts for {name!r}.")
        routing[name] = [check_int("An expert", e, 0, node.experts - 1) for e in chosen]
    for router in routers(graph):
        names = [node.name for node in router]
        if len(names) > 1 and given.keys() & set(names):
            experts = [expert for name in names for expert in routing[name]]
            require(
                given.keys() >= set(names) and len(set(experts)) == len(experts),
                f"{' and '.join(map(repr, names))} divide one router's choice between them. Give "
                "the experts of each, with none in common.",
            )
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


class ExpertAddresses:
    """Where the workers read each chosen expert: in its bank, in a buffer that the disk fills, or
    in the expert cache.

    One that the expert cache has kept is where it was, and so may still be in a CPU cache. One
    that has just come from the disk is in no CPU cache, so we give it an address that is new.
    """

    def __init__(self, plan: Plan, graph: Graph) -> None:
        self.plan = plan
        self._banks = {node.name: node.weights for node in graph.routed_nodes}
        self._fetches = {t.node: t.fetch for t in plan.tasks if t.fetch and not t.guess}
        frames = frames_for(plan)
        self._cache = ExpertCache(frames, plan.options.expert_cache_policy) if frames else None
        self._kept_at: dict[Key, Ref] = {}
        self._unused = Ref.to(Arena.DISK_BUFFERS, plan.sizes[Arena.DISK_BUFFERS])

    def next_token(self, routing: Routing) -> dict[str, list[Ref]]:
        """The addresses of the next token's experts, by node. Tokens must come in their order."""
        if self._cache:
            self._cache.advance(1)
        records = {}
        for name, chosen in routing.items():
            bank = self._banks[name]
            if self._cache:
                records[name] = self._through_cache(self._cache, [(bank, e) for e in chosen])
            elif fetch := self._fetches.get(name):
                records[name] = [fetch.target + n * fetch.size_bytes for n in range(len(chosen))]
            else:
                offsets = self.plan.layout.banks[bank].offsets
                records[name] = [Ref.to(Arena.WEIGHTS, offsets[expert]) for expert in chosen]
        return records

    def _through_cache(self, cache: ExpertCache, keys: list[Key]) -> list[Ref]:
        for key in [key for key in keys if cache.use(key) is None]:
            cache.admit(key)
            self._kept_at[key] = self._unused
            self._unused += frame_bytes(self.plan.layout)
        return [self._kept_at[key] for key in keys]
