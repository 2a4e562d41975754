"""Which experts a model's routers choose."""

from collections.abc import Iterator, Sequence
from typing import Any

from cflow.analysis.expert_hits import ExpertHits
from cflow.errors import check_callback, check_int, require
from cflow.measure.quality import scored_windows
from cflow.runtime.engine import Engine, engine_with
from cflow.text.corpus import Text
from cflow.weights.model import Model, check_model
from cflow.weights.sources import Progress

Choices = dict[str, list[int]]  # one token's experts by node, the best first
_CONTEXT = 512


def expert_hits(
    model: Model,
    text: Text,
    *,
    max_tokens: int = 512,
    context: int | None = None,
    progress: Progress | None = None,
    **engine_options: Any,
) -> ExpertHits:
    """Read `text` one token at a time, and note which experts the routers choose. The result gives
    the hit rate of an expert cache of any size, and `predict` and `fit` take it as `hit_rate`."""
    check_model(model)
    check_callback("progress", progress)
    graph = model.spec.graph
    require(graph.has_experts, f"{model.spec.name} has no experts, so none can be cached.")
    check_int("max_tokens", max_tokens, 1)
    if context is None:
        context = model.spec.context_within(_CONTEXT)
    context = graph.context_within(check_int("context", context, 1, 1 << 24))
    scored = scored_windows(model, text, context, max_tokens, count_bytes=False)
    windows = [ids[:-1] for ids, _ in scored]
    require(windows, "The text is empty. Give one that is like those that the model will read.")
    chosen: list[Choices] = []
    total = sum(map(len, windows))
    with engine_with(model, engine_options | {"context": max(map(len, windows))}) as engine:
        for ids in windows:
            for token in _each_choice(engine, ids):
                chosen.append(token)
                if progress:
                    progress(len(chosen), total)
    return ExpertHits.of(model, chosen)


def choices(engine: Engine, ids: Sequence[int]) -> list[Choices]:
    """For each token in turn."""
    return list(_each_choice(engine, ids))


def _each_choice(engine: Engine, ids: Sequence[int]) -> Iterator[Choices]:
    sequence = engine.sequence()
    for token in ids:
        sequence.append([token])
        yield engine.executor.chosen_experts()


def experts_touched(chosen: Sequence[Choices]) -> int:
    return len({(node, expert) for one in chosen for node in one for expert in one[node]})
