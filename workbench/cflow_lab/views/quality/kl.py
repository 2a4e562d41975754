"""The KL divergence in words, in rows of data and on an axis, for the views that measure it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cflow_lab.drawing.answer import Row
from cflow_lab.drawing.cards import Change, card
from cflow_lab.drawing.charts import Axis, Point
from cflow_lab.drawing.colours import BLUE, RED
from cflow_lab.drawing.numbers import perplexity_text

if TYPE_CHECKING:
    from cflow.measure.divergence import Divergence


KL_MEANING = (
    "The KL divergence says how far one model's probabilities for the next token are from "
    "another's, in nats. It is 0 only if they agree exactly."
)
STATE_COLOURS = {"untouched": RED, "repaired": BLUE}  # of a model that was given a delay
KL_AXIS = "KL from the original, nats"


def kl_text(kl: float) -> str:
    if 0 < kl < 0.001:
        return "<0.001"
    return f"{kl:.{0 if kl == 0 else 3 if kl < 0.1 else 2}f}"


def interval_text(result: Divergence) -> str:
    if not math.isfinite(result.high):
        return "too little text for an interval"
    return f"95% interval {kl_text(result.low)} to {kl_text(result.high)}"


def divergence_cards(result: Divergence, of_kl: str, of_same: str, of_perplexity: str) -> str:
    """Three cards: the KL, the share of equal tokens and the perplexity, each over some words."""
    kl = f"{KL_MEANING} ({interval_text(result)})"
    agree = "How often both models find the same token the most likely."
    unsure = "How many tokens a model is, in effect, choosing between. Lower is better."
    perplexity = perplexity_text(result.perplexity)
    cards = [
        card("kl", "KL, nats", kl_text(result.kl), Change(of_kl), "", kl),
        card("same", "", f"{result.same_argmax:.1%}", Change(of_same), "", agree),
        card("unsure", "perplexity", perplexity, Change(of_perplexity), "", unsure),
    ]
    return f'<div class="cf-cards cf-short">{"".join(cards)}</div>'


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


def kl_interval(low: float, high: float, kl: float, floor: float) -> Point:
    """The ends of a 95% interval on `kl_axis`. Where there is none, both are at the point."""
    ends = (low, high) if math.isfinite(high) else (kl, kl)
    return max(ends[0], floor), max(ends[1], floor)
