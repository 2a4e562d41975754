"""The plan that an analysis looks at: the one that the Engine would run, with no weights made."""

from collections.abc import Mapping
from typing import Any

from cflow.errors import check_int
from cflow.host.machine import Machine
from cflow.model.spec import ModelSpec
from cflow.runtime.engine import check_engine_options, options_for
from cflow.runtime.options import Options
from cflow.runtime.planner import make_plan
from cflow.tasks.plan import Plan
from cflow.weights.model import Model
from cflow.weights.random import random_model


def as_model(subject: Model | ModelSpec, quant: str | None) -> Model:
    if isinstance(subject, Model):
        return subject.replace(quant=quant)
    return random_model(subject, quant=quant or "q4_0")


def options_on(machine: Machine, model: Model, engine_options: Mapping[str, Any]) -> Options:
    """What an Engine on that machine would make of these options."""
    check_engine_options(engine_options)
    given = {name: value for name, value in engine_options.items() if name != "progress"}
    return options_for(model, cores=machine.cores, **given)


def decode_plan(
    model: Model, machine: Machine, position: int, engine_options: Mapping[str, Any]
) -> Plan:
    given = {"context": check_int("position", position, 0, 1 << 23) + 1, **engine_options}
    options = options_on(machine, model, given)
    check_int("position", position, 0, options.context - 1, "it must lie within the context")
    return make_plan(model.spec.graph, model.layout(options.tile), options, options.sequences)
