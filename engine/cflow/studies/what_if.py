"""Where the delays start to pay, by the cost model."""

from functools import cache
from typing import Any

from cflow.analysis.cost import Prediction
from cflow.host.machine import Machine
from cflow.measure.prediction import predict
from cflow.model.spec import ModelSpec
from cflow.weights.model import Model
from cflow.weights.sources import Progress


def delay_gains(
    model: Model | ModelSpec, machine: Machine, options: dict[str, Any], progress: Progress
) -> tuple[Prediction, list[list[float]]]:
    """The prediction without delays, and gains[δe][δd] over it.

    Without experts there is only the row δe = 0, and without a dense FFN only the column δd = 0.
    The machine is an imagined one, and has as much RAM as the model needs.
    """
    machine = machine.replace(ram_bytes=None)
    spec = model.spec if isinstance(model, Model) else model
    delays = range(min(spec.layers, 3) + 1)
    dense_delays = delays if "dense_delay" in spec.graph.knobs else range(1)
    expert_delays = delays if spec.graph.has_experts else range(1)

    @cache
    def predicted(dense: int, expert: int) -> Prediction:
        progress(expert, len(expert_delays))
        delayed = model.replace(dense_delay=dense, expert_delay=expert)
        return predict(delayed, machine=machine, **options)

    plain = predicted(0, 0)
    return plain, [
        [plain.seconds / predicted(d, e).seconds for d in dense_delays] for e in expert_delays
    ]
