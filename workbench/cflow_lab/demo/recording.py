"""Working out every point of a grid, with the questions that the first screen asks.

A computer's speed drifts, so each point takes short turns with the opening settings, as on the
first screen. It does so once in each of several rounds, which are minutes apart.
"""

from __future__ import annotations

import datetime
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from cflow.errors import check_int, require
from cflow.measure.compare import Block, Run, time_block
from cflow.measure.ratios import take_turns, typical
from cflow_lab.demo.grid import OPENING, Grid, Point
from cflow_lab.session import questions
from cflow_lab.session.jobs import Job
from cflow_lab.session.live.conversation import OpenChat, text
from cflow_lab.session.live.decoder import typical_token
from cflow_lab.session.live.timers import timer_for, turns_for
from cflow_lab.session.results import IN_TURNS, DecodingSpeed, Question, Results, Value
from cflow_lab.session.scores import Scores
from cflow_lab.session.shelf import Shelf
from cflow_lab.session.subject import Subject
from cflow_lab.session.verdict import Verdict, verdict_on

if TYPE_CHECKING:
    from cflow.measure.timeline import Timeline
    from cflow.weights.sources import Progress


_BLOCKS_A_ROUND = 2
_MOST_ROUNDS = 20
_SCORING_WORK = 8  # for the progress: scoring a point takes about as long as so many samples


@dataclass(frozen=True)
class Record:
    """All that is known of one point."""

    subject: Subject
    scores: Scores
    verdict: Verdict  # the opening settings take turns with a second engine of their own
    rounds: list[Block]  # the opening settings' speed and its own, in each round
    story: str


@dataclass(frozen=True)
class Recording:
    grid: Grid
    records: dict[Point, Record]
    cpu: str
    date: datetime.date


class _Round(NamedTuple):
    blocks: list[Block]
    trace: Timeline
    storage_mode: str


def record(grid: Grid, rounds: int, progress: Progress) -> Recording:
    """Time and score every point of the grid. This has models and results of its own, so it changes
    nothing in any workbench."""
    check_int("rounds", rounds, 1, _MOST_ROUNDS)
    total, finished = len(grid.points) * (1 + rounds + _SCORING_WORK), count(1)
    progress(0, total)

    def advance(work: int = 1) -> None:
        for _ in range(work):
            progress(next(finished), total)

    results, chat = Results(), OpenChat()
    subjects = _subjects(grid, results, advance)
    records = {}
    for point, samples in _timed_in_rounds(grid, subjects, rounds, advance).items():
        subject = subjects[point]
        writing = subjects[point._replace(tile=OPENING.tile)]  # no tile applies to its small model
        verdict = verdict_on([block for sample in samples for block in sample.blocks])
        assert verdict.comparison
        speed = verdict.comparison.b_tokens_per_second
        token = typical_token([sample.trace for sample in samples], speed)
        scores = Scores(
            subject.configuration,
            DecodingSpeed(speed, speed, IN_TURNS, samples[0].storage_mode, token),
            _answer(results, questions.misses, subject),
            _answer(results, questions.quality, writing),
        )
        by_round = [_mean_of(sample.blocks) for sample in samples]
        story = _answer(results, text, writing, chat)[0]
        records[point] = Record(subject, scores, verdict, by_round, story)
        advance(_SCORING_WORK)
    return Recording(grid, records, results.cpu, datetime.date.today())


def _subjects(grid: Grid, results: Results, advance: Callable[[], None]) -> dict[Point, Subject]:
    """The subject of each point. A setting that makes no model is refused here, before the long
    work."""
    shelf = Shelf()
    disk_speed = _answer(results, questions.balanced_disk_speed, shelf.subject(OPENING.settings(0)))
    subjects = {}
    for point in grid.points:
        subjects[point] = shelf.subject(point.settings(disk_speed))
        require(subjects[point].writer, f"No trained model can stand in for {point.name}.")
        advance()
    return subjects


def _timed_in_rounds(
    grid: Grid, subjects: dict[Point, Subject], rounds: int, advance: Callable[[], None]
) -> dict[Point, list[_Round]]:
    job = _own_job()

    opening_turns: dict[Point, Run] = {}

    def sample(point: Point) -> _Round:
        subject, opening_turn = subjects[point], opening_turns[point.opening]
        with subject.engine(job) as engine:
            timer = timer_for(subject, engine, job)
            turn = turns_for(timer)
            blocks = [time_block(opening_turn, turn, 0) for _ in range(_BLOCKS_A_ROUND)]
            taken = _Round(blocks, timer.trace(), engine.storage_mode)
        advance()
        return taken

    # Another tile or storage needs the weights laid out again, so those two change least often.
    order = sorted(subjects, key=lambda p: (grid.steps("tile").index(p.tile), p.storage, p.top_k))
    with ExitStack() as engines:
        for opening in dict.fromkeys(point.opening for point in order):
            engine = engines.enter_context(subjects[opening].engine(job))
            opening_turns[opening] = turns_for(timer_for(subjects[opening], engine, job))
        samples = take_turns([partial(sample, point) for point in order], rounds)
    return dict(zip(order, samples, strict=True))


def _mean_of(blocks: list[Block]) -> Block:
    opening, own = zip(*blocks, strict=True)
    return typical(opening), typical(own)


def _answer(
    results: Results, question: Question[Value], subject: Subject, *arguments: Hashable
) -> Value:
    """A question's answer for the subject. Points that agree in the settings on which an answer
    depends share it."""
    of = subject.configuration
    value = results.get(question, of, *arguments)
    if value is None:
        value = question.compute(subject, _own_job(), *arguments)
        results.put(question.key(of, *arguments), of, value)
    return value


def _own_job() -> Job:
    """A job that is never run. A question reports its progress to a job. Each is so short here that
    nobody listens."""
    return Job("Recording", lambda _: None)
