"""A training run's loss."""

from collections.abc import Sequence

from cflow_lab.drawing.answer import Picture
from cflow_lab.drawing.charts import Axis, Series, chart
from cflow_lab.drawing.colours import BLUE, RED

_MOST_POINTS = 500  # about one for each pixel


def loss_chart(
    training: Sequence[tuple[int, float]], held_out: Sequence[tuple[int, float]], steps: int
) -> Picture:
    """Each point is a step and its loss. `steps` is the length of the whole run."""
    stride = 1 + len(training) // _MOST_POINTS
    shown = training[::-stride][::-1]  # counted from the end, so that the newest step is drawn
    series = [
        Series("training text", shown, BLUE),
        Series("held-out text", held_out, RED, "line+dots"),
    ]
    return chart(series, Axis("step", span=(0, max(steps, 1))), Axis("loss, nats per token"))
