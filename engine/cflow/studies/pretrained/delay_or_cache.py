"""Is δe a better way to hide the disk than an expert cache with lookahead?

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
from cflow.measure.ratios import paired_ratio, take_turns
from cflow.measure.timer import decoding, time_tokens
from cflow.measure.windows import windows_to_score
from cflow.plan.plan import Arena, Plan
from cflow.runtime.disk.expert_cache import frame_bytes, frames_for, frames_in_use
from cflow.runtime.engine import Engine, options_for
from cflow.runtime.planner import make_plan
from cflow.runtime.probabilities import LogProbabilities, kl_divergence, log_softmax
from cflow.runtime.step_size import buffer_bytes
from cflow.studies.lab import Lab
from cflow.studies.pretrained.rules import TOLERABLE_KL, agreed, verdict_on_race
from cflow.studies.recorded import recorded
from cflow.studies.scorecard import FAILS, HOLDS, INCONCLUSIVE, Finding
from cflow.weights.model import Model
from cflow.weights.sources import Progress

Race = dict[str, Any]  # what `race` measured, as JSON
Step = tuple[int, int]  # a token, and its position
_CONTEXT, _WARM_UP_TURNS, _CHECKED_TOKENS = 128, 3, 16
# A tiny model has so little to read that only a slow disk keeps it waiting as a real one waits.
_TINY_GB_PER_SECOND = 0.1
_OUTCOMES = {
    HOLDS: "the delay wins",
    FAILS: "the delay loses",
    INCONCLUSIVE: "neither clearly wins",
}


def delay_beats_a_cache(lab: Lab) -> Finding:
    rounds, turn_tokens = (8, 8) if lab.quick else (16, 32)
    here = race(
        load("standard"),
        "stories",
        _TINY_GB_PER_SECOND,
        rounds=rounds,
        turn_tokens=turn_tokens,
        progress=lab.progress,
    )
    return finding_of(here, recorded("delay_or_cache"))


def finding_of(here: Race, real: Race) -> Finding:
    return Finding(
        f"On Granite {_OUTCOMES[verdict_of(real)]}, and on a small shipped model "
        f"{_OUTCOMES[verdict_of(here)]}. {_summary(real, 'Granite (recorded)')} "
        f"{_summary(here, 'The shipped model')}",
        "There are two ways to avoid waiting for experts on a disk. The delay, δe = 1, uses their "
        "results a layer late, which changes the predictions. Lookahead guesses the next layer's "
        "experts and reads them early. Both decode the same text in turns, and get the same RAM "
        "for experts: first just enough to work, then enough to cache half of the experts. The "
        "delay wins if it is faster both times, and its KL divergence from the original model is "
        f"at most {TOLERABLE_KL}. It loses if a gain of 5% is ruled out both times, or if the KL "
        "is above that. The verdict needs both models to agree. Neither was trained with the "
        f"delay. The shipped model is measured on {here['cpu']}, by {here['storage_mode']}; "
        f"{real['model']} was recorded on {real['cpu']}, by {real['storage_mode']}.",
        agreed([verdict_of(here), verdict_of(real)]),
    )


def verdict_of(run: Race) -> str:
    return verdict_on_race(
        [Ratio(**size["gain"]) for size in run["sizes"]], Estimate(*run["delay_kl"])
    )


def _summary(run: Race, name: str) -> str:
    speeds = ", and ".join(
        f"{Ratio(**size['gain'])} with {size_text(size['memory_bytes'])}" for size in run["sizes"]
    )
    return (
        f"{name}: the delay's speed over lookahead's is {speeds} of RAM for experts. Its KL is "
        f"{Estimate(*run['delay_kl'])}, and lookahead's is {run['rival_kl']:.3g}. With no "
        f"cache, as in the paper, the delay has {Ratio(**run['bare_gain'])} the speed of lookahead "
        "with the larger cache."
    )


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
    steps = _steps(model, text, (_WARM_UP_TURNS + rounds) * turn_tokens)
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
        runners = [_runner(engine, steps, turn_tokens, progress) for engine in engines]
        take_turns(runners, _WARM_UP_TURNS)
        *speeds, bare = take_turns(runners, rounds)
        held = [held_bytes(engine.executor.decoder.plan) for engine in engines]
        rival_kl = _kl_from_ram(engines[3], steps[:_CHECKED_TOKENS])
        storage_mode, threads = engines[0].storage_mode, engines[0].options.threads
    require(held[0] == held[1] and held[2] == held[3], f"The sides' memory differs: {held[:4]}.")
    loss = divergence(
        delayed, model, text, context=_CONTEXT, max_tokens=max(len(steps), 512), progress=progress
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
                "delay_tokens_per_second": statistics.geometric_mean(delay),
                "rival_tokens_per_second": statistics.geometric_mean(rival),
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


def _steps(model: Model, text: str, count: int) -> list[Step]:
    windows = windows_to_score(model, text, _CONTEXT, count)
    steps = [(token, at) for ids in windows for at, token in enumerate(ids[:-1])]
    require(len(steps) == count, f"The race needs {count:,} tokens, and the text is shorter.")
    return steps


def _runner(
    engine: Engine, steps: Sequence[Step], turn_tokens: int, progress: Progress | None
) -> Callable[[], float]:
    """Each turn goes on where the last one stopped, so no cache sees the same passage twice."""
    starts = iter(range(0, len(steps), turn_tokens))

    def turn() -> float:
        start = next(starts)
        if progress:
            progress(start, len(steps))
        with engine.take_over() as executor:
            passage = steps[start : start + turn_tokens]
            return time_tokens(decoding(executor, passage)).tokens_per_second

    return turn


def _kl_from_ram(engine: Engine, steps: Sequence[Step]) -> float:
    """A cache and lookahead should change no logit. That is measured, and not assumed."""
    with Engine(engine.model, context=_CONTEXT) as in_ram:
        p, q = (_log_probabilities(one, steps) for one in (in_ram, engine))
    return statistics.fmean(map(kl_divergence, p, q))


def _log_probabilities(engine: Engine, steps: Sequence[Step]) -> list[LogProbabilities]:
    with engine.take_over() as executor:
        return [log_softmax(executor.decode(*step)) for step in steps]
