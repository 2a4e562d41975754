"""A norm as a node of its own. `Block.normalise` has the equation."""

from dataclasses import dataclass

from cflow.errors import require
from cflow.model.maths import Floats, Weights
from cflow.model.nodes import Block


@dataclass(frozen=True, kw_only=True)
class Norm(Block):
    """A norm and nothing else, such as one after a block or on the residual stream."""

    kind, title, purpose = "norm", "norm", "rescales a vector"
    is_cap = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.norm != "none", f"{self.name!r} is a norm, so choose 'rms' or 'layer' for it.")
        require(
            self.width == self.input_width,
            f"{self.name!r} is a norm, so its width must be its input's, {self.input_width}.",
        )

    def apply(self, w: Weights, x: Floats) -> Floats:
        return x

    def summary(self) -> str:
        return f"{'RMS' if self.norm == 'rms' else 'layer'} norm of {self.width:,} numbers"
