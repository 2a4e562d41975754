"""Compiling a plan's kernels on several cores.

Numba is Python, so threads would only take turns. Child processes help instead. A kernel is a
closure, which cannot be sent to them, so each child makes the same plan for itself. Every process
then goes down one list, skips what another has claimed, and leaves its work in the cache.

The children are only ever a help. A kernel is cached under a hash of what it computes, so a child
cannot supply a wrong one. What they leave undone, such as a user's own format, is compiled here.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from cflow.host.limits import room_bytes, usable_cores
from cflow.kernels.panels import Kernel
from cflow.model.graph import Graph
from cflow.plan.plan import Plan
from cflow.runtime import interpreter
from cflow.runtime.planner import make_plan
from cflow.simd import cache
from cflow.simd.jit import callback, compile_unless_claimed, needs_compiling, symbol_of

_CHILD_BYTES = 300_000_000
_KERNELS_EACH = 3  # a child needs as long to start as this many small kernels take to compile
_CHILD_PROGRAM = f"from {__name__} import help_parent; help_parent()"


def kernels_of(plan: Plan) -> list[Kernel]:
    """All that a step runs. The slow ones to compile come first, so nobody is left with one."""
    tasks = [task.kernel for task in plan.tasks]
    workers: list[Kernel] = [interpreter.serve, interpreter.add_to]
    return list(dict.fromkeys([interpreter.run, *tasks, *plan.kernels, *workers]))


@contextmanager
def compiling(graph: Graph, plan: Plan) -> Iterator[None]:
    """Children start on the plan's kernels while the block runs. Then this process joins in."""
    missing = list(filter(needs_compiling, kernels_of(plan)))
    with ExitStack() as children:
        for _ in range(_children_for(plan, len(missing))):
            # A graph of the user's may not be picklable, and the system may refuse a process.
            with suppress(OSError, pickle.PicklingError, AttributeError, TypeError):
                children.enter_context(_child(graph, plan, missing))
        yield
        for kernel in missing:
            compile_unless_claimed(kernel)
        for kernel in missing:
            callback(kernel)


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
    """A fresh Python: a fork is not safe beside threads, and `multiprocessing` would run the
    user's script again. Its job comes in a file, since a pipe could make us wait for it."""
    recipe = graph, plan.layout, plan.options, plan.tokens
    paths = os.pathsep.join(filter(None, sys.path))
    with tempfile.TemporaryFile() as job:
        pickle.dump((os.getpid(), set(map(symbol_of, kernels)), recipe), job)
        job.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD_PROGRAM],
            stdin=job,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    try:
        yield
    finally:
        child.kill()
        child.wait()


class _OwnClassesOnly(pickle.Unpickler):
    """Importing a module of the user's could do anything, so the child gives up instead."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in {"cflow", "numpy", *sys.stdlib_module_names}:
            raise pickle.UnpicklingError(f"{module} is not part of cflow.")
        return super().find_class(module, name)


def help_parent() -> None:
    """The child's end. If its parent is killed, it stops after the kernel at hand."""
    import psutil

    parent_id, symbols, recipe = _OwnClassesOnly(sys.stdin.buffer).load()
    parent = psutil.Process(parent_id)
    for kernel in kernels_of(make_plan(*recipe)):
        if parent.status() == psutil.STATUS_ZOMBIE:  # this raises if the parent has gone entirely
            return
        if symbol_of(kernel) in symbols and needs_compiling(kernel):
            compile_unless_claimed(kernel)
