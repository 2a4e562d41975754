"""What drafting did: the accepted tokens marked in the text, and a sentence on the speed."""

from collections.abc import Sequence
from itertools import groupby

from cflow.runtime.generation import Token
from cflow_lab.drawing.markup import escape
from cflow_lab.drawing.numbers import speed_text
from cflow_lab.session.drafting import LOOKUP
from cflow_lab.session.results import Speed
from cflow_lab.session.scores import Scores

SPEED_NOISE = 1.1
_HARDLY_ANY = 0.1  # of the tokens


def marked_text(tokens: Sequence[Token]) -> str:
    """HTML. The style sheet both underlines and tints a mark."""
    parts = []
    for drafted, run in groupby(tokens, key=lambda token: token.drafted):
        words = escape("".join(token.text for token in run))
        parts.append(f'<mark class="cf-drafted">{words}</mark>' if drafted and words else words)
    return "".join(parts)


def drafting_sentence(what: str, now: Scores, before: Scores | None) -> str:
    """For two settings of which at least one drafts. `what` names the change between them."""
    if not now.speed:
        how = "only a timing can tell how many guesses are accepted"
        how = how if now.configuration.drafts else "each step yields one token"
        return f"{what}: {how}." if before else f"With drafting, {how}."
    if not before or not before.speed:
        return f"{_speed(now.speed)}: {_why(now)}."
    old, new = before.speed.tokens_per_second, now.speed.tokens_per_second
    effect = f"took it from {_speed(before.speed)} to {_speed(now.speed)}"
    if now.speed.drafting and before.speed.drafting:
        effect = f"took it from {speed_text(old)} to {_speed(now.speed)}"
    if 1 / SPEED_NOISE < new / old < SPEED_NOISE:
        effect = "left the speed about the same"
    why = _why(now)
    if now.speed.drafting and not before.speed.drafting and new < SPEED_NOISE * old:
        share, rate = now.speed.drafting.accepted, speed_text(now.speed.steps_per_second)
        why = f"{share:.0%} of the tokens were guessed, but there were only {rate} steps a second"
    return f"{what} {effect}: {why}.{_other_context(now, before)}"


def _speed(speed: Speed) -> str:
    how = "with drafting" if speed.drafting else "plain"
    return f"{speed_text(speed.tokens_per_second)} tokens/s {how}"


def _why(now: Scores) -> str:
    drafting = now.speed and now.speed.drafting
    if not drafting:
        return "each pass over the weights yields one token"
    if drafting.accepted < _HARDLY_ANY:
        return f"only {drafting.accepted:.0%} of the tokens were guessed and accepted"
    gain = f"one pass over the weights yields {drafting.tokens_per_step:.1f} tokens"
    if drafting.repeats_itself:
        return f"{gain}, but only because the text repeats itself, which flatters drafting"
    if now.configuration.values["draft"] == LOOKUP:
        return f"{gain}, since {drafting.accepted:.0%} of them could be copied from earlier text"
    return f"{gain}, since the draft model guessed {drafting.accepted:.0%} of them"


def _other_context(*both: Scores) -> str:
    """Plain decoding is timed at the position in the settings, and drafting where its text is."""
    sizes = [one.speed.step_bytes(one.configuration) for one in both if one.speed]
    if max(sizes) < SPEED_NOISE * min(sizes) or all(one.configuration.drafts for one in both):
        return ""
    return " A step's bytes differ too, so use Compare in the Results tab."
