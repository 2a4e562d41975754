"""Which of the engine's timers measures a subject's speed, and what it found of the experts."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import cflow
from cflow.measure.compare import Run, turns_of
from cflow.measure.steps import CachedTimer, StepTimer, TextTimer
from cflow_lab.session.results import ExpertUse
from cflow_lab.session.subject import Subject

if TYPE_CHECKING:
    from cflow.weights.sources import Progress


_CACHED_TURN_SECONDS = 0.1  # longer than other turns, so that hits and misses average out


def timer_for(subject: Subject, engine: cflow.Engine, progress: Progress) -> StepTimer:
    """A timer that has taken its first steps, which wake the threads and fill the caches."""
    position, writer = subject.settings.position, subject.writer
    engine.executor.finish_copy(progress)  # a timer would wait for it too, but unseen
    if not subject.keeps_experts:
        plain = StepTimer(engine, position)
        plain.step()
        return plain
    progress(0, 1)
    if writer and subject.writes_itself:
        text = "stories" if writer.checkpoint else "mixed"
        timer: CachedTimer = TextTimer(engine, position, text)
    else:
        timer = CachedTimer(engine, position)
    timer.warm_up(progress)
    return timer


def turns_for(timer: StepTimer) -> Run:
    """The timer's turns. With an expert cache, slow tokens count as much as quick ones."""
    is_cached = isinstance(timer, CachedTimer)
    return partial(timer.speed, _CACHED_TURN_SECONDS) if is_cached else turns_of(timer)


def expert_use(timer: StepTimer) -> ExpertUse | None:
    if not isinstance(timer, CachedTimer):
        return None
    counts = timer.expert_counts
    guessed, wasted = (n / max(counts.needed, 1) for n in (counts.guessed, counts.wasted))
    cache_bytes = timer.engine.options.expert_cache_bytes
    return ExpertUse(counts.hit_rate, guessed, wasted, isinstance(timer, TextTimer), cache_bytes)
