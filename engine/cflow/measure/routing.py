"""Which experts a model's routers choose."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cflow.analysis.expert_hits import ExpertHits
from cflow.errors import check_callback, check_int, require
from cflow.measure.windows import Tally, engine_for, scored_windows, tokens_in
from cflow.quants.formats import Floats
from cflow.runtime.engine import Engine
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
    windows = scored_windows(model, text, context, max_tokens)
    require(windows, "The text is empty. Give one that is like those that the model will read.")
    chosen: list[Choices] = []
    tally = Tally(tokens_in(windows), progress)
    with engine_for(model, windows, engine_options) as engine:
        for ids in windows:
            for token in _each_choice(engine, ids[:-1]):
                chosen.append(token)
                tally.add(1)
    return ExpertHits.of(model, chosen)


def choices(engine: Engine, ids: Sequence[int]) -> list[Choices]:
    """The experts that are chosen for each token in turn."""
    return list(_each_choice(engine, ids))


def _each_choice(engine: Engine, ids: Sequence[int]) -> Iterator[Choices]:
    sequence = engine.sequence()
    for token in ids:
        sequence.append([token])
        yield engine.executor.chosen_experts()


def logits_and_choices(engine: Engine, ids: Sequence[int]) -> Iterator[tuple[Floats, Choices]]:
    """Each token's logits and experts, from a prompt's long steps. From the disk these are many
    times faster than single tokens. The logits are valid until the next token's are taken."""
    tokens = [(token, position, 0) for position, token in enumerate(ids)]
    with engine.take_over() as executor:
        program = executor.for_prompts()
        size, tables = program.plan.tokens, program.plan.ports[0].chosen
        for start in range(0, len(tokens), size):
            (logits,) = executor.run(program, [tokens[start : start + size]], 0)
            chosen = {
                node: program.view(ref, size * top_k, np.int64).reshape(size, top_k).tolist()
                for node, (ref, top_k) in tables.items()
            }
            for index, row in enumerate(logits):
                yield executor.finite(row), {node: chosen[node][index] for node in chosen}


def experts_touched(chosen: Sequence[Choices]) -> int:
    return len({(node, expert) for one in chosen for node in one for expert in one[node]})
