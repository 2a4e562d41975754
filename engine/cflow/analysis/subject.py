"""The plan that an analysis looks at: the one that the Engine would run, with no weights made."""

from collections.abc import Mapping
from typing import Any

from cflow.errors import check_int
from cflow.host.machine import Machine
from cflow.model.model import Model
from cflow.model.net import Net, Value
from cflow.model.nodes import MAX_WIDTH
from cflow.model.random_weights import random_model
from cflow.model.spec import ModelSpec
from cflow.runtime.engine import check_engine_options, options_for
from cflow.runtime.plan import Plan
from cflow.runtime.planner import make_plan


def as_model(subject: Model | ModelSpec, quant: str | None) -> Model:
    if isinstance(subject, Model):
        return subject.replace(quant=quant)
    return random_model(subject, quant=quant or "q4_0")


def decode_plan(
    model: Model, machine: Machine, position: int, engine_options: Mapping[str, Any]
) -> Plan:
    check_engine_options(engine_options)
    given = {"context": check_int("position", position, 0, 1 << 23) + 1, **engine_options}
    given.pop("progress", None)
    options = options_for(model, cores=machine.cores, **given)
    check_int("position", position, 0, options.context - 1, "it must lie within the context")
    graph = model.spec._graph
    return make_plan(graph, model._weights.layout(graph, options.tile), options, options.sequences)


def one_matrix(rows: int, columns: int) -> ModelSpec:
    """A model that is nothing but a head, so that one matvec runs as it does inside any model."""

    def head_alone(net: Net) -> Value:
        return net.head(net.embedding())

    shape: dict[str, Any] = {
        "vocab_size": check_int("rows", rows, 1, MAX_WIDTH),
        "width": check_int("columns", columns, 1, MAX_WIDTH),
    }
    return ModelSpec(
        name=f"{rows}×{columns}", wiring=head_alone, layers=1, heads=1, dense_width=0, **shape
    )
