"""A projection: y = scale * matrix x."""

from dataclasses import dataclass

from cflow.model.maths import Floats, Weights, linear
from cflow.model.nodes import Block, Scale, Tensor


@dataclass(frozen=True, kw_only=True)
class Projection(Block):
    """One matrix that belongs to no layer. Gemma 4 makes half of its per-layer embeddings so."""

    scale: Scale = 1.0

    kind, title, purpose = "projection", "projection", "maps a vector to another width"
    first_matrix = "matrix"

    def apply(self, w: Weights, x: Floats) -> Floats:
        return linear(w, "matrix", self.scale * x)

    @property
    def input_scale(self) -> float:
        return self.scale

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | self._linear("matrix", self.width, self.input_width)

    @property
    def lane(self) -> str:
        return "per layer"
