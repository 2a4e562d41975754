"""What happens inside a model while it reads a text: every node's output, and every routing."""

from __future__ import annotations

import difflib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from cflow.analysis.traffic import node_bytes
from cflow.errors import CflowError, brief
from cflow.host.limits import require_memory
from cflow.kernels.experts import Route
from cflow.model.graph import Graph
from cflow.quants.formats import Floats
from cflow.runtime.engine import check_engine_options, engine_with, options_for
from cflow.runtime.program import Program
from cflow.runtime.stream import TextStream
from cflow.runtime.text import Prompt, prompt_ids
from cflow.tasks.plan import Ref
from cflow.weights.layout import Layout
from cflow.weights.model import Model

if TYPE_CHECKING:
    from pandas import DataFrame

_ROUTING_TYPES = {"position": int, "layer": int, "rank": int, "expert": int, "weight": float}


@dataclass(frozen=True, eq=False)
class Trace:
    """Measured in the engine, except for the nodes' bytes, which are analytic."""

    tokens: DataFrame  # position, id, text, log_probability
    routing: DataFrame  # position, layer, rank, expert, weight, node
    nodes: DataFrame  # name, kind, layer, width, inputs, weight_bytes
    _outputs: dict[str, Floats]

    def hidden(self, name: str) -> Floats:
        """float32 [position, width]: the output of the node of that name."""
        if not isinstance(name, str) or name not in self._outputs:
            near = difflib.get_close_matches(brief(name).strip("'"), self._outputs, 1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise CflowError(f"No node is named {brief(name)}.{hint} trace.nodes lists them.")
        return self._outputs[name].copy()

    def __repr__(self) -> str:
        return (
            f"A trace of {len(self.tokens):,} tokens through {len(self.nodes):,} nodes (measured). "
            "See .tokens, .routing, .nodes and .hidden(name)."
        )


def trace(model: Model, text_or_ids: Prompt, **engine_options: Any) -> Trace:
    """Read a text from an empty context, and keep what every node made of each token."""
    import pandas as pd

    check_engine_options(engine_options)
    given = {name: value for name, value in engine_options.items() if name != "progress"}
    ids = prompt_ids(model, text_or_ids, options_for(model, **given).context)
    graph = model.spec.graph
    size_bytes = 4 * len(ids) * sum(node.width for node in graph.nodes)
    require_memory(size_bytes, "A trace of that many tokens", "Trace a shorter text.")
    outputs = {node.name: np.empty((len(ids), node.width), np.float32) for node in graph.nodes}
    routes = []
    with (
        engine_with(model, engine_options | {"context": len(ids)}) as engine,
        engine.take_over() as executor,
    ):
        for program, positions in executor.watch(ids):
            for name, (ref, stride) in program.plan.ports[0].values.items():
                values = program.matrix(ref, stride, graph[name].width)
                outputs[name][positions] = values[: len(positions)]
            routes += _routes(program, graph, positions)
    routing = pd.DataFrame(sorted(routes), columns=[*_ROUTING_TYPES, "node"])
    return Trace(
        pd.DataFrame(_token_columns(model, ids, outputs[graph.nodes[-1].name])),
        routing.astype(_ROUTING_TYPES),
        pd.DataFrame(_node_records(graph, executor.packed.layout)),
        outputs,
    )


def _routes(program: Program, graph: Graph, positions: range) -> list[tuple[Any, ...]]:
    """Each router's choices in the latest step, and their weights in the mix."""
    routes = []
    for task in program.plan.tasks:
        if isinstance(route := task.operands, Route) and not task.guess:
            count = len(positions) * route.top_k
            experts = program.view(Ref(route.chosen), count, np.int64).tolist()
            weights = program.view(Ref(route.shares), count, np.float32).tolist()
            layer = graph[task.node].layer
            for pair, (expert, weight) in enumerate(zip(experts, weights, strict=True)):
                index, rank = divmod(pair, route.top_k)
                rank += route.stronger
                routes.append((positions[index], layer, rank, expert, weight, task.node))
    return routes


def _token_columns(model: Model, ids: list[int], logits: Floats) -> dict[str, Any]:
    """log p(token | the tokens before it). Nothing predicts the first token, so it gets NaN."""
    log_probabilities = [np.nan]
    for token, before in zip(ids[1:], logits[:-1], strict=True):
        shifted = before.astype(np.float64) - before.max()
        log_probabilities.append(shifted[token] - np.log(np.exp(shifted).sum()))
    stream = TextStream(model, [])
    return {
        "position": range(len(ids)),
        "id": ids,
        "text": [stream.text_of(token) for token in ids],
        "log_probability": log_probabilities,
    }


def _node_records(graph: Graph, layout: Layout) -> list[dict[str, Any]]:
    return [
        {key: getattr(node, key) for key in ("name", "kind", "layer", "width", "inputs")}
        | {"weight_bytes": node_bytes(node, layout)}
        for node in graph.nodes
    ]
