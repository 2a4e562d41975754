"""The output head: logits = logit_scale * table x."""

from dataclasses import dataclass

from cflow.model.maths import Floats, Weights, linear
from cflow.model.nodes import Block, Scale, Tensor
from cflow.model.versions import added_later


@dataclass(frozen=True, kw_only=True)
class Head(Block):
    """The last block, which is as wide as the vocabulary. If tied, its table is the embedding's."""

    table: str
    logit_scale: Scale = added_later(1.0)

    kind, title, purpose = "head", "output head", "scores every possible token"
    first_matrix = "table"

    def apply(self, w: Weights, x: Floats) -> Floats:
        return self.logit_scale * linear(w, "table", x)

    @property
    def input_scale(self) -> float:
        """Scaling the head's input scales its logits, and is far less work."""
        return self.logit_scale

    def tensors(self) -> dict[str, Tensor]:
        table = Tensor(self.table, (self.width, self.input_width), "matrix")
        return super().tensors() | {"table": table}

    def statement(self, inputs: str) -> str:
        return f"return net.head({inputs})"
