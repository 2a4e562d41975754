"""One file for each kind of block: its tasks, its bytes, its memory accesses and its cost.

`kind.py` says what such a file provides, and `dense.py` is the shortest example.
"""

from cflow.blocks import attention, dense, embedding, experts, head, norm, scan, sums
from cflow.blocks.kind import Kind, Operator
from cflow.model import nodes
from cflow.plan.plan import Task

KINDS: dict[type[nodes.Node], Kind] = {
    nodes.Embedding: embedding.KIND,
    nodes.Sum: sums.KIND,
    nodes.Norm: norm.KIND,
    nodes.Attention: attention.KIND,
    nodes.Scan: scan.KIND,
    nodes.Dense: dense.KIND,
    nodes.Experts: experts.KIND,
    nodes.Head: head.KIND,
}


def kind_of(node: nodes.Node) -> Kind:
    if type(node) not in KINDS:
        raise NotImplementedError(
            f"{node.name!r} is of the kind {node.kind!r}, which has no entry in blocks.KINDS."
        )
    return KINDS[type(node)]


def operator_of(task: Task) -> Operator:
    """For any task but a matrix product or a read from the disk, which belong to no one kind."""
    if operator := _find_operator(task):
        return operator
    raise NotImplementedError(
        f"{task.node!r} has a task {task.operator!r}, which is not among its kind's operators."
    )


def reported_name(task: Task) -> str:
    """What timelines and counts of misses call a task."""
    operator = _find_operator(task)
    return operator.reported_as if operator and operator.reported_as else task.operator


def _find_operator(task: Task) -> Operator | None:
    for kind in KINDS.values():
        if task.operator in kind.operators:
            return kind.operators[task.operator]
    return None
