"""The one loop that runs any plan, on every worker, without Python.

A plan is a table of tasks, and a task is split into shards. Each worker owns the same shards in
every step, so that small models stay in its cache, but a worker with nothing to do takes over
the shards of one that is late. A step therefore never waits for a thread that is not running.

Counters are never reset. In step number `epoch`, a task is finished once its counter reaches
epoch * signals. A worker that wakes up in an old step finds everything finished, and moves on.
"""

import sys
from typing import NamedTuple

from cflow.kernels.rows import share
from cflow.simd.system import (
    IS_X86,
    atomic_add,
    atomic_load,
    call,
    compare_and_swap,
    cycle_counter,
    longs,
    pause,
    prefetch,
    read,
    scratch,
    write,
)
from cflow.simd.vector import helper

DONE, PAUSED, ABORTED = range(3)
PROGRAM_BITS = 8  # a ticket is the epoch, with the program's number in its lowest bits
_WINDOWS = sys.platform == "win32"

# A wait is counted in polls, each some tens of nanoseconds.
_PATIENCE = 24  # before taking another worker's shard
_GIVE_WAYS = 4000  # after spinning, polls that offer the core to another thread; then come naps
_NAPS = 200  # before control goes back to Python
_WARM_BYTES = 96 * 1024  # of its next weights that a waiting worker fetches


class Control(NamedTuple):
    ticket: int
    abort: int
    programs: int  # the address of each program
    spins: int  # polls before giving way
    give_way: int
    nap: int
    nap_argument: int
    clock: int
    clock_id: int


class Program(NamedTuple):
    tasks: int
    length: int
    waits: int  # the indices of tasks to wait for
    counters: int  # [task]
    claims: int  # [worker, task]: how many of its own shards a worker has ever handed out
    upcoming: int  # [worker, task]: the weights that the worker streams after the task, or 0
    worker_bytes: int  # the stride of those two
    trace: int  # 0, or [shard] of (worker, start, end)


class Task(NamedTuple):
    kernel: int
    operands: int
    shards: int
    signals: int  # its shards, and the disk reads that it asks for
    first_wait: int
    last_wait: int
    horizon: int  # while this task is unfinished, none from this index on can start
    first_worker: int  # the workers that may run it
    last_worker: int
    first_owner: int  # the workers that its shards are dealt to
    owners: int
    patient: int  # whether others leave a shard to its owner for a while
    shard_bytes: int
    first_trace: int


TASK_BYTES = 8 * len(Task._fields)


class Request(NamedTuple):
    """Ask the reader threads for some reads, by writing (task, read) down their pipe."""

    write: int
    pipe: int
    task: int
    reads: int


def request(address: int, shard: int, shards: int, upcoming: int) -> int:
    task, message = read(Request, address), scratch()
    for index in range(task.reads):
        longs(message)[0] = task.task << 32 | index
        call(task.write, (task.pipe, message, 8))
    return 0


def add_to(address: int, value: int) -> int:
    """For Python: an atomic addition, which also publishes all that the thread wrote before."""
    return atomic_add(address, value)


@helper
def _now(control: Control) -> int:
    """Ticks of the cheapest clock that there is."""
    if IS_X86:
        return cycle_counter()
    out = scratch()
    if _WINDOWS:
        call(control.clock, (out,))
        return longs(out)[0]
    call(control.clock, (control.clock_id, out))
    return longs(out)[0] * 1_000_000_000 + longs(out)[1]


def ticks(address: int) -> int:
    """For Python: the clock that a trace is in."""
    return _now(read(Control, address))


@helper
def _rest(control: Control, polls: int) -> bool:
    """Spin, then give way, then sleep. Says whether it is time to go back to Python."""
    if polls < control.spins:
        pause()
    elif polls < control.spins + _GIVE_WAYS:
        call(control.give_way, (0,))
    else:
        call(control.nap, (control.nap_argument,))
    return polls > control.spins + _GIVE_WAYS + _NAPS


@helper
def _task(program: Program, index: int) -> Task:
    return read(Task, program.tasks + index * TASK_BYTES)


@helper
def _finished(program: Program, index: int, epoch: int) -> bool:
    return atomic_load(program.counters + 8 * index) >= epoch * _task(program, index).signals


@helper
def _ready(program: Program, task: Task, epoch: int) -> bool:
    for wait in range(task.first_wait, task.last_wait):
        if not _finished(program, longs(program.waits)[wait], epoch):
            return False
    return True


@helper
def _claim(program: Program, index: int, worker: int, epoch: int, may_steal: bool) -> int:
    """A shard of the task for this worker: its own if any is left, else another's. Or -1."""
    task = _task(program, index)
    if not task.first_worker <= worker < task.last_worker or not _ready(program, task, epoch):
        return -1
    own = worker - task.first_owner
    is_owner = 0 <= own < task.owners
    tries = task.owners if may_steal or not task.patient else int(is_owner)
    for attempt in range(tries):
        owner = (own + attempt) % task.owners if is_owner else attempt
        first, last = share(0, task.shards, owner, task.owners)
        counter = program.claims + (task.first_owner + owner) * program.worker_bytes + 8 * index
        taken, limit = atomic_load(counter), epoch * (last - first)
        while taken < limit:
            if compare_and_swap(counter, taken, taken + 1):
                return last - (limit - taken)
            taken = atomic_load(counter)
    return -1


@helper
def _execute(program: Program, index: int, shard: int, worker: int) -> int:
    """Run one shard. Returns the weights that the worker reads next, if they are known."""
    task = _task(program, index)
    upcoming = longs(program.upcoming + worker * program.worker_bytes)[index]
    _, own_end = share(0, task.shards, worker - task.first_owner, task.owners)
    if task.patient and shard + 1 != own_end:
        upcoming = 0  # its next shard follows on from this one
    following = _task(program, min(index + 1, program.length - 1))
    prefetch(following.operands, 256)  # streaming has pushed the plan itself out of the cache
    prefetch(program.tasks + (index + 2) * TASK_BYTES, 256)
    call(task.kernel, (task.operands, shard, task.shards, upcoming))
    return upcoming


def run(address: int, ticket: int, worker: int, budget_bytes: int) -> int:
    """Work on one step until it is DONE. Python gets a turn, and with it Ctrl-C, whenever this
    worker has streamed `budget_bytes` or has slept for a while: it just calls again."""
    control = read(Control, address)
    program = read(Program, longs(control.programs)[ticket & (1 << PROGRAM_BITS) - 1])
    epoch = ticket >> PROGRAM_BITS
    cursor = polls = upcoming = warmed = end = 0
    stealing = False
    while cursor < program.length:
        if atomic_load(address + 8):
            return ABORTED
        if _finished(program, cursor, epoch):
            cursor += 1
            continue
        if budget_bytes <= 0:
            return PAUSED
        index = shard = -1
        for index in range(cursor, _task(program, cursor).horizon):
            shard = _claim(program, index, worker, epoch, stealing or polls > _PATIENCE)
            if shard >= 0:
                break
        if shard >= 0:
            task = _task(program, index)
            first, last = share(0, task.shards, worker - task.first_owner, task.owners)
            stealing = task.patient != 0 and not first <= shard < last
            # Straight after another shard, that one's end is this one's start.
            start = _now(control) if program.trace and (polls or not end) else end
            following = _execute(program, index, shard, worker)
            if program.trace:
                end = _now(control)
                write(program.trace + 24 * (task.first_trace + shard), (worker, start, end))
            atomic_add(program.counters + 8 * index, 1)
            upcoming, warmed = following, warmed if following == upcoming else 0
            budget_bytes -= task.shard_bytes
            polls = 0
            continue
        polls += 1
        stealing = False
        if upcoming and warmed < _WARM_BYTES:  # the wait is time that memory need not stand idle
            prefetch(upcoming + warmed, 1024)
            warmed += 1024
        elif _rest(control, polls):
            return PAUSED
    return DONE


def serve(address: int, worker: int, run_address: int) -> int:
    """A helper's life: join each new step, and go back to Python when none has come for a while."""
    control = read(Control, address)
    finished = polls = 0
    while not atomic_load(address + 8):
        ticket = atomic_load(address)
        if ticket != finished:
            if call(run_address, (address, ticket, worker, 1 << 62)) == DONE:
                finished = ticket
            polls = 0
        elif _rest(control, polls):
            break
        polls += 1
    return 0
