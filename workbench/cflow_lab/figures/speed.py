"""The live run: its speed against the memory roof, and its text."""

from collections.abc import Sequence
from html import escape

from cflow_lab.figures.charts import Figure, axis, figure, series, upright_lines
from cflow_lab.figures.colours import BLUE, GREY, RED
from cflow_lab.figures.markup import heading, key, small
from cflow_lab.snapshot import Sample, Snapshot

_LABEL_SHARE = 0.07  # of the chart's width, which an upright label takes
_HOVER = "%{y:,.0f} tok/s, %{customdata} GB/s"


def speed_heading(snapshot: Snapshot) -> str:
    if snapshot.loading or not snapshot.samples:
        return heading("This setting's speed is not measured yet")
    last = snapshot.samples[-1]
    rate = last.gb_per_second
    share = f"{rate / last.roof_gb_per_second:.0%} of the {last.roof_gb_per_second:.0f} GB/s roof"
    return heading(f"{last.tokens_per_second:,.0f} tok/s is {rate:.1f} GB/s, {share}")


def speed_note(snapshot: Snapshot) -> str:
    if not snapshot.samples:
        return ""
    lines = ["measured"]
    notes = [f"Measured on {_threads(snapshot.threads)}, while drawing takes some CPU."]
    if snapshot.storage_mode != "RAM":
        notes.append(f"Experts come by {snapshot.storage_mode}.")
    if _roof_is_far(snapshot):
        notes.append("The roof is off the scale: memory is not the limit.")
    else:
        lines.append("roof")
        notes.append("The roof is the speed of just reading.")
    if any(sample.predicted for sample in snapshot.samples):
        lines.append("predicted")
    return key(lines) + small(" ".join(notes))


def _threads(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"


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
    start = seconds[0] if seconds else 0
    shown = speeds + roofs
    # Sizes differ by a factor of a thousand, and on a plain axis the slower would lie flat at 0.
    y = (
        {"type": "log", "dtick": 1}
        if shown and max(shown) > 30 * min(shown)
        else {"rangemode": "tozero"}
    )
    end = max([start + 12, *seconds])
    x = axis("seconds of decoding", range=[start, end])
    marks = _marks(samples, (end - start) * _LABEL_SHARE)
    # Plotly's legend would take half of so small a chart, so `speed_note` has the key.
    compact = {"showlegend": False, "margin": {"l": 50, "r": 12, "t": 6, "b": 36}}
    return figure(data, x, axis("tokens per second", **y), 160, **compact, **upright_lines(marks))


def _marks(samples: Sequence[Sample], label_seconds: float) -> list[tuple[float, str]]:
    """Every change gets a line. Where two labels would overlap, the later one is kept."""
    marks = []
    labelled_at = float("inf")
    for sample in reversed([sample for sample in samples if sample.change]):
        label = ""
        if labelled_at - sample.seconds >= label_seconds:
            labelled_at = sample.seconds
            label = sample.change if len(sample.change) <= 16 else f"{sample.change[:15]}…"
        marks.append((sample.seconds, label))
    return marks


def text_panel(snapshot: Snapshot) -> str:
    story = f"<b>{escape(snapshot.prompt)}</b>{escape(snapshot.text)}"
    return f'<div class="cf-text"><span>{story}</span></div>'
