"""What the planner, the traffic count, the simulator and the cost model ask of a kind of block."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from cflow.model.nodes import Node
from cflow.plan.emitter import Buffer, Emitter, Routed
from cflow.plan.plan import Plan
from cflow.plan.runs import Moment, Run
from cflow.weights.layout import Entry


@dataclass(frozen=True, kw_only=True)
class Kind:
    """Each `Any` below stands for the kind's own class of node."""

    # lower(out, node, *inputs) writes the node's tasks, and returns the buffer of its output.
    # A block's one input is already normalised.
    lower: Callable[..., Buffer]
    # The tasks that it writes, by name. Matrix products and its input's norm need no entry.
    operators: Mapping[str, Operator]
    # The stored bytes that one token reads, given where the node's tensors are stored.
    weight_bytes: Callable[[Any, Iterable[Entry]], int]
    # How many of its weights the paper's formulas count.
    paper_weights: Callable[[Any], int]
    # The matrix that reads the normalised input, and so decides how that is quantised.
    first_matrix: str | None = None
    # A part that runs as soon as the input exists. `lower` then gets its result, and runs only
    # when the output is needed.
    start: Callable[[Emitter, Any, Buffer], Routed] | None = None
    state: State | None = None
    streamable: bool = False  # whether stream="all" reads its matrices from the disk


@dataclass(frozen=True)
class State:
    """What a block remembers from one token to the next, for one sequence."""

    size_bytes: Callable[[Any, Plan], int]
    read_bytes: Callable[[Any, int, int], int]  # (node, position, bytes of a cached value)


@dataclass(frozen=True)
class Operator:
    """One kind of task. Each `Any` below stands for its kernel's operands."""

    accesses: Callable[[Any, Shard], Iterable[Run]]
    # work(operands, tokens, position), or None if it is so little that a fixed time describes it.
    work: Callable[[Any, int, int], Work] | None
    reported_as: str | None = None  # its name in results, if that is another


class Shard(NamedTuple):
    """The part of a task that the simulator replays."""

    number: int
    of: int
    moment: Moment


class Work(NamedTuple):
    read_bytes: int
    multiplies: float
    kv_cache_bytes: int = 0  # those of `read_bytes` that are in a KV cache


def all_bytes(node: Node, entries: Iterable[Entry]) -> int:
    return sum(entry.size_bytes for entry in entries)


def matrix_weights(node: Node) -> int:
    tensors = node.tensors().values()
    return sum(math.prod(tensor.shape) for tensor in tensors if tensor.kind == "matrix")


def not_counted(node: Node) -> int:
    """The paper leaves out the embedding, the head and the norms."""
    return 0
