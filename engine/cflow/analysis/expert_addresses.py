"""Where the workers read a chosen expert, for the cache simulator."""

from cflow.analysis.expert_hits import experts_nodes
from cflow.analysis.steady_state import Routing
from cflow.model.graph import Graph
from cflow.plan.plan import Arena, Plan, Ref
from cflow.runtime.disk.expert_cache import ExpertCache, Key, frame_bytes, frames_for


class ExpertAddresses:
    """An expert is read in its bank, in a buffer that the disk fills, or in the expert cache.

    One that the expert cache has kept is where it was, and so may still be in a CPU cache. One
    that has just come from the disk is in no CPU cache, so we give it an address that is new.
    """

    def __init__(self, plan: Plan, graph: Graph) -> None:
        self.plan = plan
        self._banks = {node.name: node.weights for node in experts_nodes(graph)}
        self._fetches = {t.node: t.fetch for t in plan.tasks if t.fetch and not t.guess}
        frames = frames_for(plan)
        self._cache = ExpertCache(frames) if frames else None
        self._kept_at: dict[Key, Ref] = {}
        self._unused = Ref.to(Arena.DISK_BUFFERS, plan.sizes[Arena.DISK_BUFFERS])

    def next_token(self, routing: Routing) -> dict[str, list[Ref]]:
        """Each node's addresses. Call it for the tokens in their order."""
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
