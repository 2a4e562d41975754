"""From a graph to a plan: which tasks there are, and in which order workers prefer them.

Each kind of block writes its own tasks (see `blocks/`). The planner visits the nodes in the
graph's order, and departs from it in two ways:

- A sum is postponed until something reads it. If that is a block, one task both adds the sum and
  normalises it for the block. This is operator fusion, and it saves a task and a wait.
- An experts node is split. Its router runs as soon as its input exists, and its experts are
  postponed until something reads their output. The disk is read in between.

With lookahead, a router also runs once before that, on an earlier layer's value, to make a guess.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from cflow.blocks.norm import tasks as norm
from cflow.blocks.sum import tasks as sums
from cflow.blocks.sum.node import Sum
from cflow.kernels.groups import GROUP
from cflow.model.graph import Graph
from cflow.model.nodes import Block, Node
from cflow.plan.disk_tasks import ReadAhead, guesses_by_source, read_from_disk
from cflow.plan.emitter import Buffer, Chain, Emitter, Routed
from cflow.plan.plan import Arena, Plan, Port
from cflow.weights.layout import Layout

if TYPE_CHECKING:
    from cflow.runtime.options import Options


def make_plan(
    graph: Graph,
    layout: Layout,
    options: Options,
    tokens: int = 1,
    ports: int = 1,
    *,
    keep_all: bool = False,
) -> Plan:
    """The tasks of a step of `tokens` tokens. The graph runs once for each of the `ports`."""
    plan = Plan(layout, options, tokens, keep_all, _for_outputs(graph, options, tokens))
    for node in graph.nodes:
        if node.keeps_state:
            size_bytes = node.state_bytes(options.context, options.kv_bytes) * options.sequences
            plan.states[node.name] = plan.reserve(size_bytes, Arena.KV_CACHE)
    lowerings = [_Lowering(graph, Chain.start(plan)) for _ in range(ports)]
    for node in graph.nodes:
        for lowering in lowerings:
            lowering.visit(node)
    plan.ports += [lowering.port() for lowering in lowerings]
    return plan


def _for_outputs(graph: Graph, options: Options, tokens: int) -> set[str]:
    """The nodes that a token can do without if it needs no logits, as most of a prompt's do not.

    Such a token only has to leave its keys, values and other states behind. So it can stop at the
    last node that keeps any. That saves the last layer's FFN, and most of a model whose later
    layers share a KV cache. A small step has loops for exactly its size, and leaves out only the
    head.
    """
    if tokens <= GROUP or not graph.mixers:
        return {graph.nodes[-1].name}
    for_all = {node.name for node in graph.nodes if node.keeps_state and not node.lender}
    if options.storage != "ram":  # so that the expert cache sees the whole prompt
        for_all |= {node.name for node in graph.routed_nodes}
    for node in reversed(graph.nodes):
        if node.name in for_all:
            for_all.update(node.inputs)
    return {node.name for node in graph.nodes} - for_all


class _Lowering:
    """One walk through the graph, for one port."""

    def __init__(self, graph: Graph, chain: Chain) -> None:
        self.graph = graph
        self.chain = chain
        self.read_ahead = ReadAhead(graph, chain)
        self.values: dict[str, Buffer] = {}  # the outputs of the nodes whose tasks are written
        self.started: dict[str, Routed] = {}  # the split blocks that wait for their second part
        self.readers_left = Counter(name for node in graph.nodes for name in node.inputs)
        self.split_readers: dict[str, list[Block]] = defaultdict(list)  # by the node they read
        for node in graph.routed_nodes:
            self.split_readers[node.inputs[0]].append(node)
        self.guesses = guesses_by_source(graph, chain.plan.options.lookahead)
        self.readers_left.update({name: len(later) for name, later in self.guesses.items()})
        self.guessed_by: dict[str, int] = {}  # an experts node -> the task that asked for its guess

    def visit(self, node: Node) -> None:
        if isinstance(node, Sum):
            # This sum is postponed, but not the sums that it reads. Otherwise a long chain of
            # them could pile up, and keep all their inputs in memory.
            for name in node.inputs:
                if isinstance(self.graph[name], Sum):
                    self._value(name)
        elif not node.is_routed:
            self._value(node.name)
        for block in self.split_readers[node.name]:
            self._start(block)
        for later in self.guesses.get(node.name, ()):
            self._guess(later, node.name)

    def port(self) -> Port:
        head = self.graph.nodes[-1]
        logits = self.values[head.name]
        return Port(
            self.chain.step,
            logits.ref,
            logits.stride,
            head.width,
            self.chain.chosen,
            {name: (value.ref, value.stride) for name, value in self.values.items()},
        )

    def _value(self, name: str) -> Buffer:
        """A node's output. Its tasks are written now, unless that has been done."""
        if name not in self.values:
            self.values[name] = self._lower(self.graph[name])
        return self.values[name]

    def _lower(self, node: Node) -> Buffer:
        lower = node.home("tasks").lower
        if node.name in self.started:  # the second part of a split block
            routed = self.started.pop(node.name)
            return lower(self._emitter(node, routed.buffers[-1:]), node, routed)
        if isinstance(node, Block):
            others = list(map(self._value, node.inputs[1:]))
            streamed = self.read_ahead.weights_of(node)
            out, x = self._normalised_input(node)
            out.streamed = streamed
            y = lower(out, node, x, *others)
            self._done_reading(node.inputs[1:])
            if streamed:
                self.chain.release(streamed[0])
            return y
        if isinstance(node, Sum):
            terms = self._terms(node)
            y = lower(self._adder(node, terms), node, *terms)
        else:
            inputs = list(map(self._value, node.inputs))
            y = lower(self._emitter(node, inputs), node, *inputs)
        self._done_reading(node.inputs)
        return y

    def _start(self, block: Block) -> None:
        """The first part of a split block, and the read from the disk that it may ask for."""
        self.readers_left.update(block.inputs)  # a router may read it again, for a norm of its own
        out, x = self._normalised_input(block)
        routed = block.home("tasks").start(out, block, self.values[block.inputs[0]], x)
        self.started[block.name] = routed
        self._done_reading(block.inputs)
        if routed.fetch:
            tables, records = routed.buffers
            guess = self.guessed_by.get(block.name)
            fetch = dataclasses.replace(routed.fetch, guessed_by=guess)
            read_from_disk(out, fetch, records, tables.writers + ([guess] if guess else []))

    def _guess(self, node: Block, source: str) -> None:
        """Run a later node's norm and router on `source`, and ask for what they choose."""
        value = self._value(source)
        out = Emitter(self.chain, node, value.writers, guess=True)
        x = norm.normalise(out, node, value, "router")
        routed = node.home("tasks").start(out, node, value, x)
        self._done_reading([source])
        assert routed.fetch
        (tables,) = routed.buffers
        self.guessed_by[node.name] = read_from_disk(out, routed.fetch, tables, tables.writers)
        self.chain.release(x, tables)

    def _normalised_input(self, block: Block) -> tuple[Emitter, Buffer]:
        """Write a block's first task. Returns the emitter for its other tasks, and their input."""
        source, matrix = self.graph[block.inputs[0]], block.first_matrix
        if isinstance(source, Sum) and source.name not in self.values:
            # The fusion: this block is the sum's first reader, so its norm does the adding too.
            terms = self._terms(source)
            out = self._adder(block, terms)
            total, x = norm.add_and_normalise(out, block, terms, source, matrix)
            self.values[source.name] = total  # for the sum's other readers
            self._done_reading(source.inputs)
        else:
            value = self._value(source.name)
            out = self._emitter(block, [value])
            x = norm.normalise(out, block, value, matrix)
        self._done_reading([source.name])
        return out, x

    def _terms(self, node: Sum) -> list[sums.Term]:
        """A sum's inputs. If one task cannot add so many, the first ones are added beforehand."""
        terms = list(map(sums.Term, map(self._value, node.inputs), node.each_factor))
        while len(terms) > sums.MAX_TERMS:
            first, rest = terms[: sums.MAX_TERMS], terms[sums.MAX_TERMS :]
            terms = [sums.Term(sums.add(self._adder(node, first), first)), *rest]
        return terms

    def _adder(self, node: Node, terms: Iterable[sums.Term]) -> Emitter:
        return self._emitter(node, [term.value for term in terms])

    def _emitter(self, node: Node, inputs: Iterable[Buffer]) -> Emitter:
        return Emitter(self.chain, node, [task for buffer in inputs for task in buffer.writers])

    def _done_reading(self, names: Iterable[str]) -> None:
        """After its last reader, a value's buffer can be used again. The head's input is kept,
        because the port shows it."""
        for name in names:
            self.readers_left[name] -= 1
            if not self.readers_left[name] and name not in self.graph.nodes[-1].inputs:
                self.chain.release(self.values[name])
