"""The tasks that ask for weights to be read from the disk."""

from collections import defaultdict
from typing import NamedTuple

from cflow.blocks.experts.node import Experts
from cflow.host.memory import PAGE_BYTES, round_up
from cflow.kernels.product import Matvec
from cflow.model.graph import Graph
from cflow.model.nodes import Node, Sublayer
from cflow.plan.emitter import Buffer, Chain, Emitter
from cflow.plan.plan import Fetch, Plan
from cflow.simd.system import call, longs, read, scratch
from cflow.weights.layout import Entry, Layout

_READ_AHEAD_BLOCKS = 2  # one layer's attention and dense FFN
_READ_BYTES = 4 << 20
Streamed = tuple[Buffer, int]  # a block's weights, and the offset that they were read from


class Request(NamedTuple):
    """The operands of a task that asks for its reads from the disk, by writing its number down the
    reader's pipe."""

    write: int
    pipe: int
    task: int


def request(address: int, shard: int, shards: int, upcoming: int) -> int:
    task, message = read(Request, address), scratch()
    longs(message)[0] = task.task
    call(task.write, (task.pipe, message, 8))
    return 0


def read_from_disk(out: Emitter, fetch: Fetch, target: Buffer, waits: list[int]) -> int:
    operands = Request(write=0, pipe=0, task=len(out.plan.tasks))
    return out.emit("read", request, operands, [], [target], shards=1, waits=waits, fetch=fetch)


def resident_entries(graph: Graph, plan: Plan, layout: Layout) -> list[Entry]:
    """The weights that no task reads from the disk, and which therefore have to be in RAM."""
    products = {(t.node, t.operator) for t in plan.tasks if isinstance(t.operands, Matvec)}
    streams_all = plan.options.stream == "all"
    return [
        entry
        for node in graph.nodes
        for role, entry in layout.entries_of(node).items()
        if not entry.fused.experts
        and not (streams_all and _is_streamable(node) and (node.name, role) in products)
    ]


def _is_streamable(node: Node) -> bool:
    """Whether stream="all" reads its matrices from the disk. Experts have their own way."""
    return isinstance(node, Sublayer) and not node.is_routed


def guesses_by_source(graph: Graph, lookahead: int) -> dict[str, list[Experts]]:
    """The experts nodes whose choice is guessed, by the value that it is guessed from.

    The residual stream changes little from one layer to the next. So a router that is given the
    input of an earlier layer's router chooses mostly the experts that it will choose later.
    """
    readers = defaultdict(list)
    for node in graph.routed_nodes:
        readers[node.inputs[0]].append(node)
    inputs = [node for node in graph.nodes if node.name in readers] if lookahead else []
    guesses: dict[str, list[Experts]] = defaultdict(list)
    for place, real in enumerate(inputs[1:], 1):
        source = inputs[max(place - lookahead, 0)]
        if source.width == real.width:
            guesses[source.name] += readers[real.name]
    return guesses


class ReadAhead:
    """The reads of stream="all": each block's weights, a few blocks before they are needed."""

    def __init__(self, graph: Graph, chain: Chain) -> None:
        self.graph = graph
        self.chain = chain
        nodes = graph.nodes if chain.plan.options.stream == "all" else ()
        self.unread = {node.name: self._extent(node) for node in nodes if _is_streamable(node)}
        self.order = list(self.unread)
        self.requested: dict[str, Streamed] = {}

    def weights_of(self, node: Node) -> Streamed | None:
        """Where the weights of the block that runs next will be, if they come from the disk."""
        if node.name not in self.order:
            return None
        tasks = self.chain.plan.tasks
        latest = next(index for index in reversed(range(len(tasks))) if not tasks[index].fetch)
        for name in self._due(node):
            self._request(name, after=latest)
        return self.requested.pop(node.name)

    def _due(self, node: Node) -> list[str]:
        """The file is read front to back, as far as this block and the next few. In a .vflow that
        takes in later layers' attention too, because it lies on the way."""
        upcoming = self.order[self.order.index(node.name) :][: 1 + _READ_AHEAD_BLOCKS]
        soon = [name for name in upcoming if name in self.unread]
        reach = max((self.unread[name].start for name in soon), default=-1)
        extents = list(self.unread.values())
        due = [
            name
            for name, extent in self.unread.items()
            # Weights that several blocks share are read for each of them, when its turn is near.
            if name in soon or (extent.start < reach and extents.count(extent) == 1)
        ]
        return sorted(due, key=lambda name: self.unread[name].start)

    def _request(self, name: str, after: int) -> None:
        extent = self.unread.pop(name)
        out = Emitter(self.chain, self.graph[name], [after])
        size = len(extent)
        buffer = out.disk_buffer("streamed", size)
        fetch = Fetch(buffer.ref, -(-size // _READ_BYTES), _READ_BYTES, extent.start, extent.stop)
        read_from_disk(out, fetch, buffer, [after])
        self.requested[name] = buffer, extent.start

    def _extent(self, node: Node) -> range:
        """The bytes of the whole pages that hold a block's weights."""
        entries = self.chain.plan.layout.entries_of(node).values()
        start = min(entry.offset for entry in entries) // PAGE_BYTES * PAGE_BYTES
        end = max(entry.offset + entry.size_bytes for entry in entries)
        return range(start, round_up(end, PAGE_BYTES))
