"""The dependency graph of one token: the only description of an architecture that anyone reads."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cflow.blocks.embedding.node import Embedding
from cflow.blocks.experts.node import Experts
from cflow.blocks.head.node import Head
from cflow.blocks.kinds import KINDS
from cflow.errors import CflowError, check_int, require
from cflow.model.nodes import Mixer, Node, Tensor, TensorGroup
from cflow.model.versions import stored_fields


@dataclass(frozen=True)
class Graph:
    """Nodes in compute order: each comes after its inputs, and the head comes last."""

    nodes: tuple[Node, ...]
    delays: tuple[int, int] | None = None  # (δd, δe), if the wiring says that the law applies

    @classmethod
    def of(cls, nodes: Iterable[Node], delays: tuple[int, int] | None = None) -> "Graph":
        """Check the nodes, order them, and drop those that the head does not need."""
        named: dict[str, Node] = {}
        for node in nodes:
            require(node.name not in named, f"Two nodes are named {node.name!r}. Rename one.")
            named[node.name] = node
        heads = [node for node in named.values() if isinstance(node, Head)]
        require(len(heads) == 1, f"A graph needs exactly one head, but this one has {len(heads)}.")
        ordered = _inputs_first(named)
        needed = {heads[0].name}
        for node in reversed(ordered):
            if node.name in needed:
                needed.update(node.inputs)
        graph = cls(tuple(node for node in ordered if node.name in needed), delays)
        graph._check_widths()
        graph._check_lenders()
        return graph

    def __getitem__(self, name: str) -> Node:
        return self._by_name[name]

    @cached_property
    def _by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Every distinct weight, in the order of first use."""
        return {t.name: t for node in self.nodes for t in node.tensors().values()}

    @cached_property
    def stored(self) -> dict[str, TensorGroup]:
        """How each weight is stored. Graphs that agree on this can run the same bytes."""
        groups = (group for node in self.nodes for group in node.groups().values())
        return {part.name: group for group in groups for part in group.parts}

    @cached_property
    def routed_nodes(self) -> tuple[Experts, ...]:
        """The nodes in which a router chooses among experts."""
        return tuple(node for node in self.nodes if isinstance(node, Experts))

    @property
    def vocab_size(self) -> int:
        return self.nodes[-1].width

    @property
    def max_context(self) -> int | None:
        """The most positions that it can run, if it has such a limit."""
        return min(filter(None, (node.position_limit for node in self.nodes)), default=None)

    def context_within(self, positions: int) -> int:
        """The longest context that it can run, up to `positions`."""
        return min(positions, self.max_context or positions)

    def check_context(self, positions: int) -> None:
        limit = self.context_within(positions)
        require(
            positions <= limit,
            f"This model can run at most {limit:,} positions, and {positions:,} were asked for. "
            f"Use a context of {limit:,} or less.",
        )

    @cached_property
    def knobs(self) -> frozenset[str]:
        """The knobs of a spec, such as "dense_delay", for which this graph has a block."""
        return frozenset(knob for node in self.nodes for knob in node.knobs)

    @property
    def has_experts(self) -> bool:
        return bool(self.routed_nodes)

    @cached_property
    def mixers(self) -> list[Mixer]:
        return [node for node in self.nodes if isinstance(node, Mixer)]

    @property
    def state_title(self) -> str:
        """What its mixers keep, in words, such as "KV cache and state"."""
        return " and ".join(sorted({node.state_title for node in self.mixers})) or "KV cache"

    @cached_property
    def rewind_positions(self) -> float:
        """How many positions all of its mixers can go back. With 0, no guess can be taken back."""
        return min((node.rewind_positions for node in self.mixers), default=math.inf)

    def can_rewind(self, written: int, position: int) -> bool:
        """Whether all states that have taken in `written` positions can go back to `position`."""
        is_near = written - position <= self.rewind_positions  # this spares most steps the loop
        return is_near or all(node.can_rewind(written, position) for node in self.mixers)

    def heaviest_path(self, cost: Callable[[Node], float]) -> tuple[float, tuple[str, ...]]:
        """The most costly chain of nodes from the embedding to the head, and its cost."""
        total: dict[str, float] = {}
        before: dict[str, str | None] = {}
        for node in self.nodes:
            costliest = max(node.inputs, key=total.__getitem__, default=None)
            before[node.name] = costliest
            total[node.name] = cost(node) + (total[costliest] if costliest else 0)
        path = [self.nodes[-1].name]
        while previous := before[path[-1]]:
            path.append(previous)
        return total[path[0]], tuple(reversed(path))

    def to_json(self) -> dict[str, Any]:
        nodes = [{"kind": node.kind, **stored_fields(node, type(node))} for node in self.nodes]
        return {"nodes": nodes, "delays": self.delays}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Graph":
        nodes = []
        for entry in data["nodes"]:
            fields = dict(entry)
            kind = fields.pop("kind")
            require(kind in KINDS, f"Nodes of kind {kind!r} are unknown. Upgrade cflow-lab.")
            nodes.append(KINDS[kind](**fields))
        if data["delays"] is None:
            return cls.of(nodes)
        dense, expert = (check_int("A delay", delay, 0) for delay in data["delays"])
        return cls.of(nodes, (dense, expert))

    def _check_lenders(self) -> None:
        """A state must be written before it is read, and only inputs put nodes in order."""
        lenders = {node.lender for node in self.nodes}
        behind: dict[str, set[str]] = {}  # the lenders that each node's output depends on
        for node in self.nodes:
            earlier = {lender for name in node.inputs for lender in behind[name]}
            require(
                not node.lender or (node.lender in earlier and node.can_borrow(self[node.lender])),
                f"{node.name!r} cannot read the state of {node.lender!r}. Name a block of the same "
                "kind and shape that has a state of its own, and on which its input depends.",
            )
            behind[node.name] = earlier | ({node.name} & lenders)

    def _check_widths(self) -> None:
        for node in self.nodes:
            sources = map(self.__getitem__, node.inputs)
            for source, expected in zip(sources, node.input_widths, strict=True):
                require(
                    source.width == expected,
                    f"Width mismatch at {node.name!r}: it takes {expected} values, but its input "
                    f"{source.name!r} gives {source.width}. Give both the same width.",
                )
            for tensor in node.tensors().values():
                shared = self.tensors[tensor.name]
                require(
                    tensor == shared,
                    f"Width mismatch at {node.name!r}: it needs {tensor.name!r} in the shape "
                    f"{tensor.full_shape}, but shares it with a node that needs "
                    f"{shared.full_shape}. Give it weights of its own.",
                )
            for group in node.groups().values():
                require(
                    all(self.stored[part.name] == group for part in group.parts),
                    f"{node.name!r} shares {group.name!r} with a node that has other heads or "
                    "another kind of activation. Give it weights of its own.",
                )
            if isinstance(node, Embedding):
                require(
                    node.vocab_size == self.vocab_size,
                    f"{node.name!r} and the head disagree on the size of the vocabulary.",
                )


def _inputs_first(named: dict[str, Node]) -> list[Node]:
    """A depth-first topological order that keeps the written order wherever it can."""
    ordered: dict[str, Node] = {}
    for start in named:
        trail = [start]
        while trail:
            node = named[trail[-1]]
            waiting = next((name for name in node.inputs if name not in ordered), None)
            if waiting is None:
                ordered[trail.pop()] = node
            elif waiting not in named:
                raise CflowError(f"{node.name!r} reads {waiting!r}, but no node has that name.")
            elif waiting in trail:
                cycle = " reads ".join(map(repr, [*trail[trail.index(waiting) :], waiting]))
                raise CflowError(f"The graph has a cycle: {cycle}. Read an earlier value instead.")
            else:
                trail.append(waiting)
    return list(ordered.values())
