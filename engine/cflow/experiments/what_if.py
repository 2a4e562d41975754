"""Where the delays start to pay, by the cost model."""

from typing import Any

from cflow.analysis.cost import Prediction
from cflow.host.machine import Machine
from cflow.measure.microbenchmarks import predict
from cflow.model.spec import ModelSpec
from cflow.model.weights import Progress


def delay_gains(
    spec: ModelSpec, machine: Machine, options: dict[str, Any], progress: Progress
) -> tuple[Prediction, list[list[float]]]:
    """The prediction without delays, and gains[δe][δd] over it."""
    delays = range(min(spec.layers, 3) + 1)
    predictions = []
    for expert in delays:
        progress(expert, len(delays))
        predictions.append(
            [
                predict(
                    spec.replace(dense_delay=d, expert_delay=expert), machine=machine, **options
                )
                for d in delays
            ]
        )
    plain = predictions[0][0]
    return plain, [
        [one.tokens_per_second / plain.tokens_per_second for one in row] for row in predictions
    ]
