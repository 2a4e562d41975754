"""The embedding: the token's row of a table, and in some models the position's row of another."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cflow.errors import require
from cflow.model.maths import Floats, Weights
from cflow.model.nodes import Node, Scale, Size, SizeOrZero, Tensor
from cflow.model.versions import added_later

if TYPE_CHECKING:
    from cflow.weights.layout import Entry


@dataclass(frozen=True, kw_only=True)
class Embedding(Node):
    """scale * (table[token] + positions[position]). Most models leave positions to RoPE."""

    vocab_size: Size
    table: str
    scale: Scale = added_later(1.0)
    positions: SizeOrZero = added_later(0)  # the rows of the table of learned positions

    kind, title, purpose = "embedding", "embedding", "looks up the token's vector"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.inputs, f"{self.name!r} reads the token, so it can have no inputs.")

    def forward(self, w: Weights, *inputs: Any) -> Floats:
        (ids,) = inputs
        x = w["table"][ids]
        return self.scale * (x + w["positions"][: len(ids)] if self.positions else x)

    def tensors(self) -> dict[str, Tensor]:
        table = {"table": Tensor(self.table, (self.vocab_size, self.width), "matrix")}
        positions = Tensor(f"{self.table}.positions", (self.positions, self.width), "positions")
        return table | {"positions": positions} if self.positions else table

    def weight_bytes(self, entries: Iterable[Entry]) -> int:
        """A token reads one row of each table."""
        return sum(entry.size_bytes // entry.fused.rows for entry in entries)

    @property
    def position_limit(self) -> int | None:
        return self.positions or None

    @property
    def reach(self) -> float:
        return self.positions

    @property
    def lane(self) -> str:
        return "stream" if self.table == "embedding" else "per layer"

    def summary(self) -> str:
        learned = f"; it adds a learned vector for each of {self.positions:,} positions"
        return super().summary() + (learned if self.positions else "")

    def statement(self, inputs: str) -> str:
        return f"net.embedding(table={self.table!r}, width={self.width}, scale={self.scale!r})"
