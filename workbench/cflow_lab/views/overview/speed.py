"""The first screen's chart: samples of the speed, with the current settings' in colour."""

from collections.abc import Sequence
from itertools import groupby

from cflow.host.units import size_text
from cflow_lab.drawing.answer import Picture
from cflow_lab.drawing.charts import Axis, Series, chart
from cflow_lab.drawing.colours import BLUE, GREEN, GREY, RED
from cflow_lab.session.configuration import STEP_SETTINGS, Configuration
from cflow_lab.session.results import Speed

WIDTH, HEIGHT = 330, 118
_ROUNDS_HEIGHT = 145  # its key takes two lines
_LEAST_SECONDS = 10
_LONGEST_LABEL = 18
_FAR = 3  # a limit this far above the speed would only flatten the line


def reading_caption(now: Configuration, speed: Speed | None, at_least: str = "") -> str:
    """What a step reads, and how fast. `at_least` stands before the bytes of a drafting step."""
    caption = f"{size_text(now.weight_bytes)} of weights + {size_text(now.kv_cache_bytes)} of KV"
    if not speed:
        return caption
    if now.drafts:
        caption = f"A step reads {at_least}{size_text(speed.step_bytes(now))}"
    rate = speed.steps_per_second * speed.step_bytes(now) / 1e9
    return f"{caption}, at {rate:.{1 if rate >= 1 else 2}f} GB/s"


def disk_limit(now: Configuration, speed: Speed) -> tuple[str, float] | None:
    """The steps a second at which an emulated disk would never rest, with a name for that line."""
    cap = now.values["disk_gb_per_second"]
    read = now.disk_bytes * (speed.experts.read if speed.experts else 1)
    name = "the disk's limit for steps" if now.drafts else "the emulated disk's limit"
    return (name, 1e9 * cap / read) if cap and read else None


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


def rounds_chart(
    speeds: Sequence[float], opening_speeds: Sequence[float], limit: tuple[str, float] | None
) -> Picture:
    """For a recording, which has a sample from each round. `opening_speeds` may be empty."""
    lines = ("the opening settings", opening_speeds, GREY), ("these settings", speeds, BLUE)
    series = [
        Series(name, list(enumerate(samples, 1)), tint, "line+dots")
        for name, samples, tint in lines
        if samples
    ]
    first, last = 0.5, len(speeds) + 0.5
    if limit and limit[1] < _FAR * max(speeds):
        series.append(Series(limit[0], [(first, limit[1]), (last, limit[1])], RED, "dashed"))
    x = Axis("", span=(first, last), ticks=[(n, f"round {n}") for n in range(1, len(speeds) + 1)])
    return chart(series, x, Axis("tokens/s", zero=True), width=WIDTH, height=_ROUNDS_HEIGHT)
