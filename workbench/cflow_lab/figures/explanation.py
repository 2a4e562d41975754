"""One sentence on what the last move of a knob did, and why, worked out from the numbers.

A token's time is its computing plus its waiting for the disk. The sentence finds which of the two
changed more, and then looks for a cause among the bytes, the misses and the settings. Where the
numbers show no cause, it says so.
"""

import math

from cflow.host.units import size_text
from cflow_lab.figures.headline import SPEED_NOISE
from cflow_lab.figures.node import time_text
from cflow_lab.state.results import Speed
from cflow_lab.state.scores import Scores
from cflow_lab.state.subject import Configuration

_WIRING = {"dense_delay", "expert_delay", "routing"}
_TILES = {"tile_rows", "tile_columns", "row_major"}
_MOST_CHANGES = 3
_CLEAR = 1.05  # bytes or misses that differ by less explain nothing


def explanation(now: Scores, before: Scores | None) -> str:
    if before is None:
        return _first(now)
    changed = now.configuration.changed_since(before.configuration)
    what = now.configuration.changes(before.configuration, arrows=True)
    if len(changed) > _MOST_CHANGES or not changed:
        what = "The new settings"
    if not what.startswith("δ"):
        what = what[0].upper() + what[1:]
    if not now.speed or not before.speed:
        return f"{what}: {_without_speed(now, before)}."
    ratio = now.speed.tokens_per_second / before.speed.tokens_per_second
    if 1 / SPEED_NOISE < ratio < SPEED_NOISE:
        return f"{what} left the speed about the same: {_why_the_same(now, before, set(changed))}."
    effect = f"{ratio:,.2f}× as fast" if ratio > 1 else f"{1 / ratio:,.2f}× as slow"
    if why := _why_different(now, before, set(changed)):
        return f"{what} made it {effect}: {why}."
    return (
        f"{what} measured {effect}, but neither bytes, misses nor waiting explain that. It may be "
        "noise, which Compare in the Results tab would settle."
    )


def _first(now: Scores) -> str:
    reads = f"Each token reads {_bytes(now.configuration)}"
    if not now.speed:
        return f"{reads}. Move a knob to see what changes."
    if not now.configuration.disk_bytes:
        return f"{reads}, and takes {time_text(now.speed.compute_seconds)}. Move a knob."
    return (
        f"{reads}. It computes for {time_text(now.speed.compute_seconds)} and waits "
        f"{time_text(now.speed.disk_wait_seconds)} for the disk. Can a knob shorten the wait?"
    )


def _bytes(c: Configuration) -> str:
    return f"{size_text(c.weight_bytes)} of weights and {size_text(c.kv_cache_bytes)} of KV cache"


def _without_speed(now: Scores, before: Scores) -> str:
    a, b = before.configuration, now.configuration
    facts = [_bytes_change(a, b) or _path_change(a, b), _misses_change(now, before)]
    return ", and ".join(filter(None, facts)) or f"a token still reads {_bytes(b)}"


def _why_different(now: Scores, before: Scores, changed: set[str]) -> str:
    assert now.speed and before.speed
    more_waiting = now.speed.disk_wait_seconds - before.speed.disk_wait_seconds
    more_computing = now.speed.compute_seconds - before.speed.compute_seconds
    if abs(more_waiting) > abs(more_computing):
        waiting = _went("the wait for the disk", before.speed, now.speed, "disk_wait_seconds")
        cause = _cause_of_waiting(now, before, changed, fell=more_waiting < 0)
        return f"{cause}, so {waiting}" if cause else waiting
    cause = _cause_of_computing(now, before, changed, fell=more_computing < 0)
    return cause and f"{cause}, so {_went('computing', before.speed, now.speed, 'compute_seconds')}"


def _cause_of_waiting(now: Scores, before: Scores, changed: set[str], *, fell: bool) -> str:
    a, b = before.configuration, now.configuration
    if not b.disk_bytes:
        return "the experts are now in RAM"
    if not a.disk_bytes:
        return "the experts now come from disk"
    if a.disk_bytes != b.disk_bytes and (b.disk_bytes < a.disk_bytes) == fell:
        return f"a token reads {size_text(b.disk_bytes)} from disk, not {size_text(a.disk_bytes)}"
    if changed and changed <= _WIRING:
        blocks = "the next dense FFN" if changed == {"dense_delay"} else "later blocks"
        if fell:
            return f"{blocks} can now be computed while experts are being read"
        return "less can be computed while experts are being read"
    return ""


def _cause_of_computing(now: Scores, before: Scores, changed: set[str], *, fell: bool) -> str:
    a, b = before.configuration, now.configuration
    if (_total(b) < _total(a)) == fell and (sizes := _bytes_change(a, b)):
        return sizes
    if "activations" in changed and (b.values["activations"] == "int8") == fell:
        return (
            f"{b.values['activations']} activations take {'fewer' if fell else 'more'} instructions"
        )
    if changed & _TILES:
        return _cause_in_tiles(now, before, fell=fell)
    if "threads" in changed:
        return f"the work is shared by {_threads(b)}, not {a.values['threads']}"
    if "schedule" in changed:
        return "the threads wait for each other in another way"
    shorter = b.path_bytes < a.path_bytes
    return _path_change(a, b) if b.values["threads"] > 1 and shorter == fell else ""


def _cause_in_tiles(now: Scores, before: Scores, *, fell: bool) -> str:
    a, b = before.configuration.values, now.configuration.values
    causes = []
    if a["row_major"] != b["row_major"]:
        if a["row_major"] == fell:
            causes.append(f"rows are {'now' if fell else 'no longer'} multiplied eight at a time")
    else:
        growth = b["tile_rows"] * b["tile_columns"] / (a["tile_rows"] * a["tile_columns"])
        if growth != 1 and (growth > 1) == fell:
            count = f"1/{growth:.3g} as many" if fell else f"{1 / growth:.3g}× as many"
            causes.append(f"there are {count} tiles, each with a cost to start")
    if now.misses and before.misses and (now.misses.l1 < before.misses.l1) == fell:
        causes.append(_misses_change(now, before))
    return ", and ".join(filter(None, causes))


def _why_the_same(now: Scores, before: Scores, changed: set[str]) -> str:
    assert now.speed
    a, b = before.configuration, now.configuration
    if changed and changed <= _WIRING:
        if not b.disk_bytes and b.values["threads"] == 1:
            return "a delay lets blocks run side by side, but one thread has no disk to wait for"
        if not b.disk_bytes:
            return f"a delay lets blocks run side by side, but one block keeps {_threads(b)} busy"
        wait = time_text(now.speed.disk_wait_seconds)
        if now.speed.disk_wait_share < 0.25:
            return f"only {wait} of waiting for the disk is left to hide"
        return f"a token still waits {wait} for its {size_text(b.disk_bytes)} from the disk"
    if misses := _misses_change(now, before) if changed <= _TILES else "":
        return f"{misses}, but the same {size_text(b.weight_bytes)} still has to be read"
    if sizes := _bytes_change(a, b):
        return f"{sizes}, which is too small a change to stand out"
    return f"a token still reads about {size_text(_total(b))}"


def _total(c: Configuration) -> int:
    return c.weight_bytes + c.kv_cache_bytes


def _differs(a: float, b: float) -> bool:
    return abs(math.log(max(a, 1) / max(b, 1))) > math.log(_CLEAR)


def _bytes_change(a: Configuration, b: Configuration) -> str:
    if not _differs(_total(a), _total(b)):
        return ""
    what, x, y = "weights", a.weight_bytes, b.weight_bytes
    if abs(b.kv_cache_bytes - a.kv_cache_bytes) > abs(y - x):
        what, x, y = "KV cache", a.kv_cache_bytes, b.kv_cache_bytes
    return f"a token reads {size_text(y)} of {what}, not {size_text(x)}"


def _path_change(a: Configuration, b: Configuration) -> str:
    if a.path_bytes == b.path_bytes:
        return ""
    return f"the critical path went from {size_text(a.path_bytes)} to {size_text(b.path_bytes)}"


def _misses_change(now: Scores, before: Scores) -> str:
    if not now.misses or not before.misses or not _differs(now.misses.l1, before.misses.l1):
        return ""
    change = now.misses.l1 / max(before.misses.l1, 1) - 1
    return f"L1 misses {'rose' if change > 0 else 'fell'} by {abs(change):.0%}"


def _went(what: str, before: Speed, now: Speed, part: str) -> str:
    a, b = getattr(before, part), getattr(now, part)
    return f"{what} {'rose' if b > a else 'fell'} from {time_text(a)} to {time_text(b)}"


def _threads(c: Configuration) -> str:
    return "1 thread" if c.values["threads"] == 1 else f"{c.values['threads']} threads"
