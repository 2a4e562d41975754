"""A measured timeline of one token: every task on every thread, and the waits between them."""

import json
import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from cflow.errors import check_int, require
from cflow.host.files import PathLike, as_path, replacing
from cflow.measure.workload import EngineRunner, Workload
from cflow.runtime.engine import Engine
from cflow.runtime.executor import Executor

WAIT, DISK_STALL = "wait", "disk stall"
_SHORTEST_WAIT_SECONDS = 5e-7  # a shorter gap is the interpreter finding its next shard


@dataclass(frozen=True)
class Span:
    thread: str
    node: str  # in the graph; for a wait, the node that was waited for
    kind: str  # the node's kind, or "read", "wait" or "disk stall"
    operator: str
    start_seconds: float
    end_seconds: float

    @property
    def seconds(self) -> float:
        return self.end_seconds - self.start_seconds


@dataclass(frozen=True)
class Timeline:
    """Measured. Times count from the token's first task."""

    spans: tuple[Span, ...]
    seconds: float
    workers: int

    def share(self, kind: str) -> float:
        """How much of the workers' time went on spans of that kind."""
        return sum(span.seconds for span in self.spans if span.kind == kind) / (
            self.workers * self.seconds
        )

    def save_perfetto(self, path: PathLike) -> None:
        """Write Trace Event JSON, which ui.perfetto.dev and chrome://tracing open."""
        with replacing(as_path(path)) as partial:
            partial.write_text(json.dumps(self._trace_events()))

    def _trace_events(self) -> dict[str, Any]:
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
            events.append(
                place
                | times
                | {"name": f"{span.node} {span.operator}", "args": {"node": span.node}}
            )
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
    executor = engine._executor
    check_int(
        "position + tokens", work.context, 1, executor.options.context, "the Engine's context"
    )
    runner = EngineRunner(engine, work)
    runner()
    executor.decoder.set_tracing(True)
    try:
        taken = [_record(executor, runner.ids[at], at) for at in range(position, work.context)]
    finally:
        executor.decoder.set_tracing(False)
        if executor.reader:
            executor.reader.log = None
    return sorted(taken, key=lambda one: one.seconds)[len(taken) // 2]


def _both_clocks(executor: Executor) -> tuple[int, float]:
    """The workers' clock and the readers' at one moment: the closest of a few tries."""
    tries = [(time.perf_counter(), executor.workers.ticks(), time.perf_counter()) for _ in range(5)]
    before, ticks, after = min(tries, key=lambda one: one[2] - one[0])
    return ticks, (before + after) / 2


def _record(executor: Executor, token: int, position: int) -> Timeline:
    reader, program = executor.reader, executor.decoder
    if reader:
        reader.log = []
    first_ticks, first_seconds = _both_clocks(executor)
    executor.decode(token, position)
    last_ticks, last_seconds = _both_clocks(executor)
    tasks = program.plan.tasks
    ticks = (last_ticks - first_ticks) / (last_seconds - first_seconds)
    origin = int(program.trace[:, 1].min())
    origin_seconds = first_seconds + (origin - first_ticks) / ticks
    indices = [index for index, task in enumerate(tasks) for _ in range(task.shards)]
    shards = sorted(
        (worker, (start - origin) / ticks, (end - origin) / ticks, index)
        for (worker, start, end), index in zip(program.trace.tolist(), indices, strict=True)
    )
    spans: list[Span] = []
    arrived: dict[int, float] = {}  # when each reading task had all its bytes
    for worker, start, end, index in shards:
        task = tasks[index]
        operator = "request" if task.fetch else task.operator
        spans.append(
            Span(
                f"worker {worker}", task.node, executor.graph[task.node].kind, operator, start, end
            )
        )
    for read in sorted(reader.log or (), key=lambda read: read.reader) if reader else ():
        start, end = read.start_seconds - origin_seconds, read.end_seconds - origin_seconds
        arrived[read.task] = max(end, arrived.get(read.task, 0.0))
        spans.append(
            Span(f"reader {read.reader}", tasks[read.task].node, "read", "read", start, end)
        )
    for (worker, _, idle_from, _), (same, until, _, index) in pairwise(shards):
        if worker != same or until - idle_from < _SHORTEST_WAIT_SECONDS:
            continue
        # The wait is the disk's for as long as a read that the next task depends on is under way.
        needed = [
            (end, read) for read, end in arrived.items() if program.plan.closures[index] >> read & 1
        ]
        last_read, read_task = max(needed, default=(0.0, 0))
        if last_read > idle_from:
            stalled = min(last_read, until)
            spans.append(
                Span(
                    f"worker {worker}",
                    tasks[read_task].node,
                    DISK_STALL,
                    DISK_STALL,
                    idle_from,
                    stalled,
                )
            )
            idle_from = stalled
        if until > idle_from:
            awaited = tasks[max(tasks[index].waits, default=index)].node
            spans.append(Span(f"worker {worker}", awaited, WAIT, WAIT, idle_from, until))
    return Timeline(tuple(spans), max(end for _, _, end, _ in shards), executor.options.threads)
