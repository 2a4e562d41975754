"""Which tensors are stored as one, so that a single pass over the activations serves them all."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cflow.host.memory import round_up
from cflow.model.nodes import Node, Tensor, TensorGroup
from cflow.quants.formats import BLOCK
from cflow.weights.tiles import PANEL


@dataclass(frozen=True)
class Fused(TensorGroup):
    """A group of tensors in memory, where each round is padded with zeros to a whole panel."""

    @property
    def is_matrix(self) -> bool:
        return len(self.parts[0].shape) == 2

    @property
    def experts(self) -> int:
        return self.parts[0].experts

    @property
    def round_rows(self) -> int:
        return round_up(sum(self.runs), PANEL)

    @property
    def rows(self) -> int:
        rows = -(-self.parts[0].shape[0] // self.runs[0]) * self.round_rows
        return rows if self.is_matrix else round_up(rows, BLOCK)

    @property
    def blocks(self) -> int:
        return -(-self.parts[0].shape[1] // BLOCK)

    def rows_of(self, part: Tensor) -> NDArray[np.int64]:
        """Where each row of `part` is."""
        index = self.parts.index(part)
        rounds, within = np.divmod(np.arange(part.shape[0]), self.runs[index])
        return rounds * self.round_rows + sum(self.runs[:index]) + within


def fused_tensors(node: Node) -> dict[str, Fused]:
    """A node's tensors as they are stored, by role, in the order they are read."""
    return {role: Fused(g.name, g.parts, g.runs) for role, g in node.groups().items()}
