"""The live chart: samples of the speed, with the current settings' in colour, and its limits."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from cflow.host.units import size_text
from cflow.measure.machine.bandwidth import read_speed, touched_memory
from cflow.measure.machine.this_machine import known_machine
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.bars import FLOWING_LEGEND
from cflow_lab.drawing.charts import Axis, Chart, Series, chart
from cflow_lab.drawing.colours import BLUE, GREEN, GREY, RED
from cflow_lab.drawing.markup import shortened
from cflow_lab.drawing.numbers import speed_text
from cflow_lab.session import questions
from cflow_lab.session.configuration import STEP_SETTINGS, Configuration
from cflow_lab.session.drafting import DRAFT_MODEL
from cflow_lab.session.jobs import Job
from cflow_lab.session.live.decoder import SAMPLE_SECONDS
from cflow_lab.session.results import DecodingSpeed, question
from cflow_lab.session.session import Session
from cflow_lab.session.subject import Subject

WIDTH, HEIGHT = 350, 140
_ROOF_BYTES, _ROOF_ATTEMPTS = 256_000_000, 4
_ROUNDS_HEIGHT = 145  # its key takes two lines
_LEAST_SECONDS = 10
_LONGEST_LABEL = 18
_COMPACT = {
    "legend": FLOWING_LEGEND | {"font": {"size": 11}},
    "margin": {"t": 0, "b": 0},
    "minreducedheight": 30,
}
_FAR = 3  # a limit this far above the speed would only flatten the line


def reading_caption(now: Configuration, speed: DecodingSpeed | None, at_least: str = "") -> str:
    """What a step reads, and how fast. `at_least` stands before the bytes of a drafting step."""
    weights, cached = size_text(now.sizes.weight_bytes), size_text(now.sizes.kv_cache_bytes)
    kept = "KV" if now.state_title == "KV cache" else "state"  # there is no room for both
    caption = f"{weights} of weights + {cached} of {kept}"
    if not speed:
        return caption
    if now.drafts:
        caption = f"A step reads {at_least}{size_text(speed.step_bytes(now))}"
    rate = speed.steps_per_second * speed.step_bytes(now) / 1e9
    return f"{caption}, at {rate:.{1 if rate >= 1 else 2}f} GB/s"


def disk_limit(now: Configuration, speed: DecodingSpeed) -> tuple[str, float] | None:
    """The steps a second at which an emulated disk would never rest, with a name for that line."""
    cap = now.values["disk_gb_per_second"]
    read = now.disk_bytes * (speed.experts.read if speed.experts else 1)
    name = "disk's limit for steps" if now.drafts else "disk's limit"
    return (name, 1e9 * cap / read) if cap and read else None


def live_chart(
    samples: Sequence[tuple[Configuration, float]],
    sample_seconds: float,
    now: Configuration,
    limit: tuple[str, float] | None,
    predicted: float | None,
) -> Chart:
    """The speed against time. `limit` is a speed that the current settings cannot pass without
    drafting, with its name."""
    series: list[Series] = []
    marks: list[tuple[float, str]] = []
    earlier = None
    since = limit_since = 0.0
    numbered = [(n * sample_seconds, *sample) for n, sample in enumerate(samples)]
    for _, group in groupby(numbered, key=lambda sample: sample[1].key()):
        run = list(group)
        since, configuration, first_speed = run[0]
        points = [(since, first_speed), *((at + sample_seconds, speed) for at, _, speed in run)]
        tint = GREY if not configuration.same_as(now) else GREEN if now.drafts else BLUE
        label = configuration.changes(now) or "the current settings"
        hovers = [f"{label}\n{speed_text(speed)} tokens/s" for _, speed in points]
        series.append(Series("speed", points, tint, hovers=hovers))
        # Drafting leaves the limit where it was, so the line can be seen to cross it.
        if not earlier or earlier.key(STEP_SETTINGS) != configuration.key(STEP_SETTINGS):
            limit_since = since
        if earlier:
            marks = [(at, "") for at, _ in marks]  # there is room to name only the latest move
            marks.append((since, shortened(configuration.changes(earlier), _LONGEST_LABEL)))
        earlier = configuration
    end = max(len(samples) * sample_seconds, _LEAST_SECONDS)
    speeds = [speed for _, speed in samples]
    if earlier and earlier.same_as(now):
        if limit and limit[1] < _FAR * max(speeds):
            name, speed = limit
            line = [(limit_since, speed), (end, speed)]
            hovers = [f"{name}\n{speed_text(speed)} a second, if reading took all the time"] * 2
            whose = name.split()[0]  # the legend has no room for the rest
            series.append(Series(f"{whose} limit", line, RED, "dashed", hovers=hovers))
        if predicted:
            series.append(
                Series("predicted", [(since, predicted), (end, predicted)], GREY, "dotted")
            )
    # Sizes differ by a factor of a thousand, and on a plain axis the slower would lie flat at 0.
    log = bool(speeds) and max(speeds) > 30 * min(speeds)
    x = Axis("time spent timing (s)", span=(0, end))
    y = Axis("tokens/s", log=log, zero=not log)
    plot = chart(series, x, y, width=WIDTH, height=HEIGHT, marks=marks)
    plot.layout["xaxis"]["title"]["standoff"] = 4
    for note in plot.layout["annotations"]:  # at the bottom, clear of the lines, and facing inwards
        note |= {"y": 0, "yanchor": "bottom", "xanchor": "right" if since > end / 2 else "left"}
    return replace(plot, layout=plot.layout | _COMPACT)


def rounds_chart(
    speeds: Sequence[float], opening_speeds: Sequence[float], limit: tuple[str, float] | None
) -> Chart:
    """The chart for a recording, which has a sample from each round. `opening_speeds` may be
    empty."""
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


@question("Measuring how fast memory can be read", depends_on=["threads"])
def _read_speed(subject: Subject, _: Job, size_bytes: int, _attempt: int) -> float:
    return read_speed(touched_memory(size_bytes), subject.configuration.values["threads"])


def live_answer(session: Session) -> Answer:
    now = session.current.configuration
    speed = session.results.speed(now)
    title = reading_caption(now, speed, _at_least(session))
    limit = _limit(session, speed) if speed else None
    predicted = None
    if speed and known_machine() and not now.drafts:
        predicted = session.peek(questions.predicted_speed)
    picture = live_chart(session.live.samples, SAMPLE_SECONDS, now, limit, predicted)
    return Answer("", title, [picture])


def _at_least(session: Session) -> str:
    """The words "at least", if a step with guesses may read more than a plain one. Guessed tokens
    may choose further experts, and a draft model has weights of its own."""
    subject = session.current
    reads_more = subject.graph.has_experts or subject.settings.draft == DRAFT_MODEL
    return "at least " if reads_more else ""


def _limit(session: Session, speed: DecodingSpeed) -> tuple[str, float] | None:
    """The speed of doing nothing but read: the experts from disk, or everything from memory.
    It limits the steps in a second, so drafting can pass it in tokens."""
    now = session.current.configuration
    if now.disk_bytes:
        if now.drafts and session.current.keeps_experts:  # a plain step's hit rate is not known
            return None
        return disk_limit(now, speed)
    size, plain = speed.step_bytes(now), now.key(STEP_SETTINGS)
    alike = (
        x for of, x in session.live.samples if of.key(STEP_SETTINGS) == plain and not of.drafts
    )
    if not (rate := _memory_roof(session, max([speed.steps_per_second, *alike]) * size / 1e9)):
        return None
    name = "memory's limit for steps" if now.drafts else f"memory's limit, {rate:.0f} GB/s"
    return name, 1e9 * rate / size


def _memory_roof(session: Session, reached: float) -> float | None:
    """How fast memory can be read, in GB/s. Steps that pass a roof show that it was measured in a
    busy moment."""
    now = session.current.configuration
    size = min(now.sizes.weight_bytes + now.sizes.kv_cache_bytes, _ROOF_BYTES)
    for attempt in range(_ROOF_ATTEMPTS):
        rate = session.peek(_read_speed, size, attempt)
        if not rate or rate >= reached:
            return rate
    return None
