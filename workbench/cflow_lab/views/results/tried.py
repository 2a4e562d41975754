"""Settings tried: each as a point of speed against quality, and as a row in a table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import ipywidgets as widgets

from cflow.measure.estimate import Ratio
from cflow.measure.ratios import FASTER, SLOWER
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.charts import Axis, Chart, Series, chart, error_bars
from cflow_lab.drawing.colours import BLUE, GREY, RED
from cflow_lab.drawing.markup import count_text, settings_row, settings_table, small
from cflow_lab.drawing.numbers import perplexity_text, ratio_text, speed_text
from cflow_lab.session import questions
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.live.decoder import paused_speed
from cflow_lab.session.results import Results, Timing
from cflow_lab.session.scores import Scores
from cflow_lab.session.verdict import TOO_BUSY, unpaired_ratio
from cflow_lab.views.results.rows import csv_button
from cflow_lab.widgets.assembly import button
from cflow_lab.widgets.view import View

_HEADER = ("tokens/s", "over the opening's", "L1 misses", "perplexity")
_WITH_DRAFTING = "With drafting, where the speed holds only for the text that was written"
_EXACTLY_ONE = Ratio(1, 1, 1)
_METHOD = (
    "A setting takes short turns with the opening settings, so that a busy moment falls on both. "
    "The interval of their ratio is at 99% from the live run, and at 95% from Compare two. An "
    "unpaired ratio is of speeds that were timed at different moments. Perplexity is measured, and "
    "misses are simulated. Where the weights are random, the perplexity is that of the small "
    "trained model with the same wiring. The plot leaves out models with another tokenizer, since "
    "their perplexities cannot be compared, and speeds with drafting."
)


class _Tried(NamedTuple):
    number: int  # which a click reports
    name: str
    scores: Scores
    timing: Timing | None
    ratio: Ratio | None  # its speed over the opening settings'
    is_paired: bool  # whether that ratio has an interval. The opening's own is exact
    is_current: bool


class TriedView(View):
    def _build(self) -> list[Any]:
        again = button("Time with drawing paused", self._session.time_with_drawing_paused)
        buttons = widgets.HBox([again, csv_button(self._session)])
        answer = self._panel(self._answer, live=True)
        return [buttons, self._panel(self._paused), answer]

    def _paused(self) -> str:
        speed = self._on_request(paused_speed)
        return small(f"With drawing paused: {_rate(speed.tokens_per_second)}.") if speed else ""

    def _answer(self) -> Answer:
        session, now = self._session, self._subject.configuration
        return tried_answer(session.results, now, session.history.opening or now)

    def _clicked(self, verb: str, argument: str) -> None:
        if verb == "go":
            chosen = list(self._session.results.tried.values())[int(argument.partition(":")[0]) - 1]
            # A speed with drafting belongs to its prompt. Any other leaves the prompt as it is.
            prompt = (chosen.settings if chosen.drafts else self._session.settings).prompt
            self._session.restore(chosen.settings.replace(prompt=prompt))


def tried_answer(results: Results, now: Configuration, opening: Configuration) -> Answer:
    tried = _gathered(results, now, opening)
    drafted = [one for one in tried if one.scores.configuration.drafts]
    plain = [one for one in tried if not one.scores.configuration.drafts]
    rows = "".join(map(_row, reversed(plain)))
    if drafted:
        rows += f'<tr><th></th><th colspan="{len(_HEADER) + 1}">{_WITH_DRAFTING}</th></tr>'
        rows += "".join(map(_row, reversed(drafted)))
    return Answer(
        _title(plain, " without drafting" if drafted else "", now),
        "Click a point or a row to go back to its settings. The best is at the bottom right.",
        _plot(plain),
        method=_METHOD,
        table_html=settings_table(_HEADER, rows),
    )


def _gathered(results: Results, now: Configuration, opening: Configuration) -> list[_Tried]:
    """What is known of each setting that was tried. A setting's timing is its latest in turns with
    the opening, or failing that its latest."""
    latest = {timing.configuration.key(): timing for timing in results.timings}
    paired = {
        timing.configuration.key(): timing
        for timing in results.timings
        if timing.baseline and timing.baseline.configuration.same_as(opening)
    }
    paired.pop(opening.key(), None)
    first, tried = latest.get(opening.key()), []
    for number, (key, of) in enumerate(results.tried.items(), 1):
        timing, ratio = paired.get(key) or latest.get(key), None
        if key in paired:
            ratio = paired[key].ratio
        elif timing and timing is first:
            ratio = _EXACTLY_ONE
        elif timing and first:
            ratio = unpaired_ratio(timing.tokens_per_second, first.tokens_per_second)
        name, scores = of.label, questions.scores(results, of)
        is_paired = key in paired or ratio is _EXACTLY_ONE
        tried.append(_Tried(number, name, scores, timing, ratio, is_paired, of.same_as(now)))
    return tried


def _title(tried: Sequence[_Tried], apart: str, now: Configuration) -> str:
    timed = [one for one in tried if one.timing]
    if not timed:
        advice = "Set draft to off, and press Start" if now.drafts else "Press Start"
        return f"No setting{apart} has been timed yet. {advice}"
    if len(timed) == 1 and timed[0].timing:
        speed = _rate(timed[0].timing.tokens_per_second)
        return f"Only setting {timed[0].number} has been timed{apart}, at {speed}"
    paired = [(one, one.ratio) for one in timed if one.ratio and one.is_paired]
    if len(paired) < 2:
        return f"No two settings{apart} have been timed in turns, so none is called the fastest"
    best, ratio = max(paired, key=lambda pair: pair[1].value)
    if close := [one for one, _ in paired if one is not best and not _beats(best, one)]:
        numbers = ", ".join(str(one.number) for one in close)
        return f"No setting{apart} is clearly the fastest: {best.number} is too close to {numbers}"
    among = apart or (" of those timed in turns" if len(paired) < len(timed) else " so far")
    gain = "" if ratio is _EXACTLY_ONE else f", at {ratio_text(ratio)} the opening's speed"
    return f"Setting {best.number} is the fastest{among}{gain}"


def _beats(a: _Tried, b: _Tried) -> bool:
    """Whether `a` is clearly faster than `b`. Against the opening it takes a verdict. Two other
    settings need intervals that are apart."""
    assert a.ratio and a.timing and b.ratio and b.timing
    if b.ratio is _EXACTLY_ONE:
        return a.timing.outcome == FASTER
    if a.ratio is _EXACTLY_ONE:
        return b.timing.outcome == SLOWER
    return a.ratio.low > b.ratio.high


def _plot(tried: Sequence[_Tried]) -> list[Chart]:
    """Perplexity against speed. Only perplexities of the same tokens can share an axis, so the
    current model's are drawn."""
    scored = sorted((one for one in tried if one.scores.quality), key=lambda one: one.is_current)
    like = scored[-1].scores.quality if scored else None
    points = {
        one.number: (one.ratio.value, quality.perplexity)
        for one in tried
        if one.ratio and like and (quality := one.scores.quality) and quality.is_comparable(like)
    }
    if not points:
        return []
    shown = [one for one in tried if one.number in points]

    def series(name: str, chosen: Sequence[_Tried], tint: str, style: str = "dots") -> Series:
        return Series(
            name,
            [points[one.number] for one in chosen],
            tint,
            style,
            labels=[str(one.number) for one in chosen if style == "dots"],
            hovers=[_hover(one, points[one.number][1]) for one in chosen],
            clicks=[f"go:{one.number}" for one in chosen],
        )

    paired = [one for one in shown if one.is_paired]
    every = [
        series("timed in turns", paired, BLUE),
        series("unpaired", [one for one in shown if not one.is_paired], GREY),
        series("current settings", [one for one in shown if one.is_current], RED, "ring"),
    ]
    wide = [max(values) > 20 * min(values) for values in zip(*points.values(), strict=True)]
    x = Axis("speed over the opening settings' (×)", log=wide[0], zero=not wide[0])
    y = Axis("perplexity", log=wide[1])
    plot = chart([one for one in every if one.points], x, y, height=220)
    if ratios := [one.ratio for one in paired if one.ratio]:
        intervals = [(ratio.low, ratio.high) for ratio in ratios]
        plot.data[0]["error_x"] = error_bars([ratio.value for ratio in ratios], intervals, BLUE)
    return [plot]


def _hover(one: _Tried, perplexity: float) -> str:
    assert one.timing
    speed = f"{_rate(one.timing.tokens_per_second)}: {_against_the_opening(one)}"
    return f"{one.number}: {one.name}\n{speed}\nperplexity {perplexity_text(perplexity)}"


def _against_the_opening(one: _Tried) -> str:
    if not one.ratio or not one.timing:
        return "–"
    if one.ratio is _EXACTLY_ONE:
        return "1×"
    if not one.is_paired or not one.timing.baseline:
        return f"{ratio_text(one.ratio)}, unpaired"
    busy = f", {TOO_BUSY}" if one.timing.outcome == TOO_BUSY else ""
    return f"{ratio_text(one.ratio)} of {speed_text(one.timing.baseline.tokens_per_second)}{busy}"


def _row(one: _Tried) -> str:
    scores, name = one.scores, one.name
    figures = (
        speed_text(one.timing.tokens_per_second) if one.timing else "–",
        _against_the_opening(one),
        count_text(scores.misses.l1) if scores.misses else "–",
        perplexity_text(scores.quality.perplexity) if scores.quality else "–",
    )
    if drafting := one.timing and one.timing.drafting:
        looping = ", on a text that repeats itself" if drafting.repeats_itself else ""
        name += f"; {drafting.tokens_per_step:.1f} tokens a step{looping}"
    name += " (current)" if one.is_current else ""
    return settings_row(one.number, name, figures, is_current=one.is_current)


def _rate(tokens_per_second: float) -> str:
    return f"{speed_text(tokens_per_second)} tokens/s"
