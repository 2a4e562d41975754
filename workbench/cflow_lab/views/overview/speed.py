"""The speed on the first screen: its card, the verdict in words, and the token that shows why."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.cards import Change, card, empty_card
from cflow_lab.drawing.markup import counted, waiting
from cflow_lab.drawing.numbers import speed_text
from cflow_lab.drawing.timeline import READ, token_chart
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.results import LIVE, DecodingSpeed, Key
from cflow_lab.session.session import Session
from cflow_lab.session.verdict import TOO_BUSY, UNPAIRED, Verdict
from cflow_lab.views.overview.sentence import move_sentence, sentence_html, speed_change

if TYPE_CHECKING:
    from cflow.measure.timeline import Timeline


_TOKEN_HEIGHT = 150
_SLIVER = 0.03  # of a token's time


def speed_card(session: Session, status: Callable[[Key], str]) -> str:
    """The card with the current speed. `status` says how a piece of work stands."""
    now, running = session.current.configuration, session.live.running
    speed, verdict = session.results.speed(now), session.verdict
    if not speed or session.speed_key in session.agenda.failures:
        advice = "Waiting to be timed." if running else "Press Start to measure it."
        why = status(session.speed_key) or waiting(advice)
        return empty_card("speed", "tokens/s", why)
    how = "with drawing paused" if speed.method != LIVE else "live" if running else "earlier"
    if verdict and verdict.comparison and verdict.outcome != UNPAIRED:
        # The large figure stays that of the verdict, so the caption follows the live run.
        how = "in turns" + (f" (now {speed_text(speed.tokens_per_second)})" if running else "")
    opening, is_random = session.history.opening or now, session.current.model.is_random
    return card_of(now, opening, speed, verdict, f"Measured {how}", is_random=is_random)


def card_of(
    now: Configuration,
    opening: Configuration,
    speed: DecodingSpeed,
    verdict: Verdict | None,
    how: str,
    *,
    is_random: bool,
) -> str:
    """The card for a speed. `how` begins the caption, as in "Measured live". `is_random` is said of
    the weights.

    With a verdict, the large figure is the speed in its turns, so that it agrees with the ratio.
    """
    basis = "; random weights" if is_random else ""
    method = "Decoding random tokens."
    if use := speed.experts:
        tokens = "real text" if use.on_text else "random tokens"
        basis = f"{basis} and tokens" if basis else f"; {tokens}"
        basis += f", {use.cached:.0%} cache hits"
        method = f"Decoding {tokens}, after the cache has filled."
    if drafting := speed.drafting:
        basis = f"; its own text, {drafting.accepted:.0%} guessed"
        method = "The tokens that it wrote over the time that they took, guessing included."
    number = speed.tokens_per_second
    change = Change("at the opening settings" if now.same_as(opening) else "no opening figure yet")
    if verdict:
        change = speed_change(verdict)
    if verdict and verdict.comparison and verdict.outcome != UNPAIRED:
        number = verdict.comparison.b_tokens_per_second
        method += " It took turns with the opening settings. The ratio's interval is in brackets."
    caption = f"{how} on {counted(now.values['threads'], 'thread')}{basis}"
    hover = f"{method} Weights come by {speed.storage_mode}."
    return card("speed", "tokens/s", speed_text(number), change, caption, hover)


def verdict_line(session: Session) -> str:
    now = session.current.configuration
    opening, speed = session.history.opening or now, session.results.speed(now)
    why_unpaired = session.live.why_unpaired(now)
    sentence = move_sentence(now, opening, speed, verdict := session.verdict, why_unpaired)
    if verdict and verdict.outcome == TOO_BUSY:
        sentence += " Press Stop and Start to try again."
    return sentence_html(sentence)


def token_answer(session: Session) -> Answer:
    now = session.current.configuration
    opening, verdict = session.history.opening or now, session.verdict
    if verdict and verdict.timelines:
        return tokens_answer(*zip(("opening", "now"), verdict.timelines, strict=True))
    settings = {"opening": opening} if now.same_as(opening) else {"opening": opening, "now": now}
    speeds = {name: session.results.speed(of) for name, of in settings.items()}
    return tokens_answer(*((name, speed.timeline) for name, speed in speeds.items() if speed))


@lru_cache(maxsize=2)  # a live panel is drawn every second, and these seldom change
def tokens_answer(*recordings: tuple[str, Timeline]) -> Answer:
    if not recordings:
        return Answer("", "The timeline of one token comes with the first speed.")
    plot = token_chart(recordings, height=_TOKEN_HEIGHT)
    # It has half of a laptop's tab, so the legend stands beside the rows.
    plot.layout["legend"] |= {"orientation": "v", "x": 1, "yanchor": "top"}
    plot.layout["modebar"] = {"orientation": "h"}  # above the chart, clear of the legend
    # "other" is mostly the output head. If that is tiny, the legend leaves it out to save a line.
    has_large_head = any(one.share("head") > _SLIVER for _, one in recordings)
    for trace in plot.data:
        if trace["name"] == "other":
            trace |= {"name": "head, other", "showlegend": has_large_head}
    has_reads = any(one.share(READ) for _, one in recordings)
    who = "the CPU and the disk" if has_reads else "the CPU"
    return Answer("", f"One token, measured: what {who} did", [plot])
