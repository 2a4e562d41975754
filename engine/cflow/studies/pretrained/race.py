"""A race between the ways to hide the disk, with what each of them costs in quality.

Every entrant gets the same RAM for experts, which is half of the original model's, and decodes the
same text from the same emulated disk. The first has only that cache. Each of the others adds one
knob to it, so its gain over the first is that knob's.

Engines that take turns all hold their caches at once. So the settings run in *heats* of a few, each
beside the first entrant, and then each knob's best setting runs in a *final*. The final is a new
measurement, so a setting that won its heat by luck has no advantage in it.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from cflow.errors import require
from cflow.host.machine import machine
from cflow.measure.divergence import Divergence, divergences, side_by_side
from cflow.measure.estimate import Estimate
from cflow.measure.ratios import paired_ratio, take_turns, typical
from cflow.measure.timer import PlacedToken, decode_speed, placed_tokens
from cflow.measure.windows import windows_to_score
from cflow.runtime.engine import Engine
from cflow.studies.rules import TOLERABLE_KL
from cflow.text.corpus import documents_of
from cflow.weights.model import Model
from cflow.weights.sources import Progress

Race = dict[str, Any]  # what `race` measured, as JSON
Result = dict[str, Any]  # one entrant's, in a race
Bias = float | list[float]  # for all layers, or for each
DELAY = "δe"
_HEAT = 5  # entrants beside the first. The final has as many
_SCORED_TOKENS, _CHECKED_TOKENS, _WARM_UP_TURNS = 512, 16, 4


class Entrant(NamedTuple):
    """One setting of one knob."""

    knob: str
    label: str
    model: Model
    lookahead: int = 0


def entrants_for(model: Model, biases: Sequence[Bias], quants: Sequence[str]) -> list[Entrant]:
    """The cache alone, and a few settings of each knob. `quants` are formats for the experts."""
    top_k = model.spec.top_k
    assert isinstance(top_k, int)
    entrants = [Entrant("cache", "the cache alone", model)]
    entrants.append(Entrant("lookahead", "lookahead", model, lookahead=1))
    for on_time in sorted({0, top_k // 2, 3 * top_k // 4}):
        label = f"δe = 1 with {on_time} on time" if on_time else "δe = 1"
        delayed = model.replace(expert_delay=1, on_time_experts=on_time)
        entrants.append(Entrant(DELAY, label, delayed))
    for fewer in sorted({top_k * eighths // 8 for eighths in (4, 6, 7)} - {0}):
        entrants.append(Entrant("top-k", f"top-{fewer}", model.replace(top_k=fewer)))
    for bias in biases:
        label = "a bias for each layer" if isinstance(bias, list) else f"a bias of {bias:g}"
        entrants.append(Entrant("bias", label, model.replace(cache_bias=bias)))
    for quant in quants:
        smaller = model.replace(expert_quant=quant)
        entrants.append(Entrant("expert_quant", f"experts in {quant}", smaller))
    return entrants


def race(
    entrants: Sequence[Entrant],
    text: str,
    gb_per_second: float,
    *,
    rounds: int,
    turn_tokens: int,
    progress: Progress | None = None,
) -> Race:
    """Time the entrants in turns, and measure the KL divergence of each from the first.

    They read the second half of the text's documents, which leaves the first half for tuning. Those
    are joined, since a bias forgets which experts are cached at the start of each sequence.
    """
    model, documents = entrants[0].model, list(documents_of(text))
    passage = ["\n\n".join(documents[len(documents) // 2 :])]
    context, count = model.spec.context_within(_SCORED_TOKENS), turn_tokens * rounds
    all_tokens = count + turn_tokens * _WARM_UP_TURNS
    tokens = placed_tokens(windows_to_score(model, passage, context, all_tokens))
    require(len(tokens) == all_tokens, f"The race needs {all_tokens:,} tokens. Give a longer text.")
    cache_bytes = model.layout().bank_bytes // 2
    options: dict[str, Any] = {"storage": "disk", "expert_cache_bytes": cache_bytes}
    options |= {"disk_gb_per_second": gb_per_second, "context": context}

    def timed(field: Sequence[Entrant]) -> list[_Timing]:
        return _timings(field, options, tokens, turn_tokens, progress)

    results: dict[str, Result] = {
        one.label: {"knob": one.knob, "label": one.label, "kl": _as_list(loss.estimate)}
        for one, loss in zip(entrants, _losses(entrants, passage, options, progress), strict=True)
    }
    for start in range(1, len(entrants), _HEAT):
        heat = [entrants[0], *entrants[start : start + _HEAT]]
        timings = timed(heat)
        for one, timing in zip(heat, timings, strict=True):
            results[one.label] |= {
                "tokens_per_second": typical(timing.speeds),
                "gain": _as_list(paired_ratio(timing.speeds, timings[0].speeds)),
                "hit_rate": timing.hit_rate,
                "disk_bytes_per_token": timing.disk_bytes / count,
            }
    delay, *rivals = finalists(list(results.values()))
    by_label = {one.label: one for one in entrants}
    delayed, *others = timed([by_label[label] for label in (delay, *rivals)])
    gains = [_as_list(paired_ratio(delayed.speeds, other.speeds)) for other in others]
    return {
        "model": model.spec.name,
        "quant": model.quant,
        "cpu": machine().name,
        "threads": delayed.threads,
        "storage_mode": delayed.storage_mode,
        "text": text,
        "timed_tokens": count,
        "memory_bytes": cache_bytes,
        "entrants": list(results.values()),
        "final": {"delay": delay, "gains": dict(zip(rivals, gains, strict=True))},
    }


def finalists(results: Sequence[Result]) -> list[str]:
    """The label of the delay's best setting, and then each rival's. A rival's KL must surely be
    tolerable, while the delay's only has to have a chance of that, which the verdict looks at."""
    by_speed = sorted(results, key=lambda one: one["gain"])
    delays = [one for one in by_speed if one["knob"] == DELAY]
    possible = [one for one in delays if Estimate(*one["kl"]).low <= TOLERABLE_KL]
    delay = possible[-1] if possible else min(delays, key=lambda one: one["kl"])
    rivals = {  # a faster setting replaces a slower one
        one["knob"]: one["label"]
        for one in by_speed
        if one["knob"] != DELAY and Estimate(*one["kl"]).high <= TOLERABLE_KL
    }
    return [delay["label"], *rivals.values()]


class _Timing(NamedTuple):
    """One engine's part in a heat or in the final, after its warm-up."""

    speeds: list[float]  # in tokens a second, round by round
    hit_rate: float
    disk_bytes: int
    threads: int
    storage_mode: str


def _timings(
    field: Sequence[Entrant],
    options: dict[str, Any],
    tokens: Sequence[PlacedToken],
    turn_tokens: int,
    progress: Progress | None,
) -> list[_Timing]:
    with ExitStack() as stack:
        engines = [
            stack.enter_context(Engine(one.model, lookahead=one.lookahead, **options))
            for one in field
        ]
        runners = [_runner(engine, tokens, turn_tokens, progress) for engine in engines]
        take_turns(runners, _WARM_UP_TURNS)
        before = [(engine.expert_counts, engine.disk_bytes) for engine in engines]
        speeds = take_turns(runners, len(tokens) // turn_tokens - _WARM_UP_TURNS)
        return [
            _Timing(
                own,
                (engine.expert_counts - counts).hit_rate,
                engine.disk_bytes - size_bytes,
                engine.threads,
                engine.storage_mode,
            )
            for engine, own, (counts, size_bytes) in zip(engines, speeds, before, strict=True)
        ]


def _as_list(estimate: Estimate) -> list[float]:
    return [estimate.value, estimate.low, estimate.high]


def _runner(
    engine: Engine, tokens: Sequence[PlacedToken], turn_tokens: int, progress: Progress | None
) -> Callable[[], float]:
    """A function that times one turn of an engine, in tokens a second.

    Each turn goes on where the last one stopped, so no cache sees the same passage twice.
    """
    starts = iter(range(0, len(tokens), turn_tokens))

    def turn() -> float:
        start = next(starts)
        if progress:
            progress(start, len(tokens))
        return decode_speed(engine, tokens[start : start + turn_tokens])

    return turn


def _losses(
    entrants: Sequence[Entrant], text: list[str], options: dict[str, Any], progress: Progress | None
) -> list[Divergence]:
    """Each entrant's divergence from the original model in RAM.

    The cache and lookahead should change no logit. That is measured too, on a few tokens.
    """
    model, context = entrants[0].model, options["context"]
    changed = [one.model for one in entrants if one.model is not model]
    scoring = {"context": context, "max_tokens": _SCORED_TOKENS}
    scored = iter(divergences(changed, model, text, progress=progress, **scoring))
    few = windows_to_score(model, text, context, _CHECKED_TOKENS)
    return [
        side_by_side(model, options | {"lookahead": one.lookahead}, model, {}, few)
        if one.model is model
        else next(scored)
        for one in entrants
    ]
