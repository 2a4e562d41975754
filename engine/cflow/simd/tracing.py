"""Compiling a user's Numba function again, so that it reports each access to an array.

Numba first turns a function into simple typed statements, and then *lowers* each of them to LLVM
IR. The traced copy is lowered by `_Tracer`, which puts a few instructions before each statement
that reads or writes an element. They check the index, and append the element's address to a buffer.
So the trace is what the source says, whatever the optimiser then makes of the loop.

A statement that touches memory in any other way is refused, so a trace never lacks an access.
"""

import ctypes
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, Protocol

import numba
import numpy as np
from llvmlite import ir as llvm
from numba import types
from numba.core import analysis, cgutils, compiler, ir, lowering, typed_passes
from numba.core.compiler_machinery import register_pass
from numba.core.registry import cpu_target
from numpy.typing import NDArray

from cflow.errors import CflowError
from cflow.host.threads import fork_safe_lock
from cflow.simd.traceable import ALLOCATORS, holds_memory, index_of, refusal, why_not_traceable

_BUFFER_ACCESSES = 1 << 15  # the buffer stays in L2 while it is simulated
_I64 = llvm.IntType(64)

# Compiled code has these addresses built in, so only one function is traced at a time.
_buffer = np.zeros(_BUFFER_ACCESSES, np.int64)  # 2 * address, plus 1 for a write
_count, _must_stop = np.zeros(1, np.int64), np.zeros(1, np.int64)
_lock = fork_safe_lock()
_FULL, _ALLOCATED, _OUT_OF_RANGE = range(3)  # why compiled code calls Python
_places: list[tuple[str, str]] = []  # by number: a variable's name, and where it is in the source


class Listener(Protocol):
    """Whoever is told what a traced function does."""

    def accessed(self, accesses: NDArray[np.int64]) -> None:
        """The next accesses, in order: each is 2 * address, plus 1 if it is a write."""

    def allocated(self, name: str, address: int, size_bytes: int) -> None:
        """The function has made an array."""

    def name_at(self, address: int) -> str | None:
        """The name of the array that holds this address."""


class _Stopped(Exception):
    """Compiled code raises this to end early. The cause is kept in `_TracedCall`."""


class _TracedCall:
    """One traced call, as compiled code sees Python."""

    current: "_TracedCall"

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.error: Exception | None = None

    def handle(self, event: int, place: int = 0, address: int = 0, a: int = 0, b: int = 0) -> None:
        """An exception cannot pass through compiled code, so it is kept and the code stopped."""
        accesses, _count[0] = _buffer[: _count[0]], 0
        try:
            self.listener.accessed(accesses)
            if event == _ALLOCATED:
                self.listener.allocated(_places[place][0], address, a)
            elif event == _OUT_OF_RANGE:
                variable, where = _places[place]
                raise CflowError(
                    f"{where}: the index {a:,} is out of range for the array "
                    f"{self.listener.name_at(address) or variable}, whose length there is {b:,}."
                )
        except Exception as error:
            self.error, _must_stop[0] = self.error or error, 1


_python = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(
    lambda *words: _TracedCall.current.handle(*words)
)


def run_traced(
    function: Any,
    arguments: Sequence[Any],
    listener: Listener,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Call a traced copy of a Numba function once. It should come from `fresh.fresh_copy`.

    Compiled code cannot see Ctrl-C. So it runs in another thread, and checks a flag in every loop.
    Meanwhile `progress(0, 1)` is called now and then, and may raise to end the call.
    """
    given = tuple(map(numba.typeof, arguments))
    signature = cpu_target.typing_context.resolve_function_type(
        types.Dispatcher(function), given, {}
    )
    if signature is None:
        raise CflowError(f"{function.__name__} has no signature for the types {given}.")
    traced = _traced_copy(function, signature)
    with _lock, ThreadPoolExecutor(1) as thread:
        run = _TracedCall.current = _TracedCall(listener)
        _count[0] = _must_stop[0] = 0
        try:
            call = thread.submit(traced, *arguments)
            while not wait([call], timeout=0.1).done:  # on Windows, only a timed wait sees Ctrl-C
                if progress:
                    progress(0, 1)
        finally:
            _must_stop[0] = 1
        run.handle(_FULL)
        del _TracedCall.current
    if error := run.error or call.exception():
        raise error


_being_copied: set[Any] = set()


@functools.lru_cache(maxsize=256)
def _traced_copy(function: Any, signature: Any) -> Any:
    """The copy keeps the options that change a result. With parallel=True it runs on one thread."""
    if function in _being_copied:
        raise CflowError(f"{function.__name__} calls itself, and recursion cannot be traced.")
    if inspect.isgeneratorfunction(function.py_func):
        raise CflowError(refusal(function.__name__, "a generator"))
    options = {k: v for k, v in function.targetoptions.items() if k in ("fastmath", "error_model")}
    _being_copied.add(function)
    try:
        decorate = numba.njit(
            [signature],
            nogil=True,
            locals=function.locals,
            pipeline_class=_TracingPipeline,
            **options,
        )
        return decorate(function.py_func)
    finally:
        _being_copied.remove(function)


class _Tracer(lowering.Lower):
    """Numba's lowering, with the instructions that write the trace."""

    def pre_block(self, block: Any) -> None:
        super().pre_block(block)
        loops = analysis.compute_cfg_from_blocks(self.blocks).loops()
        if any(self.blocks[header] is block for header in loops):
            flag = self.builder.load_atomic(self._pointer(_must_stop), "monotonic", 8)
            with cgutils.if_unlikely(self.builder, cgutils.is_not_null(self.builder, flag)):
                self.call_conv.return_user_exc(self.builder, _Stopped)

    def lower_inst(self, statement: Any) -> None:
        if why := why_not_traceable(statement, self.typeof):
            raise CflowError(refusal(self._where(), why))
        value: Any = getattr(statement, "value", None)
        operation = value.op if isinstance(value, ir.Expr) else None
        if isinstance(statement, ir.SetItem | ir.StaticSetItem):
            self._index(statement.target, index_of(statement), stored=value)
        elif operation in ("getitem", "static_getitem"):
            self._index(value.value, index_of(value))
        elif operation == "exhaust_iter" and getattr(self.typeof(value.value.name), "ndim", 0) == 1:
            self._all_of(value.value, is_write=False)  # as in `a, b, c = row`
        elif operation == "iternext" and holds_memory(self.typeof(value.value.name)):
            self._next_of(self.typeof(value.value.name), self.loadvar(value.value.name))
        super().lower_inst(statement)
        if operation == "call" and (key := self._callee(value)) in ALLOCATORS:
            self._allocation(statement.target, is_filled=ALLOCATORS[key])

    def lower_call(self, result_type: Any, call: Any) -> Any:
        """A call of another Numba function becomes a call of its traced copy."""
        callee = self.typeof(call.func.name)
        if not isinstance(callee, types.Dispatcher):
            return super().lower_call(result_type, call)
        copy = _traced_copy(callee.dispatcher, self.fndesc.calltypes[call])
        return self._lower_call_normal(types.Dispatcher(copy), call, self.fndesc.calltypes[call])

    def _callee(self, call: Any) -> Any:
        return getattr(self.typeof(call.func.name), "typing_key", None)

    def _index(self, variable: Any, index: Any, stored: Any = None) -> None:
        """Check variable[index], and record the elements that it reads, or that `stored` is written
        to. Reading a row or a slice only makes a view, which touches no element."""
        is_write = stored is not None
        kind, builder = self.typeof(variable.name), self.builder
        if not isinstance(kind, types.Array):
            return
        whole, index_kind = self.loadvar(variable.name), self.typeof(index.name)
        array, key = self._fields(kind, whole), self.loadvar(index.name)
        parts = [(index_kind, key)]
        if isinstance(index_kind, types.BaseTuple):
            parts = list(zip(index_kind, cgutils.unpack_tuple(builder, key), strict=True))
        numbers = [
            self._checked(variable, array, axis, *part)
            for axis, part in enumerate(parts)
            if isinstance(part[0], types.Integer)
        ]
        if len(numbers) == kind.ndim:
            self._record(kind, array, numbers, is_write)
        elif is_write:
            signature = self.context.typing_context.resolve_function_type(
                operator.getitem, (kind, index_kind), {}
            )
            key = self.context.cast(builder, key, index_kind, signature.args[1])
            view = self.context.get_function(operator.getitem, signature)(builder, (whole, key))
            self._sweep(signature.return_type, view, is_write, stored)
            self.decref(signature.return_type, view)

    def _checked(self, variable: Any, array: Any, axis: int, kind: Any, value: Any) -> Any:
        """An index, counted from the start of its axis. If it is out of range, the call ends."""
        builder, length = self.builder, self.builder.extract_value(array.shape, axis)
        given = index = self.context.cast(builder, value, kind, types.int64)
        if kind.signed:
            index = builder.select(
                cgutils.is_neg_int(builder, given), builder.add(given, length), given
            )
        with cgutils.if_unlikely(builder, builder.icmp_unsigned(">=", index, length)):
            self._tell_python(_OUT_OF_RANGE, variable, array, given, length)
            self.call_conv.return_user_exc(builder, _Stopped)
        return index

    def _next_of(self, kind: Any, iterator: Any) -> None:
        """Record the element that a `for` over an array reads next, also in enumerate and zip."""
        builder, fields = self.builder, self.context.make_helper(self.builder, kind, iterator)
        if isinstance(kind, types.EnumerateType):
            self._next_of(kind.source_type, fields.iter)
        elif isinstance(kind, types.ZipType):
            for number, source in enumerate(kind.source_types):
                self._next_of(source, fields[number])
        elif isinstance(kind, types.ArrayIterator) and kind.array_type.ndim == 1:
            array, index = self._fields(kind.array_type, fields.array), builder.load(fields.index)
            with builder.if_then(builder.icmp_signed("<", index, array.nitems)):
                self._record(kind.array_type, array, [index], False)

    def _allocation(self, variable: Any, *, is_filled: bool) -> None:
        array = self._fields(self.typeof(variable.name), self.loadvar(variable.name))
        size_bytes = self.builder.mul(array.nitems, array.itemsize)
        self._tell_python(_ALLOCATED, variable, array, size_bytes, _I64(0))
        if is_filled:
            self._all_of(variable, is_write=True)

    def _all_of(self, variable: Any, *, is_write: bool) -> None:
        if isinstance(kind := self.typeof(variable.name), types.Array):
            self._sweep(kind, self.loadvar(variable.name), is_write)

    def _sweep(self, kind: Any, value: Any, is_write: bool, source: Any = None) -> None:
        """Record every element of an array, row by row, each after the one of `source` that is
        copied to it."""
        builder, array = self.builder, self._fields(kind, value)
        with cgutils.loop_nest(builder, cgutils.unpack_tuple(builder, array.shape), _I64) as index:
            if source is not None and isinstance(self.typeof(source.name), types.Array):
                self._broadcast_read(source, index)
            self._record(kind, array, index, is_write)

    def _broadcast_read(self, variable: Any, index: Sequence[Any]) -> None:
        """Record a read as NumPy broadcasts it: the last axes match, and a short one repeats."""
        builder, kind = self.builder, self.typeof(variable.name)
        array = self._fields(kind, self.loadvar(variable.name))
        wanted = [*[_I64(0)] * kind.ndim, *index][len(index) :]
        own = [
            builder.select(builder.icmp_signed("<", i, length), i, _I64(0))
            for i, length in zip(wanted, cgutils.unpack_tuple(builder, array.shape), strict=True)
        ]
        with builder.if_then(cgutils.is_not_null(builder, array.nitems)):
            self._record(kind, array, own, False)

    def _record(self, kind: Any, array: Any, index: Sequence[Any], is_write: bool) -> None:
        """buffer[count] = 2 * address + is_write; count += 1; and Python empties a full buffer."""
        builder = self.builder
        element = cgutils.get_item_pointer(self.context, builder, kind, array, list(index))
        entry = builder.add(
            builder.shl(builder.ptrtoint(element, _I64), _I64(1)), _I64(int(is_write))
        )
        count = builder.load(self._pointer(_count))
        builder.store(entry, builder.gep(self._pointer(_buffer), [count]))
        builder.store(count := builder.add(count, _I64(1)), self._pointer(_count))
        with cgutils.if_unlikely(builder, builder.icmp_signed("==", count, _I64(_BUFFER_ACCESSES))):
            self._call_python(_I64(_FULL), *[_I64(0)] * 4)

    def _tell_python(self, event: int, variable: Any, array: Any, a: Any, b: Any) -> None:
        # Numba may first give a value a name of its own, which starts with "$".
        copies = (each for block in self.blocks.values() for each in block.find_insts(ir.Assign))
        names = [variable, *(each.target for each in copies if each.value == variable)]
        name = next((each.unversioned_name for each in names if not each.is_temp), "")
        _places.append((name or f"made in {self._where()}", self._where()))
        address = self.builder.ptrtoint(array.data, _I64)
        self._call_python(_I64(event), _I64(len(_places) - 1), address, a, b)

    def _call_python(self, *words: Any) -> None:
        kind = llvm.FunctionType(llvm.VoidType(), [_I64] * 5).as_pointer()
        address = _I64(ctypes.cast(_python, ctypes.c_void_p).value)
        self.builder.call(self.builder.inttoptr(address, kind), words)

    def _fields(self, kind: Any, value: Any) -> Any:
        """An array's data pointer, shape and strides."""
        return self.context.make_array(kind)(self.context, self.builder, value)

    def _pointer(self, array: NDArray[np.int64]) -> Any:
        return self.builder.inttoptr(_I64(array.ctypes.data), _I64.as_pointer())

    def _where(self) -> str:
        return f"{self.func_ir.func_id.func_name}, line {self.loc.line}"


@register_pass(mutates_CFG=True, analysis_only=False)
class _TracedLowering(typed_passes.NativeLowering):
    """The pass that lowers a function, with `_Tracer` in the place of Numba's own."""

    _name = "cflow_traced_lowering"
    lowering_class = _Tracer


class _TracingPipeline(compiler.CompilerBase):
    """Numba's usual passes, but for the lowering."""

    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [
            (_TracedLowering if step is typed_passes.NativeLowering else step, title)
            for step, title in manager.passes
        ]
        manager.finalize()
        return [manager]
