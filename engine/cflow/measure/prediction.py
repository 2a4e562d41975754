"""`predict`: the cost model, given this computer's measured speeds where it needs them."""

import dataclasses
from typing import Any

from cflow.analysis.cost import Prediction, predict_on
from cflow.analysis.pipeline import predict_pipeline
from cflow.errors import check_int
from cflow.host.files import PathLike
from cflow.host.machine import Machine, check_machine
from cflow.measure.machine.this_machine import MachineReport, this_machine
from cflow.model.spec import ModelSpec
from cflow.weights.model import Model


def predict(
    model: Model | ModelSpec,
    *,
    machine: Machine | PathLike | None = None,
    quant: str | None = None,
    position: int = 32,
    sockets: int = 1,
    **engine_options: Any,
) -> Prediction:
    """Decode speed by the cost model. For this computer, the first call runs the microbenchmarks.

    With several `sockets`, each is one `machine` and one stage of a pipeline over the layers.
    """
    computer = with_speeds(machine)
    if check_int("sockets", sockets, 1, 1024) > 1:
        return predict_pipeline(computer, model, quant, position, sockets, engine_options)
    return predict_on(computer, model, quant, position, engine_options)


def with_speeds(given: Machine | MachineReport | PathLike | None) -> Machine:
    """A described machine as it is. This computer, or a changed copy of it, with its speeds
    measured."""
    computer = check_machine(given.machine if isinstance(given, MachineReport) else given)
    if computer.speeds:
        return computer
    speeds = this_machine().machine.speeds
    assert speeds
    basis = "extrapolation" if computer.basis == "described" else speeds.basis
    return dataclasses.replace(computer, speeds=dataclasses.replace(speeds, basis=basis))
