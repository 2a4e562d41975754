"""A measured timeline of one token: every task on every thread, and the waits between them."""

import json
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from cflow.blocks.kinds import KINDS
from cflow.errors import check_choice, check_int, require
from cflow.host.files import PathLike, as_path, replacing
from cflow.measure.workload import EngineRunner, Workload
from cflow.plan.plan import Plan
from cflow.runtime.disk.read_queue import GUESS, HIT, MISS
from cflow.runtime.disk.reader import Read
from cflow.runtime.engine import Engine
from cflow.runtime.executor import Executor

READ, WAIT, DISK_STALL = "read", "wait", "disk stall"
_SHORTEST_WAIT_SECONDS = 5e-7  # a shorter gap is the interpreter finding its next shard


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of time that one thread spent on one thing."""

    thread: str
    node: str  # in the graph; for a wait, the node that was waited for
    kind: str  # the node's kind, or "read", "wait" or "disk stall"
    operator: str  # of a read: "read" on demand, a right "guess", a "wasted" one, or a cache "hit"
    start_seconds: float
    end_seconds: float
    continues: bool = False  # a guess is read in pieces, and this is not its first

    @property
    def seconds(self) -> float:
        return self.end_seconds - self.start_seconds


@dataclass(frozen=True)
class Timeline:
    """The measured spans of one token. Times count from its first task."""

    spans: tuple[Span, ...]
    seconds: float
    workers: int

    def share(self, kind: str) -> float:
        """How much of the workers' time went on spans of that kind."""
        check_choice("kind", kind, (*KINDS, READ, WAIT, DISK_STALL))
        spent = sum(span.seconds for span in self.spans if span.kind == kind)
        return spent / (self.workers * self.seconds)

    @cached_property
    def node_seconds(self) -> dict[str, float]:
        """For each node, the wall time during which at least one worker was computing it.

        A sum that is fused into the next block's norm has no task of its own, and is left out.
        """
        return _wall_seconds(s for s in self.spans if s.kind not in (READ, WAIT, DISK_STALL))

    @cached_property
    def read_seconds(self) -> dict[str, float]:
        """For each node that reads the disk, the wall time during which a read was under way."""
        return _wall_seconds(span for span in self.spans if span.kind == READ)

    def save_perfetto(self, path: PathLike) -> None:
        """Write Trace Event JSON, which ui.perfetto.dev and chrome://tracing open."""
        with replacing(as_path(path)) as partial:
            partial.write_text(json.dumps(self.trace_events()))

    def trace_events(self) -> dict[str, Any]:
        threads = {
            name: n for n, name in enumerate(dict.fromkeys(span.thread for span in self.spans), 1)
        }
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": name}}
            for name, number in threads.items()
        ]
        for span in self.spans:
            place = {"ph": "X", "pid": 1, "tid": threads[span.thread], "cat": span.kind}
            times = {"ts": 1e6 * span.start_seconds, "dur": 1e6 * span.seconds}
            label = {"name": f"{span.node} {span.operator}", "args": {"node": span.node}}
            events.append(place | times | label)
        return {"traceEvents": events, "displayTimeUnit": "ns"}

    def __repr__(self) -> str:
        return (
            f"One token took {1e3 * self.seconds:.3f} ms (measured). Workers waited for each other "
            f"{self.share(WAIT):.0%} of the time, and for the disk {self.share(DISK_STALL):.0%}."
        )


def timeline(engine: Engine, *, position: int = 16, tokens: int = 5) -> Timeline:
    """Decode a few `tokens` from `position` on, and return the one of median length."""
    require(isinstance(engine, Engine), f"timeline takes an Engine, not {type(engine).__name__}.")
    work = Workload(tokens, position)
    check_int("position + tokens", work.context, 1, engine.options.context, "the Engine's context")
    runner = EngineRunner(engine, work)
    runner()
    with engine.take_over() as executor:
        taken = [trace_token(executor, runner.ids[at], at) for at in range(position, work.context)]
    return sorted(taken, key=lambda one: one.seconds)[len(taken) // 2]


def trace_token(executor: Executor, token: int, position: int) -> Timeline:
    """Decode one token with tracing on."""
    executor.decoder.set_tracing(True)
    try:
        return _record(executor, token, position)
    finally:
        executor.decoder.set_tracing(False)
        if executor.reader:
            executor.reader.log = None


def _wall_seconds(spans: Iterable[Span]) -> dict[str, float]:
    """The length of the union of each node's spans: where they overlap, time counts once."""
    seconds: dict[str, float] = {}
    counted_until: dict[str, float] = {}
    for span in sorted(spans, key=lambda span: span.start_seconds):
        start = max(span.start_seconds, counted_until.get(span.node, -math.inf))
        counted_until[span.node] = end = max(span.end_seconds, start)
        seconds[span.node] = seconds.get(span.node, 0.0) + end - start
    return seconds


def _both_clocks(executor: Executor) -> tuple[int, float]:
    """The workers' clock and the readers' at one moment: the closest of a few tries."""
    tries = [(time.perf_counter(), executor.workers.ticks(), time.perf_counter()) for _ in range(5)]
    before, ticks, after = min(tries, key=lambda one: one[2] - one[0])
    return ticks, (before + after) / 2


class _Shard(NamedTuple):
    worker: int
    start_seconds: float
    end_seconds: float
    task: int


def _record(executor: Executor, token: int, position: int) -> Timeline:
    shards, reads = _traced_step(executor, token, position)
    plan = executor.decoder.plan
    spans = []
    for worker, start, end, index in shards:
        task = plan.tasks[index]
        kind = executor.graph[task.node].kind
        operator = "request" if task.fetch else task.operator
        operator = f"guess {operator}" if task.guess else operator
        spans.append(Span(f"worker {worker}", task.node, kind, operator, start, end))
    awaited, begun = [], set()
    for read in reads:
        reader, index, start, end, transfer = read
        outcome = transfer.outcome if transfer else HIT
        node, continues = plan.tasks[index].node, transfer is not None and transfer in begun
        spans.append(Span(f"reader {reader}", node, READ, outcome, start, end, continues))
        begun.add(transfer)
        if outcome in (MISS, GUESS):
            awaited.append(read)
    spans += _waits(plan, shards, awaited)
    seconds = max(shard.end_seconds for shard in shards)
    return Timeline(tuple(spans), seconds, executor.options.threads)


def _traced_step(executor: Executor, token: int, position: int) -> tuple[list[_Shard], list[Read]]:
    """Each thread's work in order, all in seconds from the first shard's start."""
    program = executor.decoder
    log: list[Read] = []
    if executor.reader:
        executor.reader.log = log
    first_ticks, first_seconds = _both_clocks(executor)
    executor.decode(token, position)
    last_ticks, last_seconds = _both_clocks(executor)
    rate = (last_ticks - first_ticks) / (last_seconds - first_seconds)
    origin_ticks = int(program.trace[:, 1].min())
    origin = first_seconds + (origin_ticks - first_ticks) / rate
    tasks = [index for index, task in enumerate(program.plan.tasks) for _ in range(task.shards)]
    shards = [
        _Shard(worker, (start - origin_ticks) / rate, (end - origin_ticks) / rate, task)
        for (worker, start, end), task in zip(program.trace.tolist(), tasks, strict=True)
    ]
    reads = [
        Read(reader, task, start - origin, end - origin, transfer)
        for reader, task, start, end, transfer in log.copy()  # a wrong guess may still be under way
    ]
    return sorted(shards), sorted(reads, key=lambda read: read[:3])


def _waits(plan: Plan, shards: list[_Shard], reads: list[Read]) -> Iterator[Span]:
    """The gaps between a worker's shards. A gap is the disk's for as long as a read that the next
    shard depends on is under way."""
    for before, after in pairwise(shards):
        idle_from, until = before.end_seconds, after.start_seconds
        if before.worker != after.worker or until - idle_from < _SHORTEST_WAIT_SECONDS:
            continue
        thread = f"worker {after.worker}"
        needed = [read for read in reads if plan.closures[after.task] >> read.task & 1]
        last = max(needed, key=lambda read: read.end_seconds, default=None)
        if last and last.end_seconds > idle_from:
            stalled = min(last.end_seconds, until)
            yield Span(
                thread, plan.tasks[last.task].node, DISK_STALL, DISK_STALL, idle_from, stalled
            )
            idle_from = stalled
        if until > idle_from:
            awaited = max(plan.tasks[after.task].waits, default=after.task)
            yield Span(thread, plan.tasks[awaited].node, WAIT, WAIT, idle_from, until)
