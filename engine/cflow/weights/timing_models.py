"""Models that are quick to set up for timing."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cflow.host.limits import require_memory
from cflow.host.memory import allocate
from cflow.model.nodes import Tensor
from cflow.model.spec import ModelSpec
from cflow.quants.formats import Blocks, Floats
from cflow.weights.model import Model
from cflow.weights.packing import Packed, pack_entry
from cflow.weights.random import random_model
from cflow.weights.sources import Source
from cflow.weights.tiles import Tile


def cloned_model(spec: ModelSpec, quant: str, distinct_experts: int = 32) -> Model:
    """Random weights for timing alone, made quickly: a matrix is a copy of an earlier one of its
    shape and format, and an expert of one of the first few. Each copy has its own memory, and
    routers differ.
    """
    model = random_model(spec, quant=quant)
    layout = model.layout()
    source = model.weights.source
    require_memory(
        layout.size_bytes,
        f"A model of {spec.parameters / 1e9:.2g} B parameters",
        "Try on a larger machine.",
    )
    data = allocate(layout.size_bytes, huge_pages=True)
    made: dict[object, np.ndarray] = {}
    for entry, expert, offset in layout.pieces():
        target = data[offset : offset + entry.size_bytes]
        part = entry.fused.parts[0]
        role, formats = part.name.rpartition(".")[2], entry.part_quants or entry.quant
        kind = (role, part.shape, formats, (expert or 0) % distinct_experts)
        if kind in made and part.kind == "matrix":
            np.copyto(target, made[kind])
        else:
            pack_entry(source, entry, expert, layout.tile, target)
            made[kind] = target
    return Model(spec, Packed(layout, data))


@dataclass
class QuickRandom(Source):
    """The weights of a `cloned_model`, made when first read. A new tile only reorders them."""

    spec: ModelSpec
    quant: str

    @cached_property
    def model(self) -> Model:
        return cloned_model(self.spec, self.quant)

    @cached_property
    def _unread(self) -> Source:
        return random_model(self.spec, quant=self.quant).weights.source

    def quant_of(self, tensor: Tensor) -> str:
        return self._unread.quant_of(tensor)

    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> Floats | Blocks:
        return self.model.weights.source.read(tensor, expert, rows)


def in_memory(model: Model, tile: Tile | None = None) -> Model:
    """The model with its tiles as its source, so that other tilings are copies of those."""
    return model.with_weights(model.weights.packed(model.spec.graph, model.layout(tile).tile))
