"""One sentence on what the last move of a knob did, and why, worked out from the numbers.

A token's time is its computing plus its waiting for the disk. The sentence finds which of the two
changed, lists what could have changed it, and keeps the causes that point the way that the time
went. Where none does, it says so.
"""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from cflow.host.units import size_text
from cflow_lab.drawing.markup import count_text, counted
from cflow_lab.drawing.numbers import speed_text, time_text
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.results import ExpertUse
from cflow_lab.session.scores import Scores
from cflow_lab.views.overview.drafting import SPEED_NOISE, drafting_sentence

_DELAYS = {"dense_delay", "expert_delay"}
_WIRING = {*_DELAYS, "routing", "wiring", "on_time_experts"}
_KEEPING = {"expert_cache", "lookahead"}
_TILES = {"tile_rows", "tile_columns", "row_major"}
_MOST_CHANGES, _MOST_CAUSES = 3, 2
_GOOD_SHARE = 0.25
_CLEAR_SHARE = 0.03  # of the needed experts
_CLEAR = 1.05  # bytes or misses that differ by less explain nothing


class Cause(NamedTuple):
    text: str
    speeds_up: bool


def explanation(now: Scores, before: Scores | None) -> str:
    if before is None:
        return drafting_sentence("", now, None) if now.configuration.drafts else _first(now)
    a, b = before.configuration, now.configuration
    changed = set(b.changed_since(a))
    is_many = not 0 < len(changed) <= _MOST_CHANGES
    what = "several changes at once" if is_many else b.changes(a, arrows=True)
    what = what if what.startswith("δ") else what[0].upper() + what[1:]
    if a.drafts or b.drafts:
        return drafting_sentence(what, now, before)
    if not now.speed or not before.speed:
        facts = [cause.text for cause in (*_bytes(a, b), *_path(a, b), *_misses(now, before))]
        if changed and changed <= _KEEPING:
            facts = ["no logit changes, and only a timing can tell what is saved"]
        return f"{what}: {', and '.join(facts[:_MOST_CAUSES]) or f'a token reads {_reads(b)}'}."
    old, new = before.speed.tokens_per_second, now.speed.tokens_per_second
    if not _differ(old, new, SPEED_NOISE):
        return f"{what} left the speed about the same: {_why_the_same(now, before, changed)}."
    effect = f"from {speed_text(old)} to {speed_text(new)} tokens/s"
    if reasons := list(_reasons(now, before, changed, name_causes=not is_many)):
        return f"{what} took it {effect}: {'; '.join(reasons)}."
    return (
        f"{what} measured {effect}, but nothing in the bytes, misses or wiring explains that. It "
        "may be noise, which “Compare two” in the workbench's Results tab would settle."
    )


def _reasons(now: Scores, before: Scores, changed: set[str], *, name_causes: bool) -> Iterator[str]:
    """One for each part of the time that made up a good share of the change."""
    assert now.speed and before.speed
    waiting = before.speed.disk_wait_seconds, now.speed.disk_wait_seconds
    computing = before.speed.compute_seconds, now.speed.compute_seconds
    total = waiting[1] - waiting[0] + computing[1] - computing[0]
    parts = {
        "the wait for the disk": (waiting, _causes_of_waiting(now, before, changed)),
        "computing": (computing, _causes_of_computing(now, before, changed)),
    }
    for part, ((old, new), causes) in parts.items():
        if (new - old) / total < _GOOD_SHARE:
            continue
        went = f"{part} {'fell' if new < old else 'rose'} from {time_text(old)} to {time_text(new)}"
        fitting = [cause.text for cause in causes if cause.speeds_up == (new < old)]
        if not name_causes:
            yield went
        elif fitting:
            yield f"{', and '.join(fitting[:_MOST_CAUSES])}, so {went}"


def _first(now: Scores) -> str:
    reads = f"Each token reads {_reads(now.configuration)}"
    if not now.speed:
        return f"{reads}. Move a knob to see what changes."
    if not now.configuration.disk_bytes:
        return f"{reads}, and takes {time_text(now.speed.compute_seconds)}. Move a knob."
    if now.speed.experts:
        wait = time_text(now.speed.disk_wait_seconds)
        return f"{reads}, and waits {wait} for the disk: {_served(now)}."
    return (
        f"{reads}. It computes for {time_text(now.speed.compute_seconds)} and waits "
        f"{time_text(now.speed.disk_wait_seconds)} for the disk. Can a knob shorten the wait?"
    )


def _causes_of_waiting(now: Scores, before: Scores, changed: set[str]) -> Iterator[Cause]:
    a, b = before.configuration, now.configuration
    if not a.disk_bytes or not b.disk_bytes:
        yield Cause(
            f"{'experts are' if b.disk_bytes else 'nothing is'} read from disk", not b.disk_bytes
        )
        return
    if a.disk_bytes != b.disk_bytes:
        old, new = a.disk_bytes * _use(before).read, b.disk_bytes * _use(now).read
        yield Cause(f"a token reads {size_text(new)} from disk, not {size_text(old)}", new < old)
    yield from _causes_of_keeping(now, before, changed)
    if "disk_gb_per_second" in changed:
        old, new = (c.values["disk_gb_per_second"] or float("inf") for c in (a, b))
        yield Cause(f"the disk is {'faster' if new > old else 'slower'}", new > old)
    if changed & _WIRING:
        blocks = "the next dense FFN" if changed == {"dense_delay"} else "other blocks"
        shifts = [_mean(b, knob) - _mean(a, knob) for knob in _DELAYS]
        if "on_time_experts" in changed:
            shifts.append(_mean(a, "on_time_experts") - _mean(b, "on_time_experts"))
        if max(shifts) > 0 or b.path_bytes < a.path_bytes:
            yield Cause(f"{blocks} can now be computed while experts are being read", True)
        if min(shifts) < 0 or b.path_bytes > a.path_bytes:
            yield Cause("less can be computed while experts are being read", False)
    if changed & {"schedule", "storage"}:
        overlaps = _can_overlap(b)
        yield Cause(f"reading and computing {'now' if overlaps else 'no longer'} overlap", overlaps)


def _causes_of_keeping(now: Scores, before: Scores, changed: set[str]) -> Iterator[Cause]:
    old, new = _use(before), _use(now)
    if abs(new.cached - old.cached) > _CLEAR_SHARE:
        shares = f"{new.cached:.0%} of the experts, not {old.cached:.0%}"
        yield Cause(f"the cache held {shares}", new.cached > old.cached)
    if "lookahead" in changed and abs(new.guessed - old.guessed) > _CLEAR_SHARE:
        shares = f"{new.guessed:.0%} of the experts early, not {old.guessed:.0%}"
        yield Cause(f"lookahead read {shares}", new.guessed > old.guessed)
    if "lookahead" in changed and abs(new.wasted - old.wasted) > _CLEAR_SHARE:
        more = new.wasted > old.wasted
        yield Cause(f"wrong guesses took {'more' if more else 'less'} of the disk's time", not more)


def _use(scores: Scores) -> ExpertUse:
    return (scores.speed and scores.speed.experts) or ExpertUse(0, 0, 0, on_text=False)


def _served(now: Scores) -> str:
    use = _use(now)
    early = (
        f", and lookahead read {use.guessed:.0%} early"
        if now.configuration.values["lookahead"]
        else ""
    )
    return f"the cache held {use.cached:.0%} of the experts{early}"


def _causes_of_computing(now: Scores, before: Scores, changed: set[str]) -> Iterator[Cause]:
    a, b = before.configuration, now.configuration
    assert now.speed and before.speed
    # A few per cent more bytes cannot explain twice the time.
    slowing = now.speed.compute_seconds / before.speed.compute_seconds
    yield from _bytes(a, b, max(_CLEAR, slowing**_GOOD_SHARE, slowing**-_GOOD_SHARE))
    if "activations" in changed:
        int8 = b.values["activations"] == "int8"
        effort = "fewer" if int8 else "more"
        yield Cause(f"{b.values['activations']} activations take {effort} instructions", int8)
    if changed & _TILES and "row_major" not in changed and _differ(a.tiles, b.tiles, 2):
        tiles = f"{count_text(b.tiles)} tiles, not {count_text(a.tiles)}"
        yield Cause(f"a token has to start {tiles}", b.tiles < a.tiles)
    if changed & _TILES:
        yield from _misses(now, before)
    if "row_major" in changed:
        tiled = not b.values["row_major"]
        rows = "several rows" if tiled else "only one row"
        yield Cause(f"each vector instruction works on {rows}", tiled)
        yield Cause(f"there are {count_text(b.tiles) if tiled else 'no'} tiles to start", not tiled)
    if "threads" in changed:
        old, new = a.values["threads"], b.values["threads"]
        yield Cause(f"the work is shared by {counted(new, 'thread')}, not {old}", new > old)
    if b.values["threads"] > 1 and changed & _WIRING:
        yield from _path(a, b)


def _why_the_same(now: Scores, before: Scores, changed: set[str]) -> str:
    assert now.speed
    a, b = before.configuration, now.configuration
    if changed & _KEEPING and changed <= _KEEPING | _WIRING:
        wait = time_text(now.speed.disk_wait_seconds)
        return f"{_served(now)}, and a token waits {wait} for the disk"
    if changed and changed <= _WIRING:
        knob = "routing" if "routing" in changed and not changed & _DELAYS else "a delay"
        lets = f"{knob} lets blocks run side by side"
        threads, wait = b.values["threads"], time_text(now.speed.disk_wait_seconds)
        if not _can_overlap(b):
            return f"{lets}, but this schedule or storage runs one thing at a time"
        if not b.disk_bytes and threads == 1:
            return f"{lets}, but one thread with no disk to wait for has nothing to overlap"
        if not b.disk_bytes:
            return f"{lets}, but one block already keeps {threads} threads busy"
        if now.speed.disk_wait_share < 0.25:
            return f"a token waits only {wait} for the disk, so there is little to hide"
        if now.speed.experts:
            return f"a token still waits {wait} for the experts that are not in the cache"
        return f"a token still waits {wait} for its {size_text(b.disk_bytes)} from the disk"
    for cause in _bytes(a, b):
        return f"{cause.text}, but that did not show in the time"
    for cause in _misses(now, before):
        return f"{cause.text}, but the same {size_text(b.weight_bytes)} still has to be read"
    return f"a token still reads about {size_text(b.weight_bytes + b.kv_cache_bytes)}"


def _mean(c: Configuration, knob: str) -> float:
    """A knob's mean over the layers."""
    value = c.values[knob]
    return fmean(value) if isinstance(value, tuple) else value


def _can_overlap(c: Configuration) -> bool:
    return c.values["schedule"] != "barrier" and c.values["storage"] != "disk_blocking"


def _reads(c: Configuration) -> str:
    return f"{size_text(c.weight_bytes)} of weights and {size_text(c.kv_cache_bytes)} of KV cache"


def _differ(a: float, b: float, ratio: float = _CLEAR) -> bool:
    return max(a, b) > ratio * min(a, b)


def _bytes(a: Configuration, b: Configuration, least: float = _CLEAR) -> Iterator[Cause]:
    if _differ(a.weight_bytes + a.kv_cache_bytes, b.weight_bytes + b.kv_cache_bytes, least):
        what, old, new = "weights", a.weight_bytes, b.weight_bytes
        if abs(b.kv_cache_bytes - a.kv_cache_bytes) > abs(new - old):
            what, old, new = "KV cache", a.kv_cache_bytes, b.kv_cache_bytes
        yield Cause(f"a token reads {size_text(new)} of {what}, not {size_text(old)}", new < old)


def _path(a: Configuration, b: Configuration) -> Iterator[Cause]:
    if _differ(a.path_bytes, b.path_bytes):
        sizes = f"{size_text(a.path_bytes)} to {size_text(b.path_bytes)}"
        yield Cause(f"the critical path went from {sizes}", b.path_bytes < a.path_bytes)


def _misses(now: Scores, before: Scores) -> Iterator[Cause]:
    if now.misses and before.misses and _differ(now.misses.l1, before.misses.l1):
        change = now.misses.l1 / max(before.misses.l1, 1) - 1
        yield Cause(
            f"L1 misses {'rose' if change > 0 else 'fell'} by {abs(change):.0%}", change < 0
        )
