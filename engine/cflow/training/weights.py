"""Moving weights from a `Model` into the torch module, and back."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from cflow.host.limits import require_memory
from cflow.model.nodes import Tensor
from cflow.quants.formats import Blocks, Floats
from cflow.training.module import GraphModule
from cflow.weights.model import Model
from cflow.weights.sources import Arrays, Source


def module_of(model: Model, *, bytes_per_parameter: int = 20) -> GraphModule:
    """The torch module with a model's weights. By default there must also be room for the gradients
    and for Adam's state."""
    spec, source = model.spec, model.weights.source
    needed = bytes_per_parameter * spec.parameters
    require_memory(needed, f"Tuning {spec.name}", "Choose a smaller model.")
    module = GraphModule(spec.graph)
    with torch.no_grad():
        for name, weight in module.named_weights().items():
            weight.copy_(torch.from_numpy(source.floats(spec.graph.tensors[name])))
    return module


def weights_of(module: GraphModule) -> dict[str, Floats]:
    return {name: weight.detach().numpy().copy() for name, weight in module.named_weights().items()}


def with_frozen_blocks(
    weights: dict[str, Floats], start: Model, trained: Collection[str]
) -> Source:
    """`weights`, except that a matrix that was not trained keeps its format.

    Matrices that are stored as one, such as a gate and an up projection, become f32 together.
    """
    source = start.weights.source
    kept = {
        name
        for name, group in start.spec.graph.stored.items()
        if all(
            part.kind == "matrix" and part.name not in trained and source.quant_of(part) != "f32"
            for part in group.parts
        )
    }
    return _Mixed(Arrays(weights), source, kept)


@dataclass
class _Mixed(Source):
    """Trained weights beside frozen ones that keep their format."""

    new: Source
    old: Source
    kept: set[str]  # the names that are read from `old`

    def quant_of(self, tensor: Tensor) -> str:
        return self._source_of(tensor).quant_of(tensor)

    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> Floats | Blocks:
        return self._source_of(tensor).read(tensor, expert, rows)

    def _source_of(self, tensor: Tensor) -> Source:
        return self.old if tensor.name in self.kept else self.new
