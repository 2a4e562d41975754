"""A feed-forward network (FFN): y = down(f(gate x) * up x). Each of the experts is one too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cflow.errors import check_choice
from cflow.model.maths import FUNCTIONS, Floats, Weights, linear
from cflow.model.nodes import Size, Sublayer, Tensor

if TYPE_CHECKING:
    from cflow.model.hyperparameters import Hyperparameters

# activation -> (its function, and what that is multiplied by: nothing, up, or f(up))
PLAIN, GATED, GATED_TWICE = range(3)
ACTIVATIONS = {
    "geglu": ("gelu", GATED),
    "geglu_tanh": ("gelu_tanh", GATED),
    "swiglu": ("silu", GATED),
    "reglu": ("relu", GATED),
    "drelu": ("relu", GATED_TWICE),
    "gelu": ("gelu", PLAIN),
    "gelu_tanh": ("gelu_tanh", PLAIN),
    "relu": ("relu", PLAIN),
}
GATE_ROWS = 32  # of gate, then as many of up, and so on: the values of one quant block


@dataclass(frozen=True, kw_only=True)
class FeedForward(Sublayer):
    """down(f(gate x) * up x), or down(f(up x)) if the activation has no gate."""

    hidden: Size
    activation: str
    ternary: bool = False  # trained with weights of -1, 0 and 1 times a scale for each row

    first_matrix, last_matrix = "gate_up", "down"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(f"activation of {self.name!r}", self.activation, ACTIVATIONS)

    def apply(self, w: Weights, x: Floats) -> Floats:
        return linear(w, "down", self.hidden_values(w, x))

    def hidden_values(self, w: Weights, x: Floats) -> Floats:
        f, up = FUNCTIONS[self.function], linear(w, "up", x)
        if not self.gated:
            return f(up)
        return f(linear(w, "gate", x)) * (f(up) if self.gated == GATED_TWICE else up)

    @property
    def function(self) -> str:
        return ACTIVATIONS[self.activation][0]

    @property
    def gated(self) -> int:
        return ACTIVATIONS[self.activation][1]

    def fusions(self) -> dict[str, dict[str, int]]:
        """Whoever computes one round can finish one quant block of the down projection's input."""
        return {"gate_up": dict.fromkeys(("gate", "up") if self.gated else ("up",), GATE_ROWS)}

    def _projections(self, *, bias: bool = False) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for role in ("gate", "up") if self.gated else ("up",):
            tensors |= self._linear(role, self.hidden, self.input_width, bias=bias)
        return tensors | self._linear("down", self.width, self.hidden, bias=bias)

    def _matrix(self, role: str, shape: tuple[int, int]) -> Tensor:
        return Tensor(f"{self.weights}.{role}", shape, "matrix", feed_forward=True)


@dataclass(frozen=True, kw_only=True)
class Dense(FeedForward):
    """One FFN, through which every token goes."""

    bias: bool

    kind, title, purpose = "dense", "dense FFN", "works on this token alone"
    knobs, delay_knob = ("dense_delay",), "dense_delay"
    file_stage = 1

    @classmethod
    def defaults(cls, spec: Hyperparameters, layer: int, given: dict[str, Any]) -> dict[str, Any]:
        return {"hidden": spec.dense_width, "bias": spec.dense_bias}

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | self._projections(bias=self.bias)

    @property
    def lane(self) -> str:
        return "dense"
