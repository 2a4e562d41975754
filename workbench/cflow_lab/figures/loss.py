"""A training run's loss."""

from collections.abc import Sequence

from cflow.training.settings import TrainingStep
from cflow_lab.figures.charts import Figure, axis, figure, series
from cflow_lab.figures.colours import BLUE, RED


def loss_chart(steps: Sequence[TrainingStep]) -> Figure:
    checked = [step for step in steps if step.validation_loss is not None]
    shown = steps[:: 1 + len(steps) // 500]
    data = [
        series(
            "training", [s.step for s in shown], [round(s.loss, 4) for s in shown], BLUE, "lines"
        ),
        series(
            "held-out text", [s.step for s in checked], [s.validation_loss for s in checked], RED
        ),
    ]
    return figure(data, axis("step", range=[0, steps[-1].steps]), axis("loss, nats per token"))
