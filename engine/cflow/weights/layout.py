"""Where every weight lies, in memory and in a file. A layout needs no weights to exist."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from cflow.host.memory import LINE_BYTES, PAGE_BYTES, round_up
from cflow.model.graph import Graph
from cflow.model.nodes import Experts, Node, Tensor
from cflow.quants.formats import QUANTS
from cflow.weights.fusion import Fused, fused_tensors
from cflow.weights.tiles import Tile


@dataclass(frozen=True)
class Entry:
    """One stored tensor. An expert's `offset` counts from the start of that expert's record."""

    fused: Fused
    quant: str
    offset: int

    @property
    def size_bytes(self) -> int:
        if self.fused.is_matrix:
            return self.fused.rows * QUANTS[self.quant].row_bytes(self.fused.blocks)
        return 4 * self.fused.rows

    @property
    def row_scales_offset(self) -> int:
        """Where a matrix's scales start, if each whole row has one. Otherwise 0."""
        scale_bytes = self.fused.rows * QUANTS[self.quant].row_scale_bytes
        return self.size_bytes - scale_bytes if scale_bytes else 0


@dataclass(frozen=True)
class Bank:
    """The experts of one node. Each is one record, so that one read fetches it."""

    offsets: Sequence[int]  # the offset table
    record_bytes: int


@dataclass(frozen=True)
class Layout:
    tile: Tile
    entries: dict[str, Entry]
    banks: dict[str, Bank]  # by the node's `weights`
    size_bytes: int

    @classmethod
    def of(
        cls,
        graph: Graph,
        quant_of: Callable[[Tensor], str],
        tile: Tile,
        order: Sequence[Node] | None = None,
    ) -> "Layout":
        """Weights follow `order`, by default the compute order. The expert banks come last."""
        entries: dict[str, Entry] = {}

        def place(fused: Fused, offset: int) -> int:
            if fused.name in entries:  # shared with an earlier node
                return offset
            quants = [quant_of(part) if part.kind == "matrix" else "f32" for part in fused.parts]
            widest = max(quants, key=lambda quant: QUANTS[quant].block_bytes)
            entries[fused.name] = entry = Entry(fused, widest, offset)
            return round_up(offset + entry.size_bytes, LINE_BYTES)

        size = 0
        records: dict[str, tuple[int, int]] = {}
        for node in order or graph.nodes:
            record = 0
            for fused in fused_tensors(node).values():
                if fused.experts:
                    record = place(fused, record)
                else:
                    size = place(fused, size)
            size = round_up(size, PAGE_BYTES)
            if isinstance(node, Experts) and record:
                records[node.weights] = (node.experts, round_up(record, PAGE_BYTES))
        banks = {}
        for name, (experts, record) in records.items():
            banks[name] = Bank(range(size, size + experts * record, record), record)
            size += experts * record
        return cls(tile, entries, banks, size)

    @property
    def bank_bytes(self) -> int:
        return sum(len(bank.offsets) * bank.record_bytes for bank in self.banks.values())

    def entries_of(self, node: Node) -> dict[str, Entry]:
        return {role: self.entries[fused.name] for role, fused in fused_tensors(node).items()}

    def offset_of(self, entry: Entry, expert: int | None) -> int:
        if expert is None:
            return entry.offset
        return self.banks[entry.fused.name.rpartition(".")[0]].offsets[expert] + entry.offset

    def pieces(self) -> Iterator[tuple[Entry, int | None, int]]:
        """(entry, expert, offset) of everything stored."""
        for entry in self.entries.values():
            for expert in entry.fused.parts[0].copies:
                yield entry, expert, self.offset_of(entry, expert)


def stage_major(graph: Graph, group_layers: int) -> list[Node]:
    """The order of a .vflow: in each group of layers all attention, then all dense FFNs."""

    def position(node: Node) -> tuple[int, ...]:
        section = {"embedding": 0, "head": 2}.get(node.kind, 1)
        stage = {"dense": 1, "experts": 2}.get(node.kind, 0)
        return section, node.layer // group_layers, stage

    return sorted(graph.nodes, key=position)
