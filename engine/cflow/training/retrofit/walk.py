"""The repair: one walk through the original model and the rewired one, block by block.

Just before a block of the rewired model reads the residual stream, two things are fitted.

1. The blocks that have written to the stream since it was last read get new output matrices, so
   that together they cancel what they can of its error. That error includes all earlier layers'.
2. If the block now reads another value than it was trained on, a square matrix M is fitted to
   guess the old input from the new one. Its first matrices W become W M, which has W's shape.

Each token counts by its error relative to the size of its stream, since a norm is what reads it.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeGuard

import numpy as np

from cflow.blocks.dense.node import Dense
from cflow.blocks.embedding.node import Embedding
from cflow.blocks.head.node import Head
from cflow.blocks.sum.node import Sum
from cflow.errors import require
from cflow.model.graph import Graph
from cflow.model.maths import linear
from cflow.model.nodes import Block, Sublayer, Tensor
from cflow.quants.formats import Floats
from cflow.reference import weights_of
from cflow.training.retrofit.one_block import by_window, embed
from cflow.training.retrofit.patched import Patched
from cflow.training.retrofit.ridge import held_out, ridge
from cflow.weights.sources import Source


class _Values:
    """The outputs of one graph's nodes. A sum is added up when it is first asked for."""

    def __init__(self, graph: Graph, source: Source) -> None:
        self.graph = graph
        sums = (node for node in graph.nodes if isinstance(node, Sum) and node.scalar)
        self.scalars = {node.name: weights_of(node, source)["scalar"].item() for node in sums}
        self.known: dict[str, Floats] = {}

    def __getitem__(self, name: str) -> Floats:
        if name not in self.known:
            self.known[name] = self.total(name, {})
        return self.known[name]

    def total(self, name: str, instead: dict[str, Floats]) -> Floats:
        """The value, if the blocks in `instead` had those outputs."""
        values = self.known | instead
        first, *rest = (np.float32(f) * values[term] for term, f in self.terms(name).items())
        return sum(rest, first)

    def terms(self, name: str) -> dict[str, float]:
        """The known values that add up to this one, each with its factor."""
        node = self.graph[name]
        if name in self.known or not isinstance(node, Sum):
            return {name: 1.0}
        terms: dict[str, float] = {}
        scale = node.scale * self.scalars.get(name, 1.0)
        for source, factor in zip(node.inputs, node.each_factor, strict=True):
            for term, share in self.terms(source).items():
                terms[term] = terms.get(term, 0) + scale * factor * share
        return terms

    def keep_only_for(self, blocks: Sequence[Block]) -> None:
        """Free whatever these blocks, which are still to run, will not read."""
        needed, seen = set(), set()
        waiting = [self.graph[block.name].inputs[0] for block in blocks]
        while waiting:
            if (name := waiting.pop()) in self.known:
                needed.add(name)
            elif name not in seen and isinstance(self.graph[name], Sum):
                seen.add(name)
                waiting += self.graph[name].inputs
        self.known = {name: self.known[name] for name in needed}


class Walk:
    """One repair, and the values that it keeps as it goes from block to block."""

    def __init__(
        self, trained: Graph, rewired: Graph, source: Source, windows: Sequence[Sequence[int]]
    ) -> None:
        self.graph, self.source, self.windows = rewired, source, windows
        self.lengths = [len(window) for window in windows]
        self.weights = Patched(source)
        self.original = _Values(trained, source)
        self.actual = _Values(rewired, source)
        # The new wiring's sums of the original blocks' outputs
        self.ideal = _Values(rewired, source)
        # The blocks whose output no block has read yet, with what they read. They can be changed.
        self.unread: dict[str, Floats] = {}
        self.hidden: dict[str, Floats] = {}  # of the dense FFNs among them
        self.is_changed = False  # until the first delay, the two models compute the same
        self.blocks = [node for node in rewired.nodes if isinstance(node, Block)]
        self.sharers = Counter(block.weights for block in self.blocks)

    def run(self, after_block: Callable[[int], None]) -> Patched:
        for node in self.graph.nodes:
            if isinstance(node, Embedding):
                x = embed(node, self.source, self.windows)
                for values in (self.original, self.actual, self.ideal):
                    values.known[node.name] = x
        for index, block in enumerate(self.blocks):
            self._visit(block)
            for values in (self.original, self.actual, self.ideal):
                values.keep_only_for(self.blocks[index + 1 :])
            after_block(index + 1)
        return self.weights

    def _visit(self, block: Block) -> None:
        name = block.inputs[0]
        self._refit_writers(name)
        if isinstance(block, Head):
            return
        trained_input = self.original[self.original.graph[block.name].inputs[0]]
        target = self._forward(block, self.source, trained_input)
        require(np.isfinite(target).all(), f"{block.name!r} gives NaN: the weights are damaged.")
        self.original.known[block.name] = self.ideal.known[block.name] = target
        x = self.actual[name]
        is_moved = not np.array_equal(self.ideal[name], trained_input)
        self.is_changed |= is_moved
        if is_moved and self._can_fit(block):
            self._refit_reader(block, x, trained_input, target)
        self.actual.known[block.name] = self._output(block, x) if self.is_changed else target
        if self._can_fit(block):
            self.unread[block.name] = x

    def _forward(self, block: Block, source: Source, x: Floats) -> Floats:
        return by_window(partial(block.forward, weights_of(block, source)), x, self.lengths)

    def _output(self, block: Block, x: Floats) -> Floats:
        if not (self._can_fit(block) and isinstance(block, Dense)):
            return self._forward(block, self.weights, x)
        w = weights_of(block, self.weights)
        hidden = by_window(partial(block.hidden_values, w), block.normalise(w, x), self.lengths)
        self.hidden[block.name] = hidden
        return linear(w, "down", hidden)

    def _can_fit(self, block: Block) -> TypeGuard[Sublayer]:
        """Weights that several blocks share cannot be fitted to one of them."""
        return isinstance(block, Sublayer) and self.sharers[block.weights] == 1

    def _refit_reader(
        self, block: Sublayer, x: Floats, trained_input: Floats, target: Floats
    ) -> None:
        tensors, w = block.readers(), weights_of(block, self.source)
        stale, fresh = block.normalise(w, x), block.normalise(w, trained_input)
        deltas = ridge([stale], fresh - stale, np.ones((len(x), 1), np.float32))
        if deltas is None:
            return
        square = np.eye(x.shape[1], dtype=np.float32) + deltas[0].T
        new = self.weights.with_tensors({t: self.weights.floats(t) @ square for t in tensors})
        if any(map(new.is_coarse, tensors)):
            before, after = (self._forward(block, each, x) for each in (self.weights, new))
            if _error(after, target) >= _error(before, target):
                return
        self.weights = new

    def _refit_writers(self, name: str) -> None:
        """Bring the value of that name closer to its ideal, before anything reads it."""
        factors = {term: f for term, f in self.actual.terms(name).items() if term in self.unread}
        inputs = {term: self.unread.pop(term) for term in factors}
        hidden = {term: self.hidden.pop(term) for term in factors if term in self.hidden}
        if not self.is_changed:
            return
        writers = [b for b in self.blocks if self._can_fit(b) and factors.get(b.name)]
        writers = [b for b in writers if b.name in hidden or not isinstance(b, Dense)]
        if not writers:
            return
        ideal, before = self.ideal[name], self.actual.total(name, {})
        features = [hidden.get(block.name, self.actual[block.name]) for block in writers]
        deltas = ridge(features, ideal - before, _token_weights(ideal))
        if deltas is None:
            return
        new, outputs = self.weights, {}
        for block, read, delta in zip(writers, features, deltas, strict=True):
            delta /= np.float32(factors[block.name])
            changed = _with_output_corrected(block, new, delta)
            new = new.with_tensors(changed)
            if isinstance(block, Dense):
                outputs[block.name] = linear(weights_of(block, new), "down", read)
            elif any(map(new.is_coarse, changed)):
                outputs[block.name] = self._forward(block, new, inputs[block.name])
            else:
                outputs[block.name] = read + read @ delta
        if _error(self.actual.total(name, outputs), ideal) < _error(before, ideal):
            self.weights = new
            self.actual.known |= outputs


def _with_output_corrected(block: Sublayer, weights: Source, delta: Floats) -> dict[Tensor, Floats]:
    """A dense FFN's output gains hidden Δ. Any other block's output y gains y Δ."""
    tensors = block.tensors()
    matrix, bias = tensors[block.last_matrix], tensors.get(f"{block.last_matrix}_bias")
    if isinstance(block, Dense):
        return {matrix: weights.floats(matrix) + delta.T}
    square = np.eye(block.width, dtype=np.float32) + delta.T
    changed = {matrix: square @ weights.floats(matrix)}
    if bias:  # it is a row, or a row for each expert
        changed[bias] = weights.floats(bias) @ square.T
    return changed


def _token_weights(values: Floats) -> Floats:
    """1 / |value|. A few tokens, such as the first, have values that are hundreds of times the
    usual size, and would otherwise decide the whole fit."""
    sizes = np.linalg.norm(values, axis=1, keepdims=True)
    weights: Floats = 1 / np.maximum(sizes, 0.1 * np.median(sizes) + 1e-12)
    return weights


def _error(values: Floats, ideal: Floats) -> float:
    """The squared relative error, on a sample of the tokens."""
    rows = held_out(len(ideal))
    return float(np.square((values[rows] - ideal[rows]) * _token_weights(ideal[rows])).sum())
