"""A model's weights, with some tensors replaced."""

from dataclasses import dataclass, field

from cflow.model.nodes import Tensor
from cflow.quants.formats import QUANTS, Blocks, Floats, quantise
from cflow.weights.sources import Derived

Patch = list[Floats | Blocks]  # a tensor's values, or those of each of its experts


@dataclass
class Patched(Derived):
    """A new matrix is rounded to the format of the old one, so it takes the same bytes."""

    patches: dict[str, Patch] = field(default_factory=dict)

    def quant_of(self, tensor: Tensor) -> str:
        return self.source.quant_of(tensor)

    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> Floats | Blocks:
        if tensor.name in self.patches:
            return self.patches[tensor.name][expert or 0][rows]
        return self.source.read(tensor, expert, rows)

    def with_tensors(self, values: dict[Tensor, Floats]) -> "Patched":
        patches = {tensor.name: self._stored(tensor, new) for tensor, new in values.items()}
        return Patched(self.source, self.patches | patches)

    def is_coarse(self, tensor: Tensor) -> bool:
        """Whether rounding may cost more than a correction gains."""
        return tensor.kind == "matrix" and QUANTS[self.quant_of(tensor)].bits < 8

    def _stored(self, tensor: Tensor, values: Floats) -> Patch:
        copies = list(values) if tensor.experts else [values]
        if tensor.kind != "matrix" or self.quant_of(tensor) == "f32":
            return [*copies]
        return [quantise(copy, self.quant_of(tensor)) for copy in copies]
