"""The large figures for misses and perplexity, each with its change from the opening settings."""

from cflow_lab.drawing.cards import Change, card
from cflow_lab.drawing.markup import count_text
from cflow_lab.drawing.numbers import factor_text, perplexity_text
from cflow_lab.session.scores import Scores

_MISSES = "Reads that the CPU's fastest cache could not serve. Fewer is better."
_PERPLEXITY = "How unsure the model is of the bundled stories. Lower is better."
_MISS_NOISE = 1.005


def misses_card(now: Scores, opening: Scores) -> str:
    assert now.misses
    outer = [f"L{level} {count_text(n)}" for level, n in enumerate(now.misses.levels[1:], 2)]
    return card(
        "misses",
        "L1 misses",
        count_text(now.misses.l1),
        misses_change(now, opening),
        f"Simulated, for one token.\n{', '.join(outer)}",
        meaning=_MISSES,
    )


def quality_card(now: Scores, opening: Scores, basis: str) -> str:
    assert now.quality
    return card(
        "quality",
        "perplexity",
        perplexity_text(now.quality.perplexity),
        quality_change(now, opening),
        basis,
        f"Scored on {now.quality.tokens:,} tokens of the bundled stories.",
        meaning=_PERPLEXITY,
    )


def misses_change(now: Scores, opening: Scores) -> Change:
    if not now.misses or not opening.misses or now.configuration.same_as(opening.configuration):
        return _no_comparison(now, opening)
    ratio = now.misses.l1 / max(opening.misses.l1, 1)
    if 1 / _MISS_NOISE < ratio < _MISS_NOISE:
        return Change("the same as at the opening")
    return Change(f"{_arrow(ratio)} {_size(ratio, 0)} {count_text(opening.misses.l1)}", ratio < 1)


def quality_change(now: Scores, opening: Scores) -> Change:
    if not now.quality or not opening.quality or now.configuration.same_as(opening.configuration):
        return _no_comparison(now, opening)
    if not now.quality.is_comparable(opening.quality):
        return Change("not comparable with the opening")
    ratio = now.quality.over(opening.quality)
    if abs(ratio.value - 1) < 5e-4:
        return Change("the same as at the opening")
    if ratio.low < 1 < ratio.high:
        return Change(f"{ratio.value - 1:+.1%}, within the noise")
    was = perplexity_text(opening.quality.perplexity)
    return Change(f"{_arrow(ratio.value)} {_size(ratio.value, 1)} {was}", ratio.value < 1)


def _no_comparison(now: Scores, opening: Scores) -> Change:
    same = now.configuration.same_as(opening.configuration)
    return Change("at the opening settings" if same else "no opening figure to compare")


def _arrow(ratio: float) -> str:
    return "▲" if ratio > 1 else "▼"


def _size(ratio: float, decimals: int) -> str:
    if 0.5 < ratio < 2:
        return f"{ratio - 1:+.{decimals}%} from"
    return f"{factor_text(ratio)} the opening's"
