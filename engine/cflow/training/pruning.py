"""Pruning a model's feed-forward channels until they fit a cache."""

import bisect
import dataclasses
from dataclasses import dataclass
from functools import partial

import numpy as np

from cflow.analysis.model_bytes import node_bytes
from cflow.blocks.dense.node import FeedForward
from cflow.blocks.experts.node import Experts
from cflow.errors import check_callback, check_choice, check_int, require
from cflow.host.extras import require_torch
from cflow.host.machine import machine
from cflow.host.units import size_text
from cflow.model.graph import Graph
from cflow.model.hyperparameters import settings_of
from cflow.model.nodes import Tensor
from cflow.model.spec import StoredGraph
from cflow.quants.formats import BLOCK, Blocks, Floats
from cflow.text.corpus import Text
from cflow.weights.layout import Layout
from cflow.weights.model import Model, check_model
from cflow.weights.sources import Derived, Progress, Quantised, quant_for
from cflow.weights.tiles import PAPER_TILE

Gates = dict[str, np.ndarray]  # by a node's weights: a factor for each channel, 0 if it is removed


def prune(
    model: Model,
    text: Text,
    *,
    budget_bytes: int | None = None,
    method: str = "gates",
    steps: int = 60,
    progress: Progress | None = None,
) -> Model:
    """Remove FFN channels until a token reads at most `budget_bytes` of them, in the model's quant.

    The default budget is this CPU's largest cache that they overflow. "gates" learns on `text`
    which channels to keep. "activations" keeps those that add the most on `text`, and learns a
    factor for each. "magnitude" keeps those with the largest weights, and reads no text. Layers
    end up with widths of their own.
    """
    check_callback("progress", progress)
    return without_closed_channels(
        model, choose_gates(model, text, budget_bytes, method, steps, progress)
    )


def feed_forward_bytes(graph: Graph, quant: str) -> int:
    layout = Layout.of(graph, lambda tensor: quant_for(tensor, quant), PAPER_TILE)
    return sum(node_bytes(node, layout) for node in _prunable(graph).values())


def _feed_forward_quant(model: Model) -> str:
    """The one format of the FFNs' matrices. The other matrices, such as the head, may be in other
    formats."""
    tensors = model.spec.graph.tensors.values()
    quants = {model.weights.source.quant_of(t) for t in tensors if t.feed_forward}
    require(
        len(quants) == 1,
        "This model's FFNs mix quants, so their bytes are unclear. Load it with one quant.",
    )
    return quants.pop()


def default_budget(model: Model) -> int:
    size = feed_forward_bytes(model.spec.graph, _feed_forward_quant(model))
    smaller = [cache.size_bytes for cache in machine().caches if size / 8 < cache.size_bytes < size]
    require(
        smaller,
        f"No cache of this CPU is a little smaller than these FFNs' {size_text(size)}. Give "
        "budget_bytes.",
    )
    return max(smaller)


def choose_gates(
    model: Model,
    text: Text,
    budget_bytes: int | None,
    method: str,
    steps: int,
    progress: Progress | None,
) -> Gates:
    check_model(model)
    check_choice("method", method, ("gates", "activations", "magnitude"))
    graph = model.spec.graph
    nodes = _prunable(graph)
    require(nodes, f"{model.spec.name} has no feed-forward block to prune.")
    budget = (
        default_budget(model)
        if budget_bytes is None
        else check_int("budget_bytes", budget_bytes, 1)
    )
    least = feed_forward_bytes(
        _narrowed(graph, {name: min(BLOCK, node.hidden) for name, node in nodes.items()}),
        _feed_forward_quant(model),
    )
    require(
        least <= budget,
        f"A budget of {budget:,} bytes is too small: one block of 32 channels in each layer takes "
        f"{least:,}.",
    )
    choose = partial(_best_that_fit, model, budget=budget)
    if method == "magnitude":
        scores = {name: _magnitudes(model, node) for name, node in nodes.items()}
        return {name: kept.astype(np.float32) for name, kept in choose(scores).items()}
    require_torch()
    from cflow.training.objectives.activations import rank_and_rescale
    from cflow.training.objectives.gates import learn_gates, settled

    steps = check_int("steps", steps, 1)
    if method == "activations":
        return rank_and_rescale(model, text, choose, steps, progress)
    layout = model.layout(PAPER_TILE)
    costs = {name: node_bytes(node, layout) / node.hidden for name, node in nodes.items()}
    scores = learn_gates(model, text, costs, budget, steps, progress)
    return {
        name: np.maximum(settled(scores[name]), 1e-3) * kept
        for name, kept in choose(scores).items()
    }


def without_closed_channels(model: Model, gates: Gates) -> Model:
    graph = _narrowed(
        model.spec.graph, {name: int(np.count_nonzero(g)) for name, g in gates.items()}
    )
    spec = model.spec
    narrow = spec.replace(name=f"{spec.name}, pruned", wiring=StoredGraph(graph, settings_of(spec)))
    source = model.weights.source
    original = source.source if isinstance(source, Quantised) else source  # to round only once
    others = {name: source.quant_of(t) for name, t in graph.tensors.items() if not t.feed_forward}
    return Model(
        narrow,
        Quantised(_Pruned(original, spec.graph, gates), _feed_forward_quant(model), others),
        model.tokenizer,
        model.card,
        model.trained_graph,
    )


def _prunable(graph: Graph) -> dict[str, FeedForward]:
    """One node for each set of weights. Nodes that divide the chosen experts count as one."""
    return {
        node.weights: (
            dataclasses.replace(node, top_k=node.chosen, stronger=0, weaker=0)
            if isinstance(node, Experts)
            else node
        )
        for node in graph.nodes
        if isinstance(node, FeedForward)
    }


def _narrowed(graph: Graph, widths: dict[str, int]) -> Graph:
    nodes = (
        dataclasses.replace(n, hidden=widths[n.weights]) if isinstance(n, FeedForward) else n
        for n in graph.nodes
    )
    return Graph.of(nodes, graph.delays)


def _magnitudes(model: Model, node: FeedForward) -> np.ndarray:
    """The size of what goes into a channel times that of what comes out, against the layer's
    mean."""
    up, down = (model.weights.source.floats(node.tensors()[role]) for role in ("up", "down"))
    products = np.linalg.norm(up, axis=-1) * np.linalg.norm(down, axis=-2)  # [expert, channel]
    sizes = products.reshape(-1, node.hidden).mean(0)
    return sizes / sizes.mean()


def _best_that_fit(
    model: Model, scores: dict[str, np.ndarray], budget: int
) -> dict[str, np.ndarray]:
    """Which channels to keep: the best that fit the budget.

    Expected bytes promise nothing, so the real ones decide. Channels go in blocks of 32, the least
    wanted block first, since a part of a block would be padded to a whole one.
    """
    quant = _feed_forward_quant(model)
    ranked = {name: np.sort(score)[::-1] for name, score in scores.items()}
    blocks = sorted(
        (ranked[name][at : at + BLOCK].mean(), -at, name)
        for name in ranked
        for at in range(BLOCK, len(ranked[name]), BLOCK)
    )

    def widths(removed: int) -> dict[str, int]:
        return {name: len(score) for name, score in scores.items()} | {
            name: -at for _, at, name in blocks[:removed]
        }

    def fits(removed: int) -> bool:
        return feed_forward_bytes(_narrowed(model.spec.graph, widths(removed)), quant) <= budget

    kept = widths(bisect.bisect_left(range(len(blocks) + 1), True, key=fits))
    return {
        name: np.argsort(np.argsort(-score, kind="stable")) < kept[name]
        for name, score in scores.items()
    }


@dataclass
class _Pruned(Derived):
    """Each channel that is left, with its gate folded into the down projection."""

    graph: Graph
    gates: Gates

    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> Floats | Blocks:
        whole = self.graph.tensors[tensor.name]
        prefix, _, role = tensor.name.rpartition(".")
        if prefix not in self.gates or role not in ("gate", "up", "down", "gate_bias", "up_bias"):
            return self.source.read(whole, expert, rows)
        stored = self.source.read(whole, expert, slice(0, whole.shape[0]))
        values = stored.floats(whole.shape[1]) if isinstance(stored, Blocks) else stored
        gates = self.gates[prefix].astype(np.float32)
        return ((values * gates)[:, gates > 0] if role == "down" else values[gates > 0])[rows]
