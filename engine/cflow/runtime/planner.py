"""From a graph to a plan: which tasks there are, and in which order workers prefer them.

Two things depart from the graph's order. A sum waits for the block that reads it, and is fused
with that block's norm. And an experts node is split: its router runs as early as it can, and
its experts as late as they can, which is the window in which the disk is read.
"""

from collections import Counter
from dataclasses import dataclass

from cflow.host.memory import PAGE_BYTES, round_up
from cflow.kernels.stream import AddNorm, add_norm
from cflow.model.graph import Graph
from cflow.model.nodes import Attention, Block, Dense, Embedding, Experts, Head, Node, Scan, Sum
from cflow.runtime import blocks
from cflow.runtime.options import Options
from cflow.tasks.emitter import Buffer, Chain, Emitter, Routed
from cflow.tasks.plan import Arena, Fetch, Plan, Port, Ref
from cflow.weights.layout import Layout

_READ_AHEAD_BLOCKS = 2  # when all weights are streamed: one layer's attention and dense FFN
_READ_BYTES = 4 << 20


def make_plan(
    graph: Graph,
    layout: Layout,
    options: Options,
    rows: int = 1,
    ports: int = 1,
    *,
    keep_all: bool = False,
) -> Plan:
    """With several `ports`, the graph runs once for each, and none waits for another."""
    plan = Plan(layout, options, rows, keep_all)
    caches = {}
    for node in graph.nodes:
        if isinstance(node, Attention):
            size = blocks.kv_cache_bytes(node, options.context, options.kv_bytes)
            caches[node.name] = plan.reserve(
                size * node.kv_heads * options.sequences, Arena.KV_CACHE
            )
        elif isinstance(node, Scan):
            caches[node.name] = plan.reserve(
                blocks.scan_state_bytes(node) * options.sequences, Arena.KV_CACHE
            )
    lowerings = [_Lowering(graph, Chain.start(plan), caches) for _ in range(ports)]
    for node in graph.nodes:
        for lowering in lowerings:
            lowering.visit(node)
    return plan


@dataclass(frozen=True)
class _Extent:
    start: int
    end: int


class _Lowering:
    def __init__(self, graph: Graph, chain: Chain, caches: dict[str, Ref]) -> None:
        self.graph = graph
        self.chain = chain
        self.plan = chain.plan
        self.caches = caches
        self.values: dict[str, Buffer] = {}
        self.routed: dict[str, Routed] = {}
        self.uses_left = Counter(name for node in graph.nodes for name in node.inputs)
        self.routers: dict[str, list[Experts]] = {}
        for node in graph.nodes:
            if isinstance(node, Experts):
                self.routers.setdefault(node.inputs[0], []).append(node)
        self.unread = self._extents() if self.plan.options.stream == "all" else {}
        self.to_stream = list(self.unread)
        self.streamed: dict[str, tuple[Buffer, int]] = {}

    def visit(self, node: Node) -> None:
        match node:
            case Embedding():
                self.values[node.name] = blocks.embedding(Emitter(self.chain, node, []), node)
            case Sum():
                for name in node.inputs:  # so that no chain of postponed sums can build up
                    if isinstance(self.graph[name], Sum):
                        self._value(name)
            case Attention() | Scan() | Dense():
                self._read_ahead(node)
                out, x = self._normalised(node)
                out.streamed = self.streamed.pop(node.name, None)
                if isinstance(node, Dense):
                    self.values[node.name] = blocks.dense(out, node, x)
                elif isinstance(node, Scan):
                    self.values[node.name] = blocks.scan(out, node, x, self.caches[node.name])
                else:
                    self.values[node.name] = blocks.attention(out, node, x, self.caches[node.name])
                if out.streamed:
                    self.chain.release(out.streamed[0])
            case Head():
                out, x = self._normalised(node)
                logits = blocks.head(out, node, x)
                final = self.values[node.inputs[0]]
                port = Port(
                    self.chain.step,
                    logits.ref,
                    logits.stride,
                    node.width,
                    self.chain.chosen,
                    final.ref,
                    final.stride,
                )
                self.plan.ports.append(port)
        for experts in self.routers.get(node.name, ()):
            out, x = self._normalised(experts)
            self.routed[experts.name] = blocks.router(out, experts, x)

    def _value(self, name: str) -> Buffer:
        """A node's output, after whatever work on it was postponed."""
        node = self.graph[name]
        if name not in self.values and isinstance(node, Experts):
            routed = self.routed.pop(name)
            out = Emitter(self.chain, node, routed.buffers[-1].writers)
            self.values[name] = blocks.experts(out, node, routed)
        elif name not in self.values:
            self._add_norm(node, None)
        return self.values[name]

    def _normalised(self, block: Block) -> tuple[Emitter, Buffer]:
        source = self.graph[block.inputs[0]]
        out, x = self._add_norm(source, block)
        assert x is not None
        return out, x

    def _add_norm(self, source: Node, block: Block | None) -> tuple[Emitter, Buffer | None]:
        """One task that adds up `source` if that is still to do, and normalises it for `block`."""
        adding = isinstance(source, Sum) and source.name not in self.values
        names = source.inputs if adding else (source.name,)
        terms = [self._value(name) for name in names]
        while len(terms) > 3:  # the kernel takes three, so add the first ones beforehand
            out = self._emitter(source, terms[:3])
            partial = out.floats(source.width)
            self._emit_add_norm(out, source.width, terms[:3], 1.0, partial, None)
            terms[:3] = [partial]
        out = self._emitter(block or source, terms)
        total = out.floats(source.width) if adding else None
        x = out.activations(source.width) if block else None
        scale = source.scale if isinstance(source, Sum) else 1.0
        self._emit_add_norm(out, source.width, terms, scale, total, x)
        if total:
            self.values[source.name] = total
        for name in [*(names if adding else ()), *([source.name] if block else ())]:
            self.uses_left[name] -= 1
            if not self.uses_left[name] and name not in self.graph.nodes[-1].inputs:
                self.chain.release(self.values[name])
        return out, x

    def _emitter(self, node: Node, inputs: list[Buffer]) -> Emitter:
        return Emitter(self.chain, node, [task for buffer in inputs for task in buffer.writers])

    def _emit_add_norm(
        self,
        out: Emitter,
        width: int,
        terms: list[Buffer],
        scale: float,
        total: Buffer | None,
        x: Buffer | None,
    ) -> None:
        a, b, c = [*(term.ref for term in terms), 0, 0][:3]
        matrix = next(
            (role for role in ("qkv", "expand", "gate_up", "table") if role in out.entries), None
        )
        operands = AddNorm(
            step=self.chain.step,
            outputs_only=out.outputs_only,
            width=width,
            stride=terms[0].stride,
            a=a,
            b=b,
            c=c,
            scale=float(scale),
            total=total.ref if total else 0,
            gain=out.weights("norm"),
            bias=out.weights("norm_bias"),
            eps=out.node.norm_eps if isinstance(out.node, Block) else 0.0,
            out=x.ref if x else 0,
            out_stride=x.stride if x else 0,
            quantise=out.quantises(matrix) if matrix else 0,
        )
        out.emit("norm" if x else "sum", add_norm, operands, terms, filter(None, (total, x)))

    def _extents(self) -> dict[str, _Extent]:
        """The pages that hold each attention and dense block."""
        extents = {}
        for node in self.graph.nodes:
            if isinstance(node, Attention | Scan | Dense):
                entries = self.plan.layout.entries_of(node).values()
                start = min(entry.offset for entry in entries) // PAGE_BYTES * PAGE_BYTES
                end = max(entry.offset + entry.size_bytes for entry in entries)
                extents[node.name] = _Extent(start, round_up(end, PAGE_BYTES))
        return extents

    def _read_ahead(self, node: Block) -> None:
        """Read the file front to back, as far as the next few blocks reach. In a .vflow that takes
        in later layers' attention too, because it lies on the way."""
        if node.name not in self.to_stream:
            return
        position = self.to_stream.index(node.name)
        soon = [n for n in self.to_stream[position:][: 1 + _READ_AHEAD_BLOCKS] if n in self.unread]
        reach = max((self.unread[name].start for name in soon), default=-1)
        on_the_way = [
            name
            for name, extent in self.unread.items()
            if name in soon
            or (extent.start < reach and list(self.unread.values()).count(extent) == 1)
        ]
        previous = [len(self.plan.tasks) - 1]
        while self.plan.tasks[previous[0]].fetch:
            previous[0] -= 1
        for name in sorted(on_the_way, key=lambda name: self.unread[name].start):
            extent = self.unread.pop(name)
            out = Emitter(self.chain, self.graph[name], previous)
            size = extent.end - extent.start
            buffer = out.buffer("streamed", size, arena=Arena.DISK_BUFFERS)
            fetch = Fetch(
                buffer.ref, -(-size // _READ_BYTES), _READ_BYTES, extent.start, extent.end
            )
            blocks.read_from_disk(out, fetch, buffer, previous)
            self.streamed[name] = buffer, extent.start
