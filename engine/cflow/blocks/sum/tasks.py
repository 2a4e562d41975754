"""A sum: total = scale * (a + b + ...), where each term may have a factor of its own.

One kernel adds and normalises, so that a sum and the norm that follows it can be one task.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cflow.blocks.norm.kernel import AddNorm, add_norm
from cflow.blocks.operators import Operator, Shard
from cflow.blocks.sum.node import Sum
from cflow.kernels.step import F32
from cflow.plan.emitter import Buffer, Emitter
from cflow.plan.plan import Arena, Ref
from cflow.plan.runs import ACTIVATIONS, WEIGHTS, WRITE, Run, run

MAX_TERMS = 3  # that one task can add


class Term(NamedTuple):
    """One of the values that a sum adds."""

    value: Buffer
    factor: float = 1.0


def lower(out: Emitter, node: Sum, *terms: Term) -> Buffer:
    """A sum on its own, with no norm."""
    return add(out, terms, node.scale, node.scalar)


def add(
    out: Emitter, terms: Sequence[Term], scale: float = 1.0, scalar: str | None = None
) -> Buffer:
    total = out.floats(out.node.width)
    adding = operands(out, out.node.width, terms, total, scale, scalar)
    out.emit("sum", add_norm, adding, [term.value for term in terms], [total])
    return total


def operands(
    out: Emitter,
    width: int,
    terms: Sequence[Term],
    total: Buffer | None,
    scale: float = 1.0,
    scalar: str | None = None,
) -> AddNorm:
    """The kernel's operands for adding. Those for normalising are left at 0."""
    absent = [0] * (MAX_TERMS - len(terms))
    a, b, c = [term.value.ref for term in terms] + absent
    a_factor, b_factor, c_factor = [term.factor for term in terms] + absent
    return AddNorm(
        step=out.chain.step,
        outputs_only=out.outputs_only,
        width=width,
        stride=terms[0].value.stride,
        a=a,
        b=b,
        c=c,
        a_factor=a_factor,
        b_factor=b_factor,
        c_factor=c_factor,
        scale=float(scale),
        scalar=Ref.to(Arena.WEIGHTS, out.plan.layout.entries[scalar].offset) if scalar else 0,
        total=total.ref if total else 0,
        norm_width=width,
    )


def accesses(op: AddNorm, shard: Shard) -> Iterator[Run]:
    size = F32 * op.width
    yield from (run(term, size, ACTIVATIONS) for term in (op.a, op.b, op.c) if term)
    if op.scalar:
        yield run(op.scalar, F32, WEIGHTS)
    if op.total:
        yield run(op.total, size, WRITE)


OPERATORS = {"sum": Operator(accesses)}
