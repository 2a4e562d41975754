"""A norm as a node of its own. `Block.normalise` has the equation."""

from dataclasses import dataclass

from cflow.errors import require
from cflow.model.maths import Floats, Weights
from cflow.model.nodes import Block, Size
from cflow.model.versions import added_later


@dataclass(frozen=True, kw_only=True)
class Norm(Block):
    """A norm and nothing else, such as one after a block or on the residual stream."""

    runs: Size = added_later(1)  # so many equal parts are normalised apart, with the same gain

    kind, title, purpose = "norm", "norm", "rescales a vector"
    is_cap = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.norm != "none", f"{self.name!r} is a norm, so choose 'rms' or 'layer' for it.")
        require(
            self.width == self.input_width,
            f"{self.name!r} is a norm, so its width must be its input's, {self.input_width}.",
        )
        require(
            self.runs == 1 or (self.norm == "rms" and self.width % self.runs == 0),
            f"runs of {self.name!r} must divide its width of {self.width}, and needs an RMS norm.",
        )

    @property
    def norm_width(self) -> int:
        return self.width // self.runs

    def apply(self, w: Weights, x: Floats) -> Floats:
        return x

    def summary(self) -> str:
        one = f"{'RMS' if self.norm == 'rms' else 'layer'} norm of {self.norm_width:,} numbers"
        return one if self.runs == 1 else f"{one}, {self.runs:,} times"
