"""A per-layer embedding: y = down(f(gate x) * p[l]).

In the small Gemma 4 models a token has a second, much longer embedding p, with a part p[l] for each
layer. Its table holds about half of the model's weights, yet a token reads only one row of it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cflow.blocks.dense.node import ACTIVATIONS
from cflow.errors import check_choice, check_int
from cflow.model.maths import FUNCTIONS, Floats, Weights, linear
from cflow.model.nodes import Size, Sublayer, Tensor

if TYPE_CHECKING:
    from cflow.model.hyperparameters import Hyperparameters


@dataclass(frozen=True, kw_only=True)
class LayerEmbedding(Sublayer):
    """A small gated FFN, in which a part of the second input takes the place of `up x`."""

    hidden: Size  # the width of a part
    parts: Size
    part: int  # the one that it reads
    function: str

    kind, title, purpose = "layer_embedding", "layer embedding", "looks at the token again"
    first_matrix, last_matrix = "gate", "down"
    file_stage = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int(f"part of {self.name!r}", self.part, 0, self.parts - 1)
        check_choice(f"function of {self.name!r}", self.function, FUNCTIONS)

    @classmethod
    def defaults(cls, spec: Hyperparameters, layer: int, given: dict[str, Any]) -> dict[str, Any]:
        check_choice("activation", spec.activation, ACTIVATIONS)
        sizes = {"hidden": spec.layer_embedding_width, "parts": spec.layers, "part": layer}
        return sizes | {"function": ACTIVATIONS[spec.activation][0], "norm": "none"}

    def apply(self, w: Weights, x: Floats, *others: Floats) -> Floats:
        (p,) = others
        gate = FUNCTIONS[self.function](linear(w, "gate", x))
        return linear(w, "down", gate * p[:, self.columns])

    @property
    def columns(self) -> slice:
        """Where its part lies in the second input."""
        return slice(self.part * self.hidden, (self.part + 1) * self.hidden)

    @property
    def input_widths(self) -> tuple[int, ...]:
        return self.input_width, self.parts * self.hidden

    def tensors(self) -> dict[str, Tensor]:
        return (
            super().tensors()
            | self._linear("gate", self.hidden, self.input_width)
            | self._linear("down", self.width, self.hidden)
        )

    @property
    def lane(self) -> str:
        return "per layer"
