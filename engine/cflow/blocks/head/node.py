"""The output head: logits = logit_scale * table x.

Some models give them a soft cap: cap * tanh(logits / cap) leaves small logits as they are, and
keeps all of them within ±cap.
"""

from dataclasses import dataclass

import numpy as np

from cflow.model.maths import Floats, Weights, linear
from cflow.model.nodes import Block, Scale, Tensor
from cflow.model.versions import added_later


@dataclass(frozen=True, kw_only=True)
class Head(Block):
    """The last block, which is as wide as the vocabulary. If tied, its table is the embedding's."""

    table: str
    logit_scale: Scale = added_later(1.0)
    logit_cap: Scale | None = added_later(None)

    kind, title, purpose = "head", "output head", "scores every possible token"
    first_matrix = "table"

    def apply(self, w: Weights, x: Floats) -> Floats:
        logits, cap = self.logit_scale * linear(w, "table", x), self.logit_cap
        return np.float32(cap) * np.tanh(logits / np.float32(cap)) if cap else logits

    @property
    def input_scale(self) -> float:
        """Scaling the head's input scales its logits, and is far less work."""
        return self.logit_scale

    def tensors(self) -> dict[str, Tensor]:
        table = Tensor(self.table, (self.width, self.input_width), "matrix")
        return super().tensors() | {"table": table}

    def statement(self, inputs: str) -> str:
        return f"return net.head({inputs})"
