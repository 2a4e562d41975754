"""Where every weight lies, in memory and in a file. A layout needs no weights to exist."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from cflow.host.memory import LINE_BYTES, PAGE_BYTES, round_up
from cflow.model.graph import Graph
from cflow.model.nodes import Block, Node, Tensor
from cflow.quants.formats import QUANTS
from cflow.weights.fusion import Fused, fused_tensors
from cflow.weights.tiles import PANEL, ROW_MAJOR, Tile

GROUP_LAYERS = 4  # in a vertical group of a .vflow


@dataclass(frozen=True)
class Section:
    """A matrix in one format. That is a whole stored tensor, unless its parts differ in format.

    Then each section has only some of the rows of every round, and its products are put in their
    places among the others'.
    """

    fused: Fused
    quant: str
    offset: int = 0  # from the start of the entry
    first_row: int = 0  # its place within a round of the whole
    skipped_rows: int = 0  # how many rows of each round belong to other sections

    @property
    def matrix_bytes(self) -> int:
        """Without the scales of whole rows, which follow if the format has them."""
        return self.fused.rows * self.fused.blocks * QUANTS[self.quant].panel_block_bytes // PANEL

    @property
    def size_bytes(self) -> int:
        return self.matrix_bytes + self.fused.rows * QUANTS[self.quant].row_scale_bytes

    def tile(self, wanted: Tile) -> Tile:
        """The section's tile: the wanted one, or a lower one so that no band reaches into another
        section's rows."""
        if isinstance(wanted, str) or not self.skipped_rows:
            return wanted
        return math.gcd(wanted[0], self.fused.round_rows), wanted[1]


@dataclass(frozen=True)
class Entry:
    """One stored tensor. An expert's `offset` counts from the start of that expert's record."""

    fused: Fused
    quant: str  # of its first part
    offset: int
    part_quants: tuple[str, ...] = ()  # if its parts differ in format

    @cached_property
    def sections(self) -> list[Section]:
        """A vector has no sections."""
        whole = self.fused
        if not self.part_quants:
            return [Section(whole, self.quant)] if whole.is_matrix else []
        sections: list[Section] = []
        start = offset = 0
        for quant, alike in itertools.groupby(self.part_quants):
            stop = start + len(list(alike))
            fused = Fused(whole.name, whole.parts[start:stop], whole.runs[start:stop])
            skipped = whole.round_rows - fused.round_rows
            sections.append(Section(fused, quant, offset, sum(whole.runs[:start]), skipped))
            start, offset = stop, offset + sections[-1].size_bytes
        return sections

    @property
    def size_bytes(self) -> int:
        return sum(section.size_bytes for section in self.sections) or 4 * self.fused.rows

    @classmethod
    def of(cls, fused: Fused, quants: Sequence[str], offset: int, tile: Tile) -> "Entry":
        """The entry for parts in these formats. Each keeps its own where it can. Otherwise all take
        one that is wide enough."""
        if tile == ROW_MAJOR:
            quants = [QUANTS[quant].row_major_stand_in or quant for quant in quants]
        if len(set(quants)) == 1:
            return cls(fused, quants[0], offset)
        if tile != ROW_MAJOR and can_mix(fused, quants):
            return cls(fused, quants[0], offset, tuple(quants))
        return cls(fused, "f32" if any(QUANTS[q].is_float for q in quants) else "q8_0", offset)


def can_mix(fused: Fused, quants: Sequence[str]) -> bool:
    """Whether a fused matrix's parts can keep different formats. All sections have to read the same
    int8 activations, and to be made of whole panels. Gate and up cannot be apart, because the task
    that multiplies them also applies the activation."""
    return (
        all(QUANTS[quant].activation_bits == 8 for quant in quants)
        and all(run % PANEL == 0 for run in fused.runs)
        and not fused.parts[0].feed_forward
    )


@dataclass(frozen=True)
class Bank:
    """The experts of one node. Each is one record, so that one read fetches it."""

    offsets: Sequence[int]  # the offset table
    record_bytes: int


@dataclass(frozen=True)
class Layout:
    """The place of every stored tensor in one run of bytes."""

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
        """The layout of a graph's weights. They follow `order`, by default the compute order. The
        expert banks come last."""
        entries: dict[str, Entry] = {}

        def place(fused: Fused, offset: int) -> int:
            if fused.name in entries:  # shared with an earlier node
                return offset
            quants = [quant_of(part) if part.kind == "matrix" else "f32" for part in fused.parts]
            entries[fused.name] = entry = Entry.of(fused, quants, offset, tile)
            return round_up(offset + entry.size_bytes, LINE_BYTES)

        size = 0
        records: dict[str, tuple[int, int]] = {}
        for node in order or graph.nodes:
            record = experts = 0
            for fused in fused_tensors(node).values():
                if fused.experts:
                    record, experts = place(fused, record), fused.experts
                else:
                    size = place(fused, size)
            size = round_up(size, PAGE_BYTES)
            if isinstance(node, Block) and record:
                records[node.weights] = (experts, round_up(record, PAGE_BYTES))
        banks = {}
        for name, (experts, record) in records.items():
            banks[name] = Bank(range(size, size + experts * record, record), record)
            size += experts * record
        return cls(tile, entries, banks, size)

    @cached_property
    def quants(self) -> set[str]:
        """The formats of its matrices."""
        return {section.quant for entry in self.entries.values() for section in entry.sections}

    @property
    def tensors(self) -> list[Tensor]:
        return [part for entry in self.entries.values() for part in entry.fused.parts]

    @property
    def bank_bytes(self) -> int:
        return sum(len(bank.offsets) * bank.record_bytes for bank in self.banks.values())

    def entries_of(self, node: Node) -> dict[str, Entry]:
        return {role: self.entries[fused.name] for role, fused in fused_tensors(node).items()}

    def record_entries(self, bank: str) -> list[Entry]:
        """What each of a bank's records holds, in the order in which it is used."""
        entries = self.entries.items()
        return [e for name, e in entries if e.fused.experts and name.rpartition(".")[0] == bank]

    def only(self, entries: Iterable[Entry]) -> "Layout":
        """The layout of these entries alone, each in the same place."""
        return Layout(self.tile, {e.fused.name: e for e in entries}, self.banks, self.size_bytes)

    def offset_of(self, entry: Entry, expert: int | None) -> int:
        if expert is None:
            return entry.offset
        return self.banks[entry.fused.name.rpartition(".")[0]].offsets[expert] + entry.offset

    def pieces(self) -> Iterator[tuple[Entry, int | None, int]]:
        """(entry, expert, offset) of everything stored."""
        for entry in self.entries.values():
            for expert in entry.fused.parts[0].copies:
                yield entry, expert, self.offset_of(entry, expert)


def stage_major(graph: Graph) -> list[Node]:
    """The order of a .vflow: in each group of layers all attention, then all dense FFNs."""

    def position(node: Node) -> tuple[int, ...]:
        is_embedding, is_head = not node.inputs, node is graph.nodes[-1]
        return is_head - is_embedding, node.layer // GROUP_LAYERS, node.file_stage

    return sorted(graph.nodes, key=position)
