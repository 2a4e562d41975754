"""Claim 21: is δe a better way to hide the disk than an expert cache with lookahead?

Both sides get the same RAM for experts, and that counts read buffers as well as the cache. δe by
itself can use only a few buffers, so the race is run at two sizes: the least memory in which both
sides work, and half of the experts. δe gets a cache too, or it would leave most of that idle.
"""

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from cflow.errors import require
from cflow.formats.loading import load
from cflow.host.machine import machine
from cflow.host.units import size_text
from cflow.measure.divergence import divergence
from cflow.measure.estimate import Estimate, Ratio
from cflow.measure.ratios import paired_ratio, take_turns, typical
from cflow.measure.timer import PlacedToken, decode_speed, placed_tokens
from cflow.measure.windows import windows_to_score
from cflow.plan.plan import Arena, Plan
from cflow.plan.planner import make_plan
from cflow.runtime.disk.expert_cache import frame_bytes, frames_for, frames_in_use
from cflow.runtime.engine import Engine
from cflow.runtime.options import options_for
from cflow.runtime.probabilities import LogProbabilities, kl_divergence, log_softmax
from cflow.runtime.step_size import buffer_bytes
from cflow.studies.lab import Lab
from cflow.studies.recorded import recorded
from cflow.studies.rules import TOLERABLE_KL, agreed, verdict, verdict_on_ratio
from cflow.studies.scorecard import (
    FAILS,
    HOLDS,
    INCONCLUSIVE,
    MEASURED,
    RECORDED,
    Claim,
    Figure,
    figure,
)
from cflow.weights.model import Model
from cflow.weights.sources import Progress

DELAY_WINS = Claim(
    21,
    "Adding an expert delay beats reading the likely experts early",
    "not tested: its control neither caches experts nor reads them early",
)

Race = dict[str, Any]  # what `race` measured, as JSON
_CONTEXT, _WARM_UP_TURNS, _CHECKED_TOKENS = 128, 3, 16
# A tiny model has so little to read that only a slow disk keeps it waiting as a real one waits.
_TINY_GB_PER_SECOND = 0.1
_OUTCOMES = {
    HOLDS: "the delay wins",
    FAILS: "the delay loses",
    INCONCLUSIVE: "neither clearly wins",
}


def delay_beats_a_cache(lab: Lab) -> Claim:
    rounds, turn_tokens = (8, 8) if lab.quick else (16, 32)
    here = race(
        load("standard"),
        "stories",
        _TINY_GB_PER_SECOND,
        rounds=rounds,
        turn_tokens=turn_tokens,
        progress=lab.progress,
    )
    return judge_races(here, recorded("delay_or_cache"))


def judge_races(here: Race, real: Race) -> Claim:
    """Claim 21, judged on the race of a shipped model and on the recorded race of a real one."""
    on_real, on_shipped = verdict_of(real), verdict_of(here)
    real_judged, real_others = _figures(real, "Granite", RECORDED)
    judged, others = _figures(here, "Shipped model", MEASURED)
    return DELAY_WINS.tested(
        agreed([on_real, on_shipped]),
        judged=real_judged + judged,
        others=real_others + others,
        method="There are two ways to avoid waiting for experts on a disk. The delay, δe = 1, uses "
        "their results a layer late, which changes the predictions. Lookahead guesses the next "
        "layer's experts and reads them early. Both decode the same text in turns, and get the "
        "same RAM for experts: first just enough to work, then enough to cache half of the "
        "experts. A speed is the delay's over lookahead's. The delay wins if it is faster both "
        f"times, and its KL divergence from the original model is at most {TOLERABLE_KL}. It loses "
        "if a gain of 5% is ruled out both times, or if the KL is above that. The verdict needs "
        f"both models to agree: on Granite {_OUTCOMES[on_real]}, and on a small shipped model "
        f"{_OUTCOMES[on_shipped]}. Neither was trained with the delay. The last speed of each is "
        "that of the delay with no cache, as in the paper, over lookahead with the larger cache. "
        f"The shipped model is measured on {here['cpu']}, by {here['storage_mode']}; "
        f"{real['model']} was recorded on {real['cpu']}, by {real['storage_mode']}.",
    )


def verdict_of(run: Race) -> str:
    return verdict_on_race(
        [Ratio(**size["gain"]) for size in run["sizes"]], Estimate(*run["delay_kl"])
    )


def verdict_on_race(gains: Sequence[Ratio], loss: Estimate) -> str:
    """The verdict on one model. `gains` are the delay's speeds over lookahead's, one for each size
    of memory. The delay has to be faster at all of them, and to leave a model worth running."""
    speed = agreed([verdict_on_ratio(gain) for gain in gains])
    return verdict(
        holds=speed == HOLDS and loss.high <= TOLERABLE_KL,
        fails=speed == FAILS or loss.low > TOLERABLE_KL,
    )


def _figures(run: Race, model: str, basis: str) -> tuple[list[Figure], list[Figure]]:
    """The figures of one race that are judged, and the others."""

    def of_model(name: str, amount: float | Estimate, unit: str = "×") -> Figure:
        return figure(f"{model}, {name}", amount, unit, basis)

    speeds = [
        of_model(f"speed with {size_text(size['memory_bytes'])}", Ratio(**size["gain"]))
        for size in run["sizes"]
    ]
    others = [
        of_model("KL of lookahead", run["rival_kl"], "nats"),
        of_model("speed with no cache", Ratio(**run["bare_gain"])),
    ]
    return [of_model("KL of the delay", Estimate(*run["delay_kl"]), "nats"), *speeds], others


def race(
    model: Model,
    text: str,
    gb_per_second: float,
    *,
    rounds: int,
    turn_tokens: int,
    progress: Progress | None = None,
) -> Race:
    """Time δe = 1 against lookahead = 1, and measure what each does to the predictions."""
    delayed = model.replace(expert_delay=1)
    tokens = _tokens_of(model, text, (_WARM_UP_TURNS + rounds) * turn_tokens)
    options: dict[str, Any] = {
        "storage": "disk",
        "disk_gb_per_second": gb_per_second,
        "context": _CONTEXT,
    }
    sides = [(delayed, options), (model, options | {"lookahead": 1})]
    # A cache of at least this size takes every read, so the plan's own buffers are never touched.
    least = max(frames_in_use(_plan(*side)) for side in sides) * frame_bytes(model.layout())
    budgets = [least, max(least, model.layout().bank_bytes // 2)]
    with ExitStack() as stack:
        engines = [
            stack.enter_context(Engine(one, expert_cache_bytes=budget, **given))
            for budget in budgets
            for one, given in sides
        ]
        engines.append(stack.enter_context(Engine(delayed, **options)))
        runners = [_runner(engine, tokens, turn_tokens, progress) for engine in engines]
        take_turns(runners, _WARM_UP_TURNS)
        *speeds, bare = take_turns(runners, rounds)
        held = [held_bytes(engine.executor.decoder.plan) for engine in engines]
        rival_kl = _kl_from_ram(engines[3], tokens[:_CHECKED_TOKENS])
        storage_mode, threads = engines[0].storage_mode, engines[0].options.threads
    require(held[0] == held[1] and held[2] == held[3], f"The sides' memory differs: {held[:4]}.")
    loss = divergence(
        delayed, model, text, context=_CONTEXT, max_tokens=max(len(tokens), 512), progress=progress
    )
    return {
        "model": model.spec.name,
        "quant": model.quant,
        "cpu": machine().name,
        "threads": threads,
        "storage_mode": storage_mode,
        "text": text,
        "timed_tokens": rounds * turn_tokens,
        "sizes": [
            {
                "memory_bytes": size_bytes,
                "delay_tokens_per_second": typical(delay),
                "rival_tokens_per_second": typical(rival),
                "gain": dataclasses.asdict(paired_ratio(delay, rival)),
            }
            for size_bytes, delay, rival in zip(held[:4:2], speeds[::2], speeds[1::2], strict=True)
        ],
        "bare_gain": dataclasses.asdict(paired_ratio(bare, speeds[3])),
        "delay_kl": [loss.kl, loss.low, loss.high],
        "rival_kl": rival_kl,
    }


def held_bytes(plan: Plan) -> int:
    """The RAM that holds experts while an engine decodes: its read buffers and its cache."""
    frames = frames_for(plan)
    return buffer_bytes(plan, frames) - plan.sizes[Arena.STATE] + frames * frame_bytes(plan.layout)


def _plan(model: Model, options: dict[str, Any]) -> Plan:
    resolved = options_for(model, **options)
    return make_plan(model.spec.graph, model.layout(resolved.tile), resolved)


def _tokens_of(model: Model, text: str, count: int) -> list[PlacedToken]:
    tokens = placed_tokens(windows_to_score(model, text, _CONTEXT, count))
    require(len(tokens) == count, f"The race needs {count:,} tokens, and the text is shorter.")
    return tokens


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


def _kl_from_ram(engine: Engine, tokens: Sequence[PlacedToken]) -> float:
    """The KL divergence of an engine from the same model in RAM.

    A cache and lookahead should change no logit. That is measured, and not assumed.
    """
    with Engine(engine.model, storage="ram", context=_CONTEXT) as in_ram:
        p, q = (_log_probabilities(one, tokens) for one in (in_ram, engine))
    return statistics.fmean(map(kl_divergence, p, q))


def _log_probabilities(engine: Engine, tokens: Sequence[PlacedToken]) -> list[LogProbabilities]:
    with engine.take_over() as executor:
        return [log_softmax(executor.decode(token, at)) for token, at in tokens]
