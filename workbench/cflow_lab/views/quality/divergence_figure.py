"""How far the current settings are from the original model, beside every setting tried."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cflow.measure.divergence import Divergence
from cflow_lab.drawing.answer import Answer, Picture, Row
from cflow_lab.drawing.cards import Change, card
from cflow_lab.drawing.charts import Axis, Series, chart
from cflow_lab.drawing.colours import BLUE, GREY, RED
from cflow_lab.drawing.markup import escape, small
from cflow_lab.drawing.numbers import perplexity_text, speed_text

KL_MEANING = (
    "The KL divergence says how far one model's probabilities for the next token are from "
    "another's, in nats. It is 0 only if they agree exactly."
)
KL_AXIS = "KL from the original, nats"
_NOT_TIMED = "Time these settings, or press Start, to plot quality against speed."
_HEADER = ("tokens/s", "KL", "same token", "perplexity")


class Trial(NamedTuple):
    """A setting that was tried."""

    number: int  # as in the view of the settings that were tried
    name: str
    tokens_per_second: float | None
    divergence: Divergence
    is_current: bool
    values: Row  # of all its settings


def kl_text(kl: float) -> str:
    if 0 < kl < 0.001:
        return "<0.001"
    return f"{kl:.{0 if kl == 0 else 3 if kl < 0.1 else 2}f}"


def interval_text(result: Divergence) -> str:
    if not math.isfinite(result.high):
        return "too little text for an interval"
    return f"95% interval {kl_text(result.low)} to {kl_text(result.high)}"


def divergence_row(result: Divergence) -> Row:
    return {
        "kl": result.kl,
        "kl_low": result.low,
        "kl_high": result.high,
        "same_argmax": result.same_argmax,
        "perplexity": result.perplexity,
        "tokens": result.tokens,
    }


def original_row(compared: Divergence) -> Row:
    """The original model's own figures, which came with another model's."""
    itself = {"kl": 0.0, "kl_low": 0.0, "kl_high": 0.0, "same_argmax": 1.0}
    return itself | {"perplexity": compared.reference_perplexity, "tokens": compared.tokens}


def divergence_answer(trials: Sequence[Trial], text_name: str, basis: str) -> Answer:
    """One of `trials` is the current one. `basis` says which two models were compared."""
    now = next(trial.divergence for trial in trials if trial.is_current)
    title = (
        f"These settings pick the original's next token {now.same_argmax:.1%} of the time, at a "
        f"KL of {kl_text(now.kl)}"
    )
    if now.kl == 0:
        title = "These settings give exactly the original's predictions. Move a knob to compare"
    rows = [{"settings": "the original model", "tokens_per_second": None, **original_row(now)}]
    rows += [
        {"settings": one.name, "tokens_per_second": one.tokens_per_second}
        | {**divergence_row(one.divergence), **one.values}
        for one in trials
    ]
    timed = [trial for trial in trials if trial.tokens_per_second]
    return Answer(
        title,
        f"Measured on {now.tokens:,} tokens of {text_name}. {basis}",
        [_against_speed(timed)] if timed else [],
        f"{KL_MEANING} Both models read the same tokens, from the start of the text, and the KL is "
        "the mean over them. Its interval comes from how it varies along the text. A larger model "
        "reads fewer tokens for a quick look, so that it takes seconds. The plot has every timed "
        "setting of this model. Click a point or a row to go back to its settings.",
        [{**row, "text": text_name} for row in rows],
        table_html=_table(trials) + ("" if timed else small(_NOT_TIMED)),
        lead_html=_cards(now),
    )


def _cards(result: Divergence) -> str:
    was = Change(f"the original's is {perplexity_text(result.reference_perplexity)}")
    agree = "How often both models find the same token the most likely."
    unsure = "How many tokens a model is, in effect, choosing between. Lower is better."
    cards = [
        card("kl", "KL, nats", kl_text(result.kl), Change(interval_text(result)), "", KL_MEANING),
        card("same", "", f"{result.same_argmax:.1%}", Change("the same next token"), "", agree),
        card("unsure", "perplexity", perplexity_text(result.perplexity), was, "", unsure),
    ]
    return f'<div class="cf-cards cf-short">{"".join(cards)}</div>'


def kl_axis(values: Sequence[float]) -> tuple[Axis, float]:
    """The axis, and the height at which 0 is drawn. Where the values span powers of ten the axis
    is logarithmic, and its lowest line stands for 0."""
    positive = [value for value in values if value > 0]
    if not positive or max(positive) < 20 * min(positive):
        return Axis(KL_AXIS, zero=True), 0
    lowest = max(math.floor(math.log10(min(positive))), -4)
    powers = range(lowest, math.ceil(math.log10(max(positive))) + 1)
    ticks = [(10.0**power, f"{10.0**power:g}") for power in powers]
    if min(values) >= 10.0**lowest:
        return Axis(KL_AXIS, log=True), 10.0**lowest
    floor = 10.0 ** (lowest - 1)
    return Axis(KL_AXIS, log=True, ticks=[(floor, "0"), *ticks]), floor


def whisker(x: float, result_low: float, result_high: float, floor: float) -> Series:
    """A 95% interval, as an upright line."""
    ends = [(x, max(end, floor)) for end in (result_low, result_high)]
    return Series("", ends if math.isfinite(result_high) else [], GREY)


def _against_speed(trials: Sequence[Trial]) -> Picture:
    y, floor = kl_axis([trial.divergence.kl for trial in trials])
    speeds = [trial.tokens_per_second or 0 for trial in trials]
    points = [(x, max(one.divergence.kl, floor)) for x, one in zip(speeds, trials, strict=True)]
    intervals = [
        whisker(x, one.divergence.low, one.divergence.high, floor)
        for x, one in zip(speeds, trials, strict=True)
    ]
    dots = Series(
        "",
        points,
        BLUE,
        "dots",
        labels=[str(trial.number) for trial in trials],
        hovers=[f"{one.name}\nKL {kl_text(one.divergence.kl)}" for one in trials],
        clicks=[f"go:{trial.number}" for trial in trials],
    )
    here = [point for point, trial in zip(points, trials, strict=True) if trial.is_current]
    is_wide = max(speeds) > 20 * min(speeds)
    title = "tokens per second, measured (the best is at the bottom right)"
    series = [*intervals, Series("current settings", here, RED, "ring"), dots]
    return chart(series, Axis(title, log=is_wide, zero=not is_wide), y, height=185)


def _table(trials: Sequence[Trial]) -> str:
    header = "<th></th><th>Settings</th>"
    header += "".join(f'<th class="cf-number">{name}</th>' for name in _HEADER)
    rows = "".join(map(_table_row, reversed(trials)))
    return f'<table class="cf-tried"><tr>{header}</tr>{rows}</table>'


def _table_row(trial: Trial) -> str:
    result = trial.divergence
    figures = (
        speed_text(trial.tokens_per_second) if trial.tokens_per_second else "–",
        kl_text(result.kl),
        f"{result.same_argmax:.1%}",
        perplexity_text(result.perplexity),
    )
    cells = f"<td>{trial.number}</td><td>{escape(trial.name)}</td>"
    cells += "".join(f'<td class="cf-number">{escape(figure)}</td>' for figure in figures)
    look = ' class="cf-here"' if trial.is_current else ""
    return f'<tr{look} data-click="go:{trial.number}:row" tabindex="0">{cells}</tr>'
