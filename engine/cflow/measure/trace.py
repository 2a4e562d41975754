"""What happens inside a model while it reads a text: every node's output, and every routing."""

from __future__ import annotations

import difflib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from cflow.analysis.model_bytes import node_bytes
from cflow.blocks.experts.kernel import Route
from cflow.errors import CflowError, brief, check_int, require
from cflow.host.limits import require_memory
from cflow.measure.windows import room_to_score, scored_windows
from cflow.model.graph import Graph
from cflow.plan.plan import Ref
from cflow.quants.formats import Floats
from cflow.runtime.engine import check_engine_options, engine_with
from cflow.runtime.options import options_for
from cflow.runtime.probabilities import log_probability
from cflow.runtime.program import Program
from cflow.text.corpus import Text, names_a_corpus
from cflow.text.prompts import Prompt, prompt_ids
from cflow.text.stream import TextStream
from cflow.weights.layout import Layout
from cflow.weights.model import Model

if TYPE_CHECKING:
    from pandas import DataFrame

_ROUTING_TYPES = {"position": int, "layer": int, "rank": int, "expert": int, "weight": float}


@dataclass(frozen=True, eq=False)
class Trace:
    """What a model made of a text. All is measured in the engine, but the nodes' bytes are
    analytic."""

    tokens: DataFrame  # position, id, text, log_probability
    routing: DataFrame  # position, layer, rank, expert, weight, node
    nodes: DataFrame  # name, kind, layer, width, inputs, weight_bytes
    _outputs: dict[str, Floats]
    _scores: dict[str, Floats]  # by the router's node

    def hidden(self, name: str) -> Floats:
        """The output of the node of that name, as float32 [position, width]."""
        if not isinstance(name, str) or name not in self._outputs:
            near = difflib.get_close_matches(brief(name).strip("'"), self._outputs, 1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise CflowError(f"No node is named {brief(name)}.{hint} trace.nodes lists them.")
        return self._outputs[name].copy()

    def scores(self, router: int | str) -> Floats:
        """A router's logits for all its experts, as float32 [position, expert], with no bonus of a
        `cache_bias`. Give a node's name, or a layer's number for the first router in it."""
        routers = self.nodes[self.nodes["name"].isin(list(self._scores))]
        for name, layer in zip(routers["name"], routers["layer"], strict=True):
            if isinstance(router, str | int | np.integer) and router in (name, layer):
                return self._scores[name].copy()
        raise CflowError(
            f"No router has the layer or the name {brief(router)}. trace.routing lists them."
        )

    def __repr__(self) -> str:
        return (
            f"A trace of {len(self.tokens):,} tokens through {len(self.nodes):,} nodes (measured). "
            "See .tokens, .routing, .nodes, .hidden(name) and .scores(layer)."
        )


def trace(
    model: Model,
    text_or_ids: Prompt | Text,
    *,
    max_tokens: int | None = None,
    **engine_options: Any,
) -> Trace:
    """Read a text from an empty context, and keep what every node made of each token.

    A corpus (a file, a bundled text's name or a list of strings) is read in windows, as
    `perplexity` reads it. `position` then runs on through the windows.
    """
    import pandas as pd

    check_engine_options(engine_options)
    given = {name: value for name, value in engine_options.items() if name != "progress"}
    windows = _windows(model, text_or_ids, options_for(model, **given).context, max_tokens)
    graph, count = model.spec.graph, sum(map(len, windows))
    widths = [node.width for node in graph.nodes] + [node.experts for node in graph.routed_nodes]
    size_bytes = 4 * count * sum(widths)
    require_memory(size_bytes, f"A trace of {count:,} tokens", "Give max_tokens, or less text.")
    outputs = {node.name: np.empty((count, node.width), np.float32) for node in graph.nodes}
    scores = {node.name: np.empty((count, node.experts), np.float32) for node in graph.routed_nodes}
    tokens: list[tuple[int, int, str, float]] = []
    routes, first = [], 0
    with room_to_score(model, engine_options, size_bytes):
        engine = engine_with(model, engine_options | {"context": max(map(len, windows))})
    with engine, engine.take_over() as executor:
        for ids in windows:
            for program, within in executor.watch(ids):
                positions = range(first + within.start, first + within.stop)
                for name, (ref, stride) in program.plan.ports[0].values.items():
                    values = program.matrix(ref, stride, graph[name].width)
                    outputs[name][positions] = values[: len(positions)]
                for name, route in _routers(program):
                    values = program.matrix(Ref(route.scores), route.scores_stride, route.experts)
                    scores[name][positions] = values[: len(positions)]
                routes += _routes(program, graph, positions)
            tokens += _token_records(model, ids, first, outputs[graph.nodes[-1].name])
            first += len(ids)
    routing = pd.DataFrame(sorted(routes), columns=[*_ROUTING_TYPES, "node"])
    return Trace(
        pd.DataFrame(tokens, columns=["position", "id", "text", "log_probability"]),
        routing.astype(_ROUTING_TYPES),
        pd.DataFrame(_node_records(graph, executor.packed.layout)),
        outputs,
        scores,
    )


def _windows(model: Model, text: Any, context: int, max_tokens: int | None) -> list[list[int]]:
    """The ids of each stretch that is read from an empty context."""
    left = sys.maxsize if max_tokens is None else check_int("max_tokens", max_tokens, 1)
    if not _is_corpus(text):
        return [prompt_ids(model, text, context)[:left]]
    windows = []
    # A window holds one token more than it scores.
    for ids in scored_windows(model, text, max(context - 1, 1), left):
        windows.append(ids[:left])
        if (left := left - len(ids)) <= 0:
            break
    require(windows, "The text is empty. Give at least one token.")
    return windows


def _is_corpus(text: object) -> bool:
    if isinstance(text, list | tuple):
        return bool(text) and all(isinstance(document, str) for document in text)
    return names_a_corpus(text) if isinstance(text, str) else isinstance(text, os.PathLike)


def _routers(program: Program) -> Iterator[tuple[str, Route]]:
    """Each node that routes, with the operands of its real choice, and not of a guess at it."""
    for task in program.plan.tasks:
        if isinstance(task.operands, Route) and not task.guess:
            yield task.node, task.operands


def _routes(program: Program, graph: Graph, positions: range) -> list[tuple[Any, ...]]:
    """Each router's choices in the latest step, and their weights in the mix."""
    routes = []
    for name, route in _routers(program):
        count = len(positions) * route.top_k
        experts = program.view(Ref(route.chosen), count, np.int64).tolist()
        weights = program.view(Ref(route.shares), count, np.float32).tolist()
        layer = graph[name].layer
        for pair, (expert, weight) in enumerate(zip(experts, weights, strict=True)):
            index, rank = divmod(pair, route.top_k)
            rank += route.stronger
            routes.append((positions[index], layer, rank, expert, weight, name))
    return routes


def _token_records(
    model: Model, ids: list[int], first: int, logits: Floats
) -> Iterator[tuple[int, int, str, float]]:
    """A row for each token, with ln p(token | the tokens before it). Nothing predicts the first, so
    it gets NaN."""
    stream = TextStream(model, [])
    for position, token in enumerate(ids, first):
        log_p = log_probability(logits[position - 1], token) if position > first else np.nan
        yield position, token, stream.text_of(token), log_p


def _node_records(graph: Graph, layout: Layout) -> list[dict[str, Any]]:
    return [
        {key: getattr(node, key) for key in ("name", "kind", "layer", "width", "inputs")}
        | {"weight_bytes": node_bytes(node, layout)}
        for node in graph.nodes
    ]
