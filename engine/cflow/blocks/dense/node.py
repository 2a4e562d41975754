"""A feed-forward network (FFN): y = down(f(gate x) * up x). Each of the experts is one too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cflow.errors import check_choice, require
from cflow.model.maths import FUNCTIONS, Floats, Weights, linear, sigmoid
from cflow.model.nodes import Size, Sublayer, Tensor
from cflow.model.versions import added_later

if TYPE_CHECKING:
    from cflow.model.hyperparameters import Hyperparameters

# activation -> (its function, and what that is multiplied by: nothing, up, f(up) or clamp(up) + 1)
PLAIN, GATED, GATED_TWICE, GATED_CLAMPED = range(4)
ACTIVATIONS = {
    "geglu": ("gelu", GATED),
    "geglu_tanh": ("gelu_tanh", GATED),
    "swiglu": ("silu", GATED),
    "clamped_swiglu": ("silu", GATED_CLAMPED),
    "reglu": ("relu", GATED),
    "drelu": ("relu", GATED_TWICE),
    "gelu": ("gelu", PLAIN),
    "gelu_tanh": ("gelu_tanh", PLAIN),
    "relu": ("relu", PLAIN),
}
# gpt-oss bounds gate and up, and makes the SiLU as steep as a GELU: silu(1.702 gate) / 1.702.
CLAMP, STEEPNESS = 7.0, 1.702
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
        gate = linear(w, "gate", x)
        if self.gated == GATED_TWICE:
            up = f(up)
        elif self.gated == GATED_CLAMPED:
            gate, up = gate.clip(max=CLAMP) * STEEPNESS, (up.clip(-CLAMP, CLAMP) + 1) / STEEPNESS
        return f(gate) * up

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
        for role in self.fusions()["gate_up"]:
            tensors |= self._linear(role, self.hidden, self.input_width, bias=bias)
        return tensors | self._linear("down", self.width, self.hidden, bias=bias)

    def _matrix(self, role: str, shape: tuple[int, int]) -> Tensor:
        return Tensor(f"{self.weights}.{role}", shape, "matrix", feed_forward=True)


@dataclass(frozen=True, kw_only=True)
class Dense(FeedForward):
    """One FFN, through which every token goes.

    Beside routed experts it may be a `shared_expert`. Then each token decides how much of it to
    take: the output is multiplied by one number, sigmoid(output_gate x).
    """

    bias: bool
    shared_expert: bool = added_later(False)

    kind, title, purpose = "dense", "dense FFN", "works on this token alone"
    knobs, delay_knob = ("dense_delay",), "dense_delay"
    file_stage = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not (self.shared_expert and self.bias),
            f"{self.name!r} is a shared expert, which cannot have a bias.",
        )

    @classmethod
    def defaults(cls, spec: Hyperparameters, layer: int, given: dict[str, Any]) -> dict[str, Any]:
        hidden = spec.dense_widths[layer] if spec.dense_widths else spec.dense_width
        return {"hidden": hidden, "bias": spec.dense_bias}

    def hidden_values(self, w: Weights, x: Floats) -> Floats:
        """The down projection is linear, so to scale these values is to scale the output."""
        hidden = super().hidden_values(w, x)
        return hidden * sigmoid(linear(w, "output_gate", x)) if self.shared_expert else hidden

    def tensors(self) -> dict[str, Tensor]:
        tensors = super().tensors()
        if self.shared_expert:
            tensors |= self._router("output_gate", 1)
        return tensors | self._projections(bias=self.bias)

    def readers(self) -> list[Tensor]:
        gate = [self.tensors()["output_gate"]] if self.shared_expert else []
        return [*gate, *super().readers()]

    @property
    def lane(self) -> str:
        return "dense"
