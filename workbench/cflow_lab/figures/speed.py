"""The live run: its speed against the memory roof, and its text."""

from html import escape

from cflow_lab.figures.charts import Figure, axis, figure, series, upright_lines
from cflow_lab.figures.colours import BLUE, GREY, RED
from cflow_lab.figures.markup import heading, small
from cflow_lab.snapshot import Snapshot

_HOVER = "%{y:,.0f} tok/s, %{customdata} GB/s"


def speed_heading(snapshot: Snapshot) -> str:
    if not snapshot.samples:
        return heading("No speed is measured yet")
    last = snapshot.samples[-1]
    rate = last.gb_per_second
    share = f"{rate / last.roof_gb_per_second:.0%} of the {last.roof_gb_per_second:.0f} GB/s roof"
    return heading(f"{last.tokens_per_second:,.0f} tok/s is {rate:.1f} GB/s, {share}")


def speed_note(snapshot: Snapshot) -> str:
    if not snapshot.samples:
        return ""
    threads = "1 thread" if snapshot.threads == 1 else f"{snapshot.threads} threads"
    source = "" if snapshot.storage_mode == "RAM" else f" Experts come by {snapshot.storage_mode}."
    roof = "the roof is a plain read of as many bytes"
    if _roof_is_far(snapshot) and not source:
        roof = "the roof is off the scale: memory is not the limit here"
    return small(f"Measured on {threads}, while drawing takes some CPU; {roof}.{source}")


def _roof_is_far(snapshot: Snapshot) -> bool:
    samples = snapshot.samples
    return bool(samples) and all(4 * s.gb_per_second < s.roof_gb_per_second for s in samples)


def speed_figure(snapshot: Snapshot) -> Figure:
    samples = snapshot.samples
    seconds = [round(sample.seconds, 1) for sample in samples]
    speeds = [round(sample.tokens_per_second, 2) for sample in samples]
    roofs = [
        round(sample.roof_gb_per_second * 1e9 / sample.streamed_bytes, 2) for sample in samples
    ]
    rates = [round(sample.gb_per_second, 1) for sample in samples]
    roofs = [] if _roof_is_far(snapshot) else roofs
    data = [
        series("measured", seconds, speeds, BLUE, "lines", customdata=rates, hovertemplate=_HOVER),
        series("roof", seconds, roofs, RED, "lines", "dash", visible=bool(roofs)),
    ]
    if any(predicted := [sample.predicted for sample in samples]):
        data.append(series("predicted", seconds, predicted, GREY, "lines", "dot"))
    marks = [(sample.seconds, sample.change[:14]) for sample in samples if sample.change]
    start = seconds[0] if seconds else 0
    shown = speeds + roofs
    # Sizes differ by a factor of a thousand, and on a plain axis the slower would lie flat at 0.
    y = {"type": "log"} if shown and max(shown) > 30 * min(shown) else {"rangemode": "tozero"}
    x = axis("seconds of decoding", range=[start, max([start + 12, *seconds])])
    return figure(data, x, axis("tokens per second", **y), 178, **upright_lines(marks))


def text_panel(snapshot: Snapshot) -> str:
    story = f"<b>{escape(snapshot.prompt)}</b>{escape(snapshot.text)}"
    return f'<div class="cf-text"><span>{story}</span></div>'
