"""The three large figures, each with its change from the opening settings."""

import re

from cflow_lab.drawing.cards import Change, card
from cflow_lab.drawing.markup import count_text, counted, escape
from cflow_lab.drawing.numbers import perplexity_text, speed_text
from cflow_lab.session.scores import Scores

SPEED_NOISE = 1.1  # live speeds that differ by less are called the same
_MISS_NOISE = 1.005
_SPACE_BEFORE_UNIT = re.compile(r"(?<=\d) (?=(?:k|M|[mµ]?s|[KMG]iB)\b)")
_TWO_LINES = 190  # characters, on a laptop. A longer sentence gets smaller type, to save room


def sentence_html(sentence: str) -> str:
    look = "cf-why cf-long" if len(sentence) > _TWO_LINES else "cf-why"
    unbroken = _SPACE_BEFORE_UNIT.sub("\N{NO-BREAK SPACE}", sentence)
    return f'<p class="{look}">{escape(unbroken)}</p>'


def speed_card(now: Scores, opening: Scores, how: str, *, is_random: bool) -> str:
    """`how` begins the caption, as in "Measured live". `is_random` is said of the weights."""
    assert now.speed
    basis = "; random weights" if is_random else ""
    method = "The median time of one decoding step, on random tokens."
    if use := now.speed.experts:
        tokens = "real text" if use.on_text else "random tokens"
        basis = f"{basis} and tokens" if basis else f"; {tokens}"
        basis += f", {use.cached:.0%} cache hits"
        method = f"The mean time of one decoding step, on {tokens}, after the cache has filled."
    if drafting := now.speed.drafting:
        basis = f"; its own text, {drafting.accepted:.0%} guessed"
        method = "The tokens that it wrote over the time that they took, guessing included."
    threads = counted(now.configuration.values["threads"], "thread")
    return card(
        "speed",
        "tokens/s",
        speed_text(now.speed.tokens_per_second),
        speed_change(now, opening),
        f"{how} on {threads}{basis}",
        f"{method} Weights come by {now.speed.storage_mode}.",
    )


def misses_card(now: Scores, opening: Scores) -> str:
    assert now.misses
    outer = [f"L{level} {count_text(n)}" for level, n in enumerate(now.misses.levels[1:], 2)]
    return card(
        "misses",
        "L1 misses",
        count_text(now.misses.l1),
        misses_change(now, opening),
        f"Simulated, for one token.\n{', '.join(outer)}",
        "A miss is a read that a cache could not serve. L1 is the smallest and fastest cache.",
    )


def quality_card(now: Scores, opening: Scores, basis: str) -> str:
    assert now.quality
    return card(
        "quality",
        "perplexity",
        perplexity_text(now.quality.perplexity),
        quality_change(now, opening),
        basis,
        "How unsure the model is of the next token in some short stories. Lower is better.",
    )


def speed_change(now: Scores, opening: Scores) -> Change:
    """A speed with drafting is timed in another way, so it is set against no other."""
    if drafting := now.speed and now.speed.drafting:
        return Change(f"with drafting: {drafting.tokens_per_step:.1f} tokens a step")
    if opening.configuration.drafts:
        return Change("plain decoding")
    if not now.speed or not opening.speed or now.configuration.same_as(opening.configuration):
        return _no_comparison(now, opening)
    ratio = now.speed.tokens_per_second / opening.speed.tokens_per_second
    was = speed_text(opening.speed.tokens_per_second)
    if 1 / SPEED_NOISE < ratio < SPEED_NOISE:
        return Change(f"about the opening's {was}")
    return Change(f"{_arrow(ratio)} {_times(ratio)} the opening's {was}", ratio > 1)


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


def _times(ratio: float) -> str:
    return (
        f"{ratio:,.0f}×" if ratio >= 100 else f"{ratio:.2f}×" if ratio >= 0.1 else f"{ratio:.2g}×"
    )


def _size(ratio: float, decimals: int) -> str:
    if 0.5 < ratio < 2:
        return f"{ratio - 1:+.{decimals}%} from"
    return f"{_times(ratio)} the opening's"
