"""The plan that an analysis looks at: the one that the Engine would run, with no weights made."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from cflow.analysis.placement import usable_bytes
from cflow.errors import CflowError, check_int
from cflow.host.machine import Machine
from cflow.model.nodes import Tensor
from cflow.model.spec import ModelSpec
from cflow.plan.plan import Plan
from cflow.plan.planner import make_plan
from cflow.runtime.engine import check_engine_options
from cflow.runtime.options import Options, options_for
from cflow.runtime.storage import place_within
from cflow.weights.model import Model
from cflow.weights.random import random_model
from cflow.weights.retiling import FileRows
from cflow.weights.sources import Source


def as_model(model: Model | ModelSpec, quant: str | None) -> Model:
    """The model in `quant`. A spec gets random weights, which are made only if they are read."""
    if isinstance(model, Model):
        return model.replace(quant=quant)
    return random_model(model, quant=quant or "q4_0")


@dataclass
class _Formats(Source):
    """A source of weights that knows only the format of each matrix."""

    quants: dict[str, str]

    def quant_of(self, tensor: Tensor) -> str:
        return self.quants.get(tensor.name, "f32")

    def file_rows(self, tensor: Tensor) -> FileRows:
        """The real file has each matrix in that format, which decides what loading it takes."""
        return FileRows(self.quant_of(tensor), starts=(), rows=np.arange(0))

    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> NoReturn:
        raise CflowError("Only the formats of this model's weights are known, not their values.")


def without_weights(spec: ModelSpec, quants: dict[str, str]) -> Model:
    """A model that can be laid out and planned, given the format of each matrix by its name."""
    return Model(spec, _Formats(quants))


def options_on(machine: Machine, model: Model, engine_options: Mapping[str, Any]) -> Options:
    """What an Engine on that machine would make of these options."""
    check_engine_options(engine_options)
    given = {name: value for name, value in engine_options.items() if name != "progress"}
    options = options_for(model, cores=machine.cores, **given)
    # The Engine sizes a cache that it is not given: from the budget, or else from the machine.
    is_auto = given.get("storage") in (None, "auto") and machine.ram_bytes
    has_open_cache = options.storage != "ram" and given.get("expert_cache_bytes") is None
    if budget := options.ram_bytes or (is_auto and has_open_cache and usable_bytes(machine)):
        given.pop("ram_bytes", None)
        placed = place_within(model, budget, cores=machine.cores, **given)
        return replace(placed.options, ram_bytes=options.ram_bytes)
    return options


def decode_plan(
    model: Model, machine: Machine, position: int, engine_options: Mapping[str, Any]
) -> Plan:
    """The plan for decoding on that machine. By default its context just reaches `position`."""
    given = {"context": check_int("position", position, 0, 1 << 23) + 1, **engine_options}
    options = options_on(machine, model, given)
    check_int("position", position, 0, options.context - 1, "it must lie within the context")
    return make_plan(model.spec.graph, model.layout(options.tile), options, options.sequences)
