"""Where the delays start to pay, by the cost model."""

from functools import cache
from typing import Any

from cflow.analysis.cost import Prediction
from cflow.host.machine import Machine
from cflow.measure.prediction import predict
from cflow.model.spec import ModelSpec
from cflow.model.weights import Progress


def delay_gains(
    spec: ModelSpec, machine: Machine, options: dict[str, Any], progress: Progress
) -> tuple[Prediction, list[list[float]]]:
    """The prediction without delays, and gains[δe][δd] over it."""
    delays = range(min(spec.layers, 3) + 1)

    @cache
    def predicted(dense: int, expert: int) -> Prediction:
        progress(expert, len(delays))
        delayed = spec.replace(dense_delay=dense, expert_delay=expert)
        return predict(delayed, machine=machine, **options)

    plain = predicted(0, 0)
    return plain, [[plain.seconds / predicted(d, e).seconds for d in delays] for e in delays]
