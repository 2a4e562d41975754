"""What a move did, in words. They state only what was measured or counted, and name no cause."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cflow.host.units import size_text
from cflow.measure.ratios import FASTER, NO_DIFFERENCE, SLOWER
from cflow_lab.drawing.cards import Change
from cflow_lab.drawing.markup import escape
from cflow_lab.drawing.numbers import ratio_text, speed_text, time_text
from cflow_lab.drawing.timeline import DISK_STALL
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.results import DecodingSpeed
from cflow_lab.session.verdict import TOO_BUSY, UNPAIRED, Verdict

if TYPE_CHECKING:
    from cflow.measure.timeline import Timeline


_MOST_CHANGES = 3
_KV = "The keys (K) and values (V) of all earlier tokens, which attention reads for each new one"
_SPACE_BEFORE_UNIT = re.compile(r"(?<=\d) (?=(?:k|M|[mµ]?s|[KMG]iB)\b)")


def speed_change(verdict: Verdict) -> Change:
    """The line under the speed. Only a clear change has an arrow and a colour."""
    result = verdict.comparison
    if not result:
        return Change("taking turns with the opening…")
    against = f"{ratio_text(result.ratio)} the opening's {speed_text(result.a_tokens_per_second)}"
    if verdict.outcome in (FASTER, SLOWER):
        is_faster = verdict.outcome == FASTER
        return Change(f"{'▲' if is_faster else '▼'} {against}", is_faster)
    if verdict.outcome == NO_DIFFERENCE:
        return Change(f"about the same: {against}")
    return Change(f"{verdict.outcome or 'no verdict yet'}: {against}")


def sentence_html(sentence: str) -> str:
    unbroken = _SPACE_BEFORE_UNIT.sub("\N{NO-BREAK SPACE}", sentence)
    html = escape(unbroken).replace(" KV cache", f' <abbr title="{_KV}">KV</abbr> cache')
    return f'<p class="cf-why">{html}</p>'


def move_sentence(
    now: Configuration,
    opening: Configuration,
    speed: DecodingSpeed | None,
    verdict: Verdict | None,
    why_unpaired: str = "",
) -> str:
    """What the move from the opening settings did. `speed` is that of `now`, and `verdict` sets it
    against the `opening`."""
    if now.same_as(opening):
        facts = [_reads(now), *_waits(now, speed), *_counts(speed)]
        return f"At the opening settings, {_listed(facts)}."
    is_many = not 0 < len(now.changed_since(opening)) <= _MOST_CHANGES
    what = "several changes at once" if is_many else now.changes(opening, arrows=True)
    what = what if what.startswith("δ") else what[0].upper() + what[1:]
    facts = [*_counts(speed), *_bytes(opening, now)]
    if not verdict or not verdict.comparison:
        return f"{what}: {_listed(facts or [_reads(now)])}."
    if verdict.timelines and (now.disk_bytes or opening.disk_bytes):
        old, new = (time_text(_disk_wait_seconds(one)) for one in verdict.timelines)
        facts.insert(0, f"the recorded token waited {new} for the disk, against {old}")
    effect = f"{what}{_effect(verdict, why_unpaired)}"
    return f"{effect}; {_listed(facts[:2])}." if facts else f"{effect}."


def _effect(verdict: Verdict, why_unpaired: str) -> str:
    assert verdict.comparison
    old = speed_text(verdict.comparison.a_tokens_per_second)
    new = speed_text(verdict.comparison.b_tokens_per_second)
    if verdict.outcome in (FASTER, SLOWER):
        return f" took it from {old} to {new} tokens/s"
    if verdict.outcome == NO_DIFFERENCE:
        return " left the speed about the same"
    if verdict.outcome == UNPAIRED:
        why = why_unpaired or "they were not timed in turns"
        return f" measured {new} tokens/s against {old}, which is unpaired because {why}"
    if verdict.outcome == TOO_BUSY:
        return ": the computer was too busy to tell"
    if verdict.is_under_strain:
        return ": the computer is too busy to tell so far"
    return ": the turns so far give no verdict"


def _reads(of: Configuration) -> str:
    weights, cached = size_text(of.sizes.weight_bytes), size_text(of.sizes.kv_cache_bytes)
    return f"a token reads {weights} of weights plus {cached} of {of.state_title}"


def _waits(of: Configuration, speed: DecodingSpeed | None) -> Iterator[str]:
    if speed and of.disk_bytes:
        wait, whole = _disk_wait_seconds(speed.timeline), speed.timeline.seconds
        yield f"the recorded one waited {time_text(wait)} of its {time_text(whole)} for the disk"


def _counts(speed: DecodingSpeed | None) -> Iterator[str]:
    if drafting := speed and speed.drafting:
        looping = ", on a text that repeats itself" if drafting.repeats_itself else ""
        yield f"one pass over the weights yielded {drafting.tokens_per_step:.1f} tokens{looping}"
    if use := speed and speed.experts:
        early = f" ({use.guessed:.0%} more were read early)" if use.guessed else ""
        yield f"{use.cached:.0%} of the chosen experts were in the cache{early}"


def _bytes(opening: Configuration, now: Configuration) -> Iterator[str]:
    for what, old, new in (
        ("weights", opening.sizes.weight_bytes, now.sizes.weight_bytes),
        (now.state_title, opening.sizes.kv_cache_bytes, now.sizes.kv_cache_bytes),
    ):
        if size_text(old) != size_text(new):
            yield f"a token reads {size_text(new)} of {what}, not {size_text(old)}"


def _disk_wait_seconds(token: Timeline) -> float:
    return token.share(DISK_STALL) * token.seconds


def _listed(facts: list[str]) -> str:
    *first, last = facts
    return f"{', '.join(first)}, and {last}" if first else last
