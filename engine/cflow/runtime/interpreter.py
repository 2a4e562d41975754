"""The one loop that runs any plan, on every worker, without Python.

A plan is a table of tasks, and a task is split into shards. Each worker owns the same shards in
every step, so that small models stay in its cache, but a worker with nothing to do takes over
the shards of one that is late (work stealing). A step therefore never waits for a thread that is
not running. Start reading at `run`.

Counters are never reset. In step number `epoch`, a task is finished once its counter reaches
epoch * signals. A worker that wakes up in an old step finds everything finished, and moves on.

Cores pass memory to each other a cache line at a time, and a write takes the line away from every
core that reads it. So each task's counter has a line to itself, each worker counts its own shards
on lines of its own, and a worker that steals remembers which owners have no shard left.
"""

import sys
from typing import NamedTuple

from cflow.kernels.step import share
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
_NO_SHARD = -1
COUNTER_BYTES = 128  # Apple's cache lines are this long, and Intel fetches its own in pairs

# A poll is one search for work that finds none. It takes some tens of nanoseconds.
_PATIENCE = 24  # polls before a worker steals another's shard
_GIVE_WAYS = 4000  # after spinning, polls that offer the core to another thread; then come naps
_NAPS = 200  # before control goes back to Python
_PREFETCH_BYTES = 96 * 1024  # of its next weights that a waiting worker fetches into its cache
_PREFETCH_BYTES_PER_POLL = 1024


class Control(NamedTuple):
    """What all the workers of one engine share."""

    ticket: int  # names the latest step
    abort: int  # anything but 0 ends every wait
    programs: int  # the address of a table of ProgramHeader addresses
    spins: int  # polls before giving way
    give_way: int  # this and the rest are as in host.libc.SystemCalls
    nap: int
    nap_argument: int
    clock: int
    clock_id: int


TICKET_OFFSET, ABORT_OFFSET = (8 * Control._fields.index(name) for name in ("ticket", "abort"))


class ProgramHeader(NamedTuple):
    """Where the tables of one `program.Program` are."""

    tasks: int  # [task] of TaskEntry
    length: int  # how many tasks there are
    waits: int  # the indices of tasks to wait for
    # [task], COUNTER_BYTES apart: how many of its signals have ever been given; then, if it has no
    # owners, how many of its shards have ever been taken.
    counters: int
    claims: int  # [worker, task]: how many of that worker's own shards have ever been taken
    searched: int  # [worker, task]: epoch * owners, less those that the worker has yet to try
    upcoming: int  # [worker, task]: the weights that the worker streams after the task, or 0
    worker_bytes: int  # the stride of those three
    trace: int  # 0, or [shard] of (worker, start, end)


class TaskEntry(NamedTuple):
    """One `plan.Task`, as integers that compiled code can read."""

    kernel: int  # the address of kernel(operands, shard, shards, upcoming)
    operands: int
    shards: int
    signals: int  # one for each shard, and one if it ends only when reads have arrived
    first_wait: int  # it may start once the tasks in waits[first_wait:last_wait] have finished
    last_wait: int
    horizon: int  # while this task is unfinished, none from this index on can start
    first_worker: int  # the workers that may run it
    last_worker: int
    first_owner: int  # the workers that its shards are dealt to
    owners: int  # 0 if its shards go to whoever is free first
    shard_bytes: int  # what one shard takes from the budget of `run`
    first_trace: int  # where its shards begin in the trace


TASK_BYTES = 8 * len(TaskEntry._fields)


def add_to(address: int, value: int) -> int:
    """An atomic addition for Python to call. It also publishes all that the thread wrote before."""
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
    """The clock that a trace is in, for Python to call."""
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
def _task(program: ProgramHeader, index: int) -> TaskEntry:
    return read(TaskEntry, program.tasks + index * TASK_BYTES)


@helper
def _counter(program: ProgramHeader, index: int) -> int:
    return program.counters + index * COUNTER_BYTES


@helper
def _finished(program: ProgramHeader, index: int, epoch: int) -> bool:
    return atomic_load(_counter(program, index)) >= epoch * _task(program, index).signals


@helper
def _ready(program: ProgramHeader, task: TaskEntry, epoch: int) -> bool:
    for wait in range(task.first_wait, task.last_wait):
        if not _finished(program, longs(program.waits)[wait], epoch):
            return False
    return True


@helper
def _own_shards(task: TaskEntry, worker: int) -> tuple[int, int]:
    """The range of shards that is dealt to the worker. It may be empty."""
    place = worker - task.first_owner
    return share(0, task.shards, place, task.owners) if 0 <= place < task.owners else (0, 0)


@helper
def _take(claims: int, first: int, last: int, epoch: int) -> int:
    """Take the next of the shards [first, last), if any is left. `claims` is the address of their
    count. Compare-and-swap makes sure that no two workers get the same one."""
    taken, limit = atomic_load(claims), epoch * (last - first)
    while taken < limit:
        if compare_and_swap(claims, taken, taken + 1):
            return last - (limit - taken)
        taken = atomic_load(claims)
    return _NO_SHARD


@helper
def _take_from(program: ProgramHeader, index: int, owner: int, epoch: int) -> int:
    first, last = _own_shards(_task(program, index), owner)
    return _take(program.claims + owner * program.worker_bytes + 8 * index, first, last, epoch)


@helper
def _steal(program: ProgramHeader, index: int, worker: int, epoch: int) -> int:
    """Take a shard from another owner. Each worker starts at its neighbour, so that thieves spread
    out, and goes on from where it stopped, since an owner that has none left gets no more."""
    task, searched = _task(program, index), longs(program.searched + worker * program.worker_bytes)
    for tried in range(max(searched[index] - (epoch - 1) * task.owners, 0), task.owners):
        owner = task.first_owner + (worker + 1 + tried) % task.owners
        shard = _take_from(program, index, owner, epoch)
        if shard != _NO_SHARD:
            return shard
        searched[index] = (epoch - 1) * task.owners + tried + 1
    return _NO_SHARD


@helper
def _claim(program: ProgramHeader, index: int, worker: int, epoch: int, stealing: int) -> int:
    """A shard of one task, if the worker may run it now."""
    task = _task(program, index)
    if not task.first_worker <= worker < task.last_worker or not _ready(program, task, epoch):
        return _NO_SHARD
    if stealing:
        return _steal(program, index, worker, epoch)
    if task.owners:
        return _take_from(program, index, worker, epoch)
    return _take(_counter(program, index) + 8, 0, task.shards, epoch)


@helper
def _find_work(
    program: ProgramHeader, oldest: int, worker: int, epoch: int, may_steal: bool
) -> tuple[int, int]:
    """Claim a shard of the earliest task that has one for this worker. Only if no task has one
    does it steal, since its own shards would be left to others. Returns (task index, shard)."""
    for stealing in range(2 if may_steal else 1):
        for index in range(oldest, _task(program, oldest).horizon):
            shard = _claim(program, index, worker, epoch, stealing)
            if shard != _NO_SHARD:
                return index, shard
    return oldest, _NO_SHARD


@helper
def _is_stolen(task: TaskEntry, shard: int, worker: int) -> bool:
    first, last = _own_shards(task, worker)
    return task.owners != 0 and not first <= shard < last


@helper
def _weights_after(program: ProgramHeader, index: int, shard: int, worker: int) -> int:
    """The address of the weights that the worker reads after this shard. It is 0 if they are not
    known, or if they are the task's next shard, which lies straight after this one."""
    task = _task(program, index)
    _, last = _own_shards(task, worker)
    if task.owners and shard + 1 != last:
        return 0
    return longs(program.upcoming + worker * program.worker_bytes)[index]


@helper
def _prefetch_next_tasks(program: ProgramHeader, index: int) -> None:
    """Fetch what the following tasks need, as streaming pushes the plan itself out of the cache."""
    prefetch(_task(program, min(index + 1, program.length - 1)).operands, 256)
    prefetch(program.tasks + (index + 2) * TASK_BYTES, 256)
    prefetch(_counter(program, index + 1), 8)
    prefetch(_counter(program, index + 2), 8)


@helper
def _start_time(control: Control, program: ProgramHeader, previous_end: int, polls: int) -> int:
    """A shard's start, for the trace. One that follows another without a wait starts when that one
    ended."""
    return _now(control) if program.trace and (polls or not previous_end) else previous_end


@helper
def _record(control: Control, program: ProgramHeader, entry: int, worker: int, start: int) -> int:
    """Put a shard that has just ended in the trace, if there is one. Returns the time."""
    if not program.trace:
        return 0
    end = _now(control)
    write(program.trace + 24 * entry, (worker, start, end))
    return end


def run(address: int, ticket: int, worker: int, budget_bytes: int) -> int:
    """Work on one step: claim a shard, execute it and count it, until every task is finished.

    Compiled code cannot see Ctrl-C. So this returns PAUSED once the worker has streamed
    `budget_bytes` or has waited for long, and the caller calls it again to go on.
    """
    control = read(Control, address)
    epoch, number = ticket >> PROGRAM_BITS, ticket % (1 << PROGRAM_BITS)
    program = read(ProgramHeader, longs(control.programs)[number])

    oldest = 0  # every task before this one is finished
    polls = 0  # since this worker last found work
    patience = _PATIENCE  # polls left before it steals
    stole = False  # after one steal the owner is known to be late, so the next need not wait
    upcoming = prefetched_bytes = 0  # its next weights, and how much of them it has fetched
    end = 0  # of its latest shard, for the trace

    while oldest < program.length:
        if atomic_load(address + ABORT_OFFSET):
            return ABORTED
        if _finished(program, oldest, epoch):
            oldest += 1
            patience = _PATIENCE  # the owners of the next task have had no time to start it
            continue
        if budget_bytes <= 0:
            return PAUSED

        index, shard = _find_work(program, oldest, worker, epoch, stole or patience <= 0)
        if shard == _NO_SHARD:  # wait for the others, and meanwhile keep the memory bus busy
            polls, patience, stole = polls + 1, patience - 1, False
            if upcoming and prefetched_bytes < _PREFETCH_BYTES:
                prefetch(upcoming + prefetched_bytes, _PREFETCH_BYTES_PER_POLL)
                prefetched_bytes += _PREFETCH_BYTES_PER_POLL
            elif _rest(control, polls):
                return PAUSED
            continue

        task = _task(program, index)
        weights = _weights_after(program, index, shard, worker)
        if weights != upcoming:
            upcoming, prefetched_bytes = weights, 0
        start = _start_time(control, program, end, polls)
        _prefetch_next_tasks(program, index)
        call(task.kernel, (task.operands, shard, task.shards, upcoming))
        end = _record(control, program, task.first_trace + shard, worker, start)
        atomic_add(_counter(program, index), 1)  # others may now read what the shard wrote
        polls, patience, stole = 0, _PATIENCE, _is_stolen(task, shard, worker)
        budget_bytes -= task.shard_bytes
    return DONE


def serve(address: int, worker: int, run_address: int) -> int:
    """A helper thread's loop: join each new step, and return when none has come for a while."""
    control = read(Control, address)
    finished = polls = 0
    while not atomic_load(address + ABORT_OFFSET):
        ticket = atomic_load(address + TICKET_OFFSET)
        if ticket != finished:
            if call(run_address, (address, ticket, worker, 1 << 62)) == DONE:
                finished = ticket
            polls = 0
        elif _rest(control, polls):
            break
        polls += 1
    return 0
