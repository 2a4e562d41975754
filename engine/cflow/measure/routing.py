"""Which experts a model's routers choose."""

from collections.abc import Sequence

from cflow.runtime.engine import Engine

Choices = dict[str, list[int]]  # one token's experts by node, the best first


def choices(engine: Engine, ids: Sequence[int]) -> list[Choices]:
    """For each token in turn. The ids must be valid, and fit the engine's context."""
    chosen = []
    for position, token in enumerate(ids):
        engine._executor.decode(token, position)
        chosen.append(engine._executor.chosen_experts())
    return chosen


def experts_touched(chosen: Sequence[Choices]) -> int:
    return len({(node, expert) for one in chosen for node in one for expert in one[node]})
