"""Which experts a model's routers choose."""

from collections.abc import Sequence

from cflow.runtime.engine import Engine

Choices = dict[str, list[int]]  # one token's experts by node, the best first


def choices(engine: Engine, ids: Sequence[int]) -> list[Choices]:
    """For each token in turn."""
    sequence, chosen = engine.sequence(), []
    for token in ids:
        sequence.append([token])
        chosen.append(engine.executor.chosen_experts())
    return chosen


def experts_touched(chosen: Sequence[Choices]) -> int:
    return len({(node, expert) for one in chosen for node in one for expert in one[node]})
