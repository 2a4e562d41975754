"""Which tensors are stored as one, so that a single pass over the activations serves them all."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cflow.host.memory import round_up
from cflow.model.nodes import Attention, FeedForward, Node, Tensor
from cflow.quants.formats import BLOCK
from cflow.weights.tiles import PANEL


@dataclass(frozen=True)
class Fused:
    """Tensors that take turns: `runs[0]` rows of the first, `runs[1]` of the next, and so on.

    Each round of turns is padded with zeros to a whole panel.
    """

    name: str
    parts: tuple[Tensor, ...]
    runs: tuple[int, ...]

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
    """A node's tensors as they are stored, by role, in the order they are read.

    qkv is grouped by KV head, so that one head's attention can start before the next head's
    rows are computed. gate_up alternates blocks of 32 rows, so that whoever computes 64 rows can
    turn them into one finished block of the down projection's input.
    """
    turns: dict[str, int] = {}
    if isinstance(node, Attention):
        size = node.head_dim
        joint = "qkv"
        turns = {"query": node.heads // node.kv_heads * size, "key": size, "value": size}
    elif isinstance(node, FeedForward):
        joint = "gate_up"
        turns = {"gate": BLOCK, "up": BLOCK} if node.gated else {"up": BLOCK}

    tensors = node.tensors()
    fused = {}
    for role, tensor in tensors.items():
        stem = role.removesuffix("_bias")
        if stem in turns:
            suffix = role.removeprefix(stem)
            name = tensor.name.removesuffix(role) + joint + suffix
            parts = tuple(tensors[part + suffix] for part in turns)
            fused[joint + suffix] = Fused(name, parts, tuple(turns.values()))
        else:
            fused[role] = Fused(tensor.name, (tensor,), tensor.shape[:1])
    return fused
