"""What the cache simulator and the cost model need to know of a task. Each `tasks.py` says it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from cflow.blocks.kinds import KINDS
from cflow.blocks.norm.node import Norm
from cflow.blocks.sum.node import Sum
from cflow.plan.plan import Task
from cflow.plan.runs import Moment, Run


class Shard(NamedTuple):
    """The part of a task that the simulator replays."""

    number: int
    of: int
    moment: Moment


class Work(NamedTuple):
    """What a task reads and computes, for the cost model."""

    read_bytes: int = 0
    multiplies: float = 0
    kv_cache_bytes: int = 0  # those of `read_bytes` that are in a KV cache
    sharers: int = 1  # how many multiplies share one load from memory
    small_tasks: int = 0  # further work, which overlaps no read, counted in tasks such as a norm


class Operator(NamedTuple):
    """One sort of task, such as "attend". Each `Any` stands for its kernel's operands."""

    accesses: Callable[[Any, Shard], Iterable[Run]]
    # (operands, tokens, position) -> its work. By default a small fixed time describes it.
    work: Callable[[Any, int, int], Work] = lambda operands, tokens, position: Work()


def operator_of(task: Task) -> Operator:
    """The operator of any task but a matrix product or a read from the disk."""
    for kind in (KINDS[task.kind], Norm, Sum):  # any node may have a norm or a sum among its tasks
        operators: dict[str, Operator] = kind.home("tasks").OPERATORS
        if task.operator in operators:
            return operators[task.operator]
    raise NotImplementedError(
        f"{task.node!r} has a task {task.operator!r}, which is not among its kind's OPERATORS."
    )
