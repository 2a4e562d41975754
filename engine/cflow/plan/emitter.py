"""The emitter, which writes one node's tasks into a plan: their buffers, waits and shards."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cflow.blocks.dense.node import FeedForward
from cflow.blocks.head.node import Head
from cflow.host.memory import LINE_BYTES, round_up
from cflow.kernels import lookup
from cflow.kernels.matvec import matvec
from cflow.kernels.product import (
    HiddenVectors,
    InnerLoops,
    InputVectors,
    Matvec,
    OutputVectors,
    RowRange,
    Tiling,
)
from cflow.kernels.step import (
    F32,
    FLOATS,
    HALF_SUM_BYTES,
    INT7_TABLES,
    INT8_HALF_SUMS,
    STEP_BYTES,
    TABLE_BYTES,
    TOKEN_BYTES,
    activation_parts,
    integer_form,
)
from cflow.model.nodes import Node
from cflow.plan.inner_loops import inner_loops, twin_loop
from cflow.plan.plan import Arena, Fetch, Plan, Ref, Task
from cflow.quants.formats import BLOCK, QUANTS
from cflow.simd import maths
from cflow.simd.jit import Kernel
from cflow.weights.layout import Section
from cflow.weights.tiles import PANEL, Tile, tile_blocks

_SHARD_BYTES = 256 * 1024  # small enough to even out the workers, large enough to cost nothing
# A small task, such as a norm, gets a shard for every so many tokens, or for every so many values.
_SHARD_TOKENS, _SHARD_VALUES = 4, 1024
_ROW_MAJOR_BAND = 32  # rows that serve every token of a step before the next are read


@dataclass
class Buffer:
    """One buffer of a ring. It holds a vector for each token of the step, `stride` bytes apart."""

    ring: Hashable
    ref: Ref
    stride: int
    writers: list[int] = field(default_factory=list)
    readers: list[int] = field(default_factory=list)


@dataclass
class Chain:
    """What the tasks that serve one port have in common."""

    plan: Plan
    step: Ref
    fence: tuple[int, ...] = ()  # what every later task waits for, besides its inputs
    chosen: dict[str, tuple[Ref, int]] = field(default_factory=dict)

    @classmethod
    def start(cls, plan: Plan) -> Chain:
        return cls(plan, plan.reserve(STEP_BYTES + plan.tokens * TOKEN_BYTES))

    def release(self, *buffers: Buffer) -> None:
        for buffer in buffers:
            self.plan.give_back(buffer.ring, buffer.ref, buffer.readers + buffer.writers)


def tiling_of(section: Section, tile: Tile) -> Tiling:
    blocks, tile = section.fused.blocks, section.tile(tile)
    rows, columns = (_ROW_MAJOR_BAND, blocks * BLOCK) if isinstance(tile, str) else tile
    return Tiling(
        rows=section.fused.rows,
        blocks=blocks,
        tile_rows=rows,
        tile_blocks=min(tile_blocks(columns, section.quant), blocks),
        panel_block_bytes=QUANTS[section.quant].panel_block_bytes,
    )


class Emitter:
    """The writer of one node's tasks. It hands out buffers, and works out what each task waits
    for."""

    def __init__(
        self, chain: Chain, node: Node, after: Iterable[int], *, guess: bool = False
    ) -> None:
        """An emitter whose tasks all come later than the tasks in `after`."""
        self.chain = chain
        self.plan = chain.plan
        self.node = node
        self.guess = guess
        self.options = chain.plan.options
        self.entries = chain.plan.layout.entries_of(node)
        self.after = self.plan.closure([*after, *chain.fence])
        self.outputs_only = int(node.name in chain.plan.for_outputs)
        self.streamed: tuple[Buffer, int] | None = None  # its matrices' buffer, and their offset

    def weights(self, role: str) -> int:
        """The address of one of the node's tensors, or 0 if it has none in that role. For an
        expert's tensor it is the offset into that expert's record."""
        if role not in self.entries:
            return 0
        entry = self.entries[role]
        return entry.offset if entry.fused.experts else Ref.to(Arena.WEIGHTS, entry.offset)

    def buffer(self, kind: Hashable, stride: int, copies: int = 1) -> Buffer:
        """A buffer from the ring for its kind. Padding is read as zeros, so only buffers of exactly
        one kind share a ring."""
        ring = (self.chain.step, kind, stride, copies)
        size_bytes = stride * copies * self.plan.tokens
        return Buffer(ring, self.plan.take(ring, size_bytes, self.after), stride)

    def disk_buffer(self, kind: str, stride: int, copies: int = 1) -> Buffer:
        """Room for weights from the disk, which serve all the tokens of a step."""
        ring = (self.chain.step, kind, stride, copies)
        ref = self.plan.take(ring, stride * copies, self.after, Arena.DISK_BUFFERS)
        return Buffer(ring, ref, stride)

    def floats(self, width: int, copies: int = 1) -> Buffer:
        # The spare bytes let a kernel load a whole vector from the last value on. They also keep
        # the stride from being a power of two, which would put every token in one cache set.
        return self.buffer(("floats", width), F32 * round_up(width, BLOCK) + 3 * LINE_BYTES, copies)

    def activations(self, width: int, copies: int = 1) -> Buffer:
        """A buffer for a matrix's input, laid out as `step.activation_parts` says."""
        blocks = -(-width // BLOCK)
        size = activation_parts(blocks)[-1]
        if self.options.ternary_kernel == "lookup":
            size += TABLE_BYTES * blocks
        elif integer_form([QUANTS[quant] for quant in self.plan.layout.quants]) >= INT8_HALF_SUMS:
            size += HALF_SUM_BYTES * blocks
        return self.buffer(("activations", width), round_up(size, LINE_BYTES), copies)

    def quantises(self, role: str) -> int:
        """How the matrix in that role wants its activations stored."""
        quant = QUANTS[self.entries[role].quant]
        if quant.activations(self.options.activations) == "f32":
            return FLOATS
        if lookup.applies(quant.name, self.options.ternary_kernel):
            return INT7_TABLES
        return integer_form([QUANTS[section.quant] for section in self.entries[role].sections])

    def workers(self, *, attention: bool = False) -> range:
        threads = self.options.threads
        if self.options.schedule != "decoupled" or threads == 1:
            return range(threads)
        for_weights = threads - max(1, threads // 4)
        return range(for_weights, threads) if attention else range(for_weights)

    def emit(
        self,
        operator: str,
        kernel: Kernel,
        operands: Any,
        reads: Iterable[Buffer],
        writes: Iterable[Buffer],
        *,
        shards: int | None = None,
        workers: range | None = None,
        owner: range | None = None,
        waits: Iterable[int] | None = None,
        weight_bytes: int = 0,
        quant: str = "",
        fetch: Fetch | None = None,
    ) -> int:
        """Add a task. By default it is split by tokens, and waits for the writers of what it
        reads."""
        reads = list(reads)
        workers = workers or self.workers()
        if waits is None:
            waits = [writer for buffer in reads for writer in buffer.writers]
        if shards is None:
            tokens = self.plan.tokens
            worthwhile = max(-(-tokens // _SHARD_TOKENS), tokens * self.node.width // _SHARD_VALUES)
            shards = min(len(workers), tokens, worthwhile)
        owners = workers[:shards] if shards > 1 else range(0)
        if owner is not None:
            owners = owner
        task = Task(
            node=self.node.name,
            kind=self.node.kind,
            operator=operator,
            kernel=kernel,
            operands=operands,
            shards=shards,
            waits=self.plan.essential([*waits, *self.chain.fence]),
            workers=workers,
            owners=owners,
            weight_bytes=weight_bytes,
            quant=quant,
            fetch=fetch,
            guess=self.guess,
        )
        index = self.plan.add(task)
        for buffer in reads:
            buffer.readers.append(index)
        for buffer in writes:
            buffer.writers.append(index)
        # With barriers, every task waits for the one before it. A read from the disk holds up later
        # tasks only with storage="disk_blocking".
        if self.options.storage == "disk_blocking" if fetch else self.options.schedule == "barrier":
            self.chain.fence = (index,)
        return index

    def matvec(
        self,
        role: str,
        x: Buffer,
        out: Buffer,
        *,
        hidden: Buffer | None = None,
        rows: range | None = None,
        owner: range | None = None,
        routed: Routed | None = None,
    ) -> int:
        """out = matrix @ x + bias; and hidden = the node's activation of out, if it is given.

        Each section of the matrix is a task, and waits for the one before. The last is returned.
        """
        entry = self.entries[role]
        tasks: list[int] = []
        for section in entry.sections:
            own_rows = range(section.fused.rows)
            if rows:  # they are whole rounds
                ours, whole = section.fused.round_rows, entry.fused.round_rows
                own_rows = range(rows.start // whole * ours, rows.stop // whole * ours)
            task = self._multiply(role, section, own_rows, x, out, hidden, owner, routed, tasks)
            tasks.append(task)
        return tasks[-1]

    def _multiply(
        self,
        role: str,
        section: Section,
        rows: range,
        x: Buffer,
        out: Buffer,
        hidden: Buffer | None,
        owner: range | None,
        routed: Routed | None,
        after: list[int],
    ) -> int:
        """The task for some rows of one section of a matrix."""
        plan = self.plan
        entry = self.entries[role]
        tiling = tiling_of(section, plan.layout.tile)
        reads = [x]
        weights = self.weights(role)
        if routed:
            reads = [x, *routed.buffers]
        elif self.streamed:
            reads.append(self.streamed[0])
            weights = self.streamed[0].ref + (entry.offset - self.streamed[1])
        copies = routed.top_k if routed else 1
        size = copies * len(rows) * tiling.blocks * tiling.panel_block_bytes // PANEL
        bias, skipped_bytes = self.weights(f"{role}_bias"), F32 * section.first_row
        least_rows = entry.fused.round_rows if hidden else 2 * PANEL
        workers = len(self.workers() if owner is None else owner)
        loops = inner_loops(plan, section.quant, routed=bool(routed))
        twin = twin_loop(plan, section.quant, for_all_tokens=not (routed or self.outputs_only))
        streams = 2 if twin else 1  # a shard holds a run of bands for each
        work_bytes, band_rows = size * plan.tokens // streams, tiling.tile_rows * streams
        unit, shards = _sharding(len(rows), copies, work_bytes, band_rows, least_rows, workers)
        count = plan.tokens * copies
        in_order = plan.constant(
            ("range", count), 8 * count, lambda: np.arange(count, dtype=np.int64)
        )
        operands = Matvec(
            weights=weights + section.offset,
            tiling=tiling,
            rows=RowRange(rows.start, rows.stop, unit),
            x=InputVectors(
                x.ref,
                x.stride,
                picks=routed.picks if routed and hidden else in_order,
                quantised=int(self.quantises(role) != FLOATS),
            ),
            out=OutputVectors(
                out.ref + skipped_bytes, out.stride, section.fused.round_rows, section.skipped_rows
            ),
            row_scales=section.matrix_bytes if QUANTS[section.quant].row_scale_bytes else 0,
            bias=bias and bias + skipped_bytes,
            hidden=self._hidden_vectors(hidden),
            loops=InnerLoops(
                by_tokens=plan.addresses([plan.kernel(loop) if loop else 0 for loop in loops]),
                twins=plan.kernel(twin) if twin else 0,
                prefetch_bytes=_lead(self.options.prefetch_bytes, tiling),
            ),
            step=self.chain.step,
            outputs_only=self.outputs_only,
            assignments=routed.assignments if routed else 0,
        )
        writes = [out, hidden] if hidden else [out]
        operator = "head" if isinstance(self.node, Head) else role
        return self.emit(
            operator,
            matvec,
            operands,
            reads,
            writes,
            shards=shards,
            owner=owner,
            waits=after or None,
            weight_bytes=size,
            quant=section.quant,
        )

    def _hidden_vectors(self, hidden: Buffer | None) -> HiddenVectors:
        if hidden is None or not isinstance(self.node, FeedForward):
            return HiddenVectors()
        return HiddenVectors(
            function=maths.FUNCTIONS.index(self.node.function),
            gated=int(self.node.gated),
            address=hidden.ref,
            stride=hidden.stride,
            blocks=self.entries["down"].fused.blocks,
            quantise=self.quantises("down"),
        )


@dataclass(frozen=True)
class Routed:
    """What the router hands to the experts, however many layers later they run."""

    x: Buffer
    top_k: int
    assignments: Ref
    picks: Ref
    shares: Ref
    places: Ref
    buffers: tuple[Buffer, ...]  # the tables above, and the records read from disk
    fetch: Fetch | None = None  # what has to be read into those records


def _lead(prefetch_bytes: int, tiling: Tiling) -> int:
    """How far ahead to prefetch. From a whole pair of panels on, one prefetch serves both panels,
    which is faster than one for each. So a distance that is a little less is rounded up to that."""
    pair_bytes = 2 * tiling.tile_blocks * tiling.panel_block_bytes
    return pair_bytes if pair_bytes / 2 < prefetch_bytes < pair_bytes else prefetch_bytes


def _sharding(
    rows: int, copies: int, work_bytes: int, tile_rows: int, least_rows: int, workers: int
) -> tuple[int, int]:
    """(rows in a unit, shards). Shards are whole bands, unless that leaves the workers uneven."""
    unit = math.lcm(tile_rows, least_rows)
    units = copies * -(-rows // unit)
    busiest_rows = -(-units // workers) * unit
    if workers > 1 and busiest_rows * workers > 1.05 * rows * copies:
        return least_rows, min(workers, copies * -(-rows // least_rows))
    each = max(1, min(units // workers, work_bytes // (workers * _SHARD_BYTES)))
    return unit, each * workers
