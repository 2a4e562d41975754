"""Compiling a plan's kernels on several cores.

Numba is Python, so threads would only take turns. Child processes help instead. A kernel is a
closure, which cannot be sent to them, so each child makes the same plan for itself. Every process
then goes down one list, skips what another has claimed, and leaves its work in the cache.

The children are only ever a help. A kernel is cached under a hash of what it computes, so a child
cannot supply a wrong one. What they leave undone, such as a user's own format, is compiled here.
"""

import os
import pickle
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from cflow.errors import CflowError
from cflow.host import processes
from cflow.host.limits import room_bytes, usable_cores
from cflow.host.memory import collector_paused
from cflow.model.graph import Graph
from cflow.plan.plan import Plan
from cflow.plan.planner import make_plan
from cflow.runtime import interpreter
from cflow.runtime.options import options_for
from cflow.runtime.step_size import PROMPT_TOKENS
from cflow.simd import cache
from cflow.simd.jit import Kernel, callback, compile_unless_claimed, needs_compiling, symbol_of
from cflow.weights.model import Model

_CHILD_BYTES = 300_000_000
_KERNELS_EACH = 3  # a child needs as long to start as this many small kernels take to compile


def kernels_of(plan: Plan) -> list[Kernel]:
    """All that a step runs. The slow ones to compile come first, so nobody is left with one."""
    tasks = [task.kernel for task in plan.tasks]
    workers: list[Kernel] = [interpreter.serve, interpreter.add_to]
    return list(dict.fromkeys([interpreter.run, *tasks, *plan.kernels, *workers]))


def planned_kernels(model: Model, options: dict[str, Any]) -> list[Kernel]:
    """The kernels for one token and for a prompt, or none if the engine would refuse."""
    kernels = []
    with suppress(CflowError):
        resolved = options_for(model, **options)
        layout = model.layout(resolved.tile)
        for tokens in (1, PROMPT_TOKENS):
            kernels += kernels_of(make_plan(model.spec.graph, layout, resolved, tokens))
    return kernels


def instrument_kernels() -> list[Kernel]:
    """The kernels that no plan names, but that a timeline and a memory roof need."""
    from cflow.kernels.probes import read_memory

    return [interpreter.ticks, read_memory]


def warm(kernels: Iterable[Kernel]) -> Iterator[None]:
    """Put the kernels into the cache, and yield after each that was missing.

    Those that another process is compiling are left until last, and then waited for.
    """
    missing = list(filter(needs_compiling, kernels))
    for compile_kernel in (compile_unless_claimed, callback):
        for kernel in filter(needs_compiling, missing):
            compile_kernel(kernel)
            yield


@contextmanager
def compiling(graph: Graph, plan: Plan) -> Iterator[None]:
    """Children start on the plan's kernels while the block runs. Then this process joins in."""
    with collector_paused(), ExitStack() as children:
        missing = list(filter(needs_compiling, kernels_of(plan)))
        for _ in range(_children_for(plan, len(missing))):
            # A graph of the user's may not be picklable, and the system may refuse a process.
            with suppress(OSError, pickle.PicklingError, AttributeError, TypeError):
                children.enter_context(_child(graph, plan, missing))
        yield
        list(warm(missing))


def _children_for(plan: Plan, kernels: int) -> int:
    wanted = kernels // _KERNELS_EACH - 1
    is_python = sys.executable and not getattr(sys, "frozen", False)
    if wanted < 1 or cache.WarmUp.is_this_process or not is_python or not cache.is_writable():
        return 0
    engine_bytes = sum(plan.sizes.values()) + plan.layout.size_bytes
    if plan.options.storage != "ram":
        engine_bytes += plan.options.expert_cache_bytes - plan.layout.bank_bytes
    return min(wanted, usable_cores() - 1, max(room_bytes() - engine_bytes, 0) // _CHILD_BYTES)


@contextmanager
def _child(graph: Graph, plan: Plan, kernels: list[Kernel]) -> Iterator[None]:
    """A process that compiles. Its job comes in a file, since a pipe could make us wait."""
    recipe = graph, plan.layout, plan.options, plan.tokens
    with tempfile.TemporaryFile() as job:
        pickle.dump((os.getpid(), set(map(symbol_of, kernels)), recipe), job)
        job.seek(0)
        command = processes.python_command(__name__)
        child = processes.start(command, {"OPENBLAS_NUM_THREADS": "1"}, stdin=job)
    try:
        yield
    finally:
        child.kill()
        child.wait()


class _OwnClassesOnly(pickle.Unpickler):
    """An unpickler that refuses the user's classes: importing their module could do anything."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in {"cflow", "numpy", *sys.stdlib_module_names}:
            raise pickle.UnpicklingError(f"{module} is not part of cflow.")
        return super().find_class(module, name)


def _help_parent() -> None:
    """The child's work: make the parent's plan, and compile the kernels that the parent lacks."""
    parent_id, symbols, recipe = _OwnClassesOnly(sys.stdin.buffer).load()
    processes.end_with(parent_id)
    list(warm(kernel for kernel in kernels_of(make_plan(*recipe)) if symbol_of(kernel) in symbols))


if __name__ == "__main__":
    _help_parent()
