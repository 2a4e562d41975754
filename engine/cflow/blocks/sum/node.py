"""A sum of values. The residual stream is a chain of these."""

from dataclasses import dataclass
from typing import Annotated

from cflow.errors import require
from cflow.fields import Meta
from cflow.model.maths import Floats, Weights
from cflow.model.nodes import Node, Tensor
from cflow.model.versions import added_later

Factor = Annotated[float, Meta(ge=-1e30, le=1e30)]


@dataclass(frozen=True, kw_only=True)
class Sum(Node):
    """scalar * scale * (inputs added from left to right, each times its factor)"""

    scale: Factor = 1.0
    factors: tuple[Factor, ...] | None = added_later(None)  # None: all are 1
    scalar: str | None = added_later(None)  # the name of a weight that is a single number

    kind, title, purpose = "sum", "sum", "adds to the residual stream"
    is_junction = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.inputs, f"The sum {self.name!r} needs at least one input.")
        require(
            self.factors is None or len(self.factors) == len(self.inputs),
            f"factors of {self.name!r} must be a tuple with a number for each input.",
        )

    def forward(self, w: Weights, *inputs: Floats) -> Floats:
        first, *rest = (factor * x for factor, x in zip(self.each_factor, inputs, strict=True))
        total = self.scale * sum(rest, first)
        return w["scalar"] * total if self.scalar else total

    def tensors(self) -> dict[str, Tensor]:
        return {"scalar": Tensor(self.scalar, (1,), "gain")} if self.scalar else {}

    @property
    def each_factor(self) -> tuple[float, ...]:
        return self.factors or (1.0,) * len(self.inputs)

    def summary(self) -> str:
        """The sum as a formula, such as "x[0] + 0.22 × attention.0"."""
        terms = " + ".join(
            name if factor == 1 else f"{factor:.3g} × {name}"
            for factor, name in zip(self.each_factor, self.inputs, strict=True)
        )
        terms = terms if self.scale == 1 else f"{self.scale:.3g} × ({terms})"
        return f"{self.scalar} × ({terms})" if self.scalar else terms
