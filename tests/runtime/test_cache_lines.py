"""What the interpreter does to cache lines that workers share, counted for more cores than any
test machine has. Its search for work runs here as plain Python, on a real program's tables."""

import ctypes
import random
from collections import Counter

import pytest

import cflow
from cflow.analysis.dry_run import decode_plan
from cflow.host.memory import allocate
from cflow.runtime import interpreter
from cflow.runtime.interpreter import ProgramHeader
from cflow.runtime.program import Program

LINE_BYTES = 128  # the longest that any supported processor has


def longs(address):
    return ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))


class Model:
    """Workers that claim and finish shards in whatever order a test says, and run no kernel."""

    def __init__(self, monkeypatch, threads, schedule="dataflow"):
        spec = cflow.preset("arch2_4_combined", size="paper", layers=3)
        options = {"threads": threads, "schedule": schedule}
        plan = decode_plan(cflow.random_model(spec), cflow.machine(), 0, options)
        self.program = Program(plan, allocate(1), allocate(1))
        self.header = ProgramHeader(*self.program.header.tolist())
        self.tasks, self.epoch, self.loads = plan.tasks, 1, []
        monkeypatch.setattr(interpreter, "longs", longs)
        monkeypatch.setattr(interpreter, "read", lambda k, at: k(*longs(at)[: len(k._fields)]))
        monkeypatch.setattr(interpreter, "atomic_load", self._load)
        monkeypatch.setattr(interpreter, "compare_and_swap", self._swap)

    def _load(self, address):
        self.loads.append(address)
        return longs(address)[0]

    def _swap(self, address, expected, value):
        assert longs(address)[0] == expected
        longs(address)[0] = value
        return True

    def oldest(self):
        counts = zip(self.tasks, self.program.counters, strict=True)
        return next(
            (n for n, (t, count) in enumerate(counts) if count < self.epoch * t.shards), None
        )

    def poll(self, worker, *, may_steal=True):
        """(task, shard), or None."""
        self.loads = []
        found = interpreter._find_work(self.header, self.oldest(), worker, self.epoch, may_steal)
        return found if found[1] >= 0 else None

    def others_lines_read(self, worker):
        """The lines of other workers' claims that the latest poll read."""
        claims, stride = self.header.claims, self.header.worker_bytes
        others = set(range(len(self.program.claims))) - {worker}
        return len({at // LINE_BYTES for at in self.loads if (at - claims) // stride in others})

    def skip_to(self, operator):
        """Let worker 0 do all that comes before the first such task."""
        while self.tasks[self.oldest()].operator != operator:
            index, _ = self.poll(0)
            self.program.counters[index] += 1
        return self.oldest()


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_no_two_tasks_or_workers_count_on_one_line(monkeypatch, threads):
    model = Model(monkeypatch, threads)
    program, counters = model.program, range(len(model.tasks))
    rows = [program.counters[n : n + 1] for n in counters] + [*program.claims, *program.searched]
    lines = [
        line
        for row in rows
        for line in {(row.ctypes.data + at) // LINE_BYTES for at in range(0, row.nbytes, 8)}
    ]
    assert len(lines) == len(set(lines))
    used = [interpreter._counter(model.header, n) for n in counters]
    assert used == [row.ctypes.data for row in rows[: len(used)]]


@pytest.mark.parametrize("threads", [8, 16])
def test_a_waiting_worker_reads_each_other_owner_only_once(monkeypatch, threads):
    model = Model(monkeypatch, threads, "barrier")
    head = model.skip_to("head")
    for worker in range(threads):  # every shard is claimed, and none is finished
        while model.poll(worker, may_steal=False):
            assert not model.others_lines_read(worker)
    assert len(model.tasks[head].owners) == threads
    lines = []
    for _ in range(50):
        assert not model.poll(3)
        lines.append(model.others_lines_read(3))
    assert lines == [threads - 1] + [0] * 49


def test_a_worker_takes_its_own_heads_before_it_steals_earlier_ones(monkeypatch):
    model = Model(monkeypatch, 2)
    first = model.skip_to("qkv")
    assert model.tasks[first].owners == range(1)
    index, _ = model.poll(1)
    assert (model.tasks[index].operator, model.tasks[index].owners) == ("qkv", range(1, 2))


@pytest.mark.parametrize("seed", range(6))
def test_each_shard_is_claimed_once_whichever_workers_are_absent(monkeypatch, seed):
    dice = random.Random(seed)
    threads = dice.choice([2, 5, 8, 16])
    model = Model(monkeypatch, threads, dice.choice(["dataflow", "barrier"]))
    for model.epoch in (1, 2, 3):
        present = dice.sample(range(threads), dice.randint(1, threads))
        claimed, running = Counter(), {}
        while model.oldest() is not None:
            worker = dice.choice(present)
            may_steal = dice.random() < 0.5
            if worker in running:
                model.program.counters[running.pop(worker)] += 1
            elif found := model.poll(worker, may_steal=may_steal):
                for wait in model.tasks[found[0]].waits:
                    assert model.program.counters[wait] == model.epoch * model.tasks[wait].shards
                claimed[found] += 1
                running[worker] = found[0]
            else:
                assert running or not may_steal  # otherwise the step would never end
        shards = [(n, shard) for n, task in enumerate(model.tasks) for shard in range(task.shards)]
        assert claimed == Counter(shards)
