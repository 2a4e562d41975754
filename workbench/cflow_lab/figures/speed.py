"""The live chart: every recent sample, with the current settings' in colour."""

from collections.abc import Sequence
from itertools import groupby

from cflow_lab.figures.answer import Picture
from cflow_lab.figures.charts import Axis, Series, chart
from cflow_lab.figures.colours import BLUE, GREEN, GREY, RED
from cflow_lab.state.configuration import STEP_SETTINGS, Configuration

WIDTH, HEIGHT = 330, 118
_LEAST_SECONDS = 10
_LONGEST_LABEL = 18
_FAR = 3  # a limit this far above the speed would only flatten the line


def live_chart(
    samples: Sequence[tuple[Configuration, float]],
    sample_seconds: float,
    now: Configuration,
    limit: tuple[str, float] | None,
    predicted: float | None,
) -> Picture:
    """`limit` is a speed that the current settings cannot pass without drafting, with its name."""
    series: list[Series] = []
    marks = []
    earlier = None
    since = limit_since = 0.0
    numbered = [(n * sample_seconds, *sample) for n, sample in enumerate(samples)]
    for _, group in groupby(numbered, key=lambda sample: sample[1].key()):
        run = list(group)
        since, configuration, first_speed = run[0]
        points = [(since, first_speed), *((at + sample_seconds, speed) for at, _, speed in run)]
        tint = GREY if not configuration.same_as(now) else GREEN if now.drafts else BLUE
        series.append(Series("drafting" if tint == GREEN else "", points, tint))
        # Drafting leaves the limit where it was, so the line can be seen to cross it.
        if not earlier or earlier.key(STEP_SETTINGS) != configuration.key(STEP_SETTINGS):
            limit_since = since
        if earlier:
            label = configuration.changes(earlier)
            too_long = len(label) > _LONGEST_LABEL
            marks.append((since, f"{label[: _LONGEST_LABEL - 1]}…" if too_long else label))
        earlier = configuration
    end = max(len(samples) * sample_seconds, _LEAST_SECONDS)
    speeds = [speed for _, speed in samples]
    if earlier and earlier.same_as(now):
        if limit and limit[1] < _FAR * max(speeds):
            name, speed = limit
            series.append(Series(name, [(limit_since, speed), (end, speed)], RED, "dashed"))
        if predicted:
            series.append(
                Series("predicted", [(since, predicted), (end, predicted)], GREY, "dotted")
            )
    # Sizes differ by a factor of a thousand, and on a plain axis the slower would lie flat at 0.
    log = bool(speeds) and max(speeds) > 30 * min(speeds)
    x = Axis("", span=(0, end), ticks=[(at, f"{at} s") for at in range(0, int(end) + 1, 5)])
    y = Axis("tokens/s", log=log, zero=not log)
    return chart(series, x, y, width=WIDTH, height=HEIGHT, marks=marks)
