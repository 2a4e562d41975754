"""What compiled code needs besides arithmetic: pointers, atomics, prefetching and calls."""

import itertools
import typing
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cflow.simd.vector import FLOAT, I8, I32, I64, Emitted, call_llvm, operation

SCRATCH_BYTES = 1024
IS_X86 = binding.get_process_triple().startswith("x86_64")
_MAX_PREFETCH_BYTES = 2048


def _pointer_to(element: Any, llvm: Any) -> Any:
    def pointer(address: Any) -> Emitted:
        return types.CPointer(element), lambda b, at: b.inttoptr(at, llvm.as_pointer())

    return operation(pointer)


# floats(address)[i] reads or writes memory, with no check of bounds.
floats = _pointer_to(types.float32, FLOAT)
doubles = _pointer_to(types.float64, ir.DoubleType())
words = _pointer_to(types.int32, I32)
longs = _pointer_to(types.int64, I64)
octets = _pointer_to(types.int8, I8)


def _record_type(kind: Any) -> Any:
    if kind in (int, float):
        return types.float64 if kind is float else types.int64
    members = map(_record_type, typing.get_type_hints(kind).values())
    return types.BaseTuple.from_types(list(members), kind)


def _read(_: Any, kind: Any, address: Any) -> Any:
    """read(Record, address) loads a NamedTuple of ints, floats and other such NamedTuples. Its
    numbers lie one after another, in 8 bytes each."""
    result = _record_type(kind.instance_class)

    def generate(context: Any, b: Any, _: Any, values: Any) -> Any:
        offsets = itertools.count(0, 8)

        def load(member: Any) -> Any:
            if isinstance(member, types.BaseTuple):
                return context.make_tuple(b, member, [load(part) for part in member])
            at = b.add(values[1], I64(next(offsets)))
            return b.load(b.inttoptr(at, context.get_value_type(member).as_pointer()))

        return load(result)

    return result(kind, types.int64), generate


read: Callable[..., Any] = intrinsic(_read)


@operation
def write(address: Any, integers: Any) -> Emitted:
    """The inverse of `read`, for a record of integers."""

    def flattened(b: Any, value: Any) -> list[Any]:
        if isinstance(value.type, ir.IntType):
            return [value]
        return [number for part in cgutils.unpack_tuple(b, value) for number in flattened(b, part)]

    def emit(b: Any, at: Any, packed: Any) -> None:
        for index, value in enumerate(flattened(b, packed)):
            b.store(b.sext(value, I64), b.inttoptr(b.add(at, I64(8 * index)), I64.as_pointer()))

    return types.void, emit


@operation
def scratch() -> Emitted:
    """The address of SCRATCH_BYTES on this thread's stack."""

    def emit(b: Any) -> Any:
        space = cgutils.alloca_once(b, ir.ArrayType(I8, SCRATCH_BYTES))
        space.align = 64
        return b.ptrtoint(space, I64)

    return types.int64, emit


@operation
def call(address: Any, arguments: Any) -> Emitted:
    """Call the C function at `address` with a tuple of integers."""

    def emit(b: Any, at: Any, packed: Any) -> Any:
        values = [b.sext(value, I64) for value in cgutils.unpack_tuple(b, packed)]
        return b.call(
            b.inttoptr(at, ir.FunctionType(I64, [I64] * len(values)).as_pointer()), values
        )

    return types.int64, emit


@operation
def prefetch(address: Any, size_bytes: Any) -> Emitted:
    """Start fetching some cache lines; any address is safe. Numba would leave a loop over them as a
    loop, so they are spelled out, and those past a constant `size_bytes` vanish."""

    def emit(b: Any, at: Any, size: Any) -> None:
        read_access, keep_close, data = I32(0), I32(3), I32(1)
        for offset in range(0, _MAX_PREFETCH_BYTES, 64):
            with b.if_then(b.icmp_signed("<", I64(offset), size)):
                line = b.inttoptr(b.add(at, I64(offset)), I8.as_pointer())
                call_llvm(b, "llvm.prefetch.p0", ir.VoidType(), line, read_access, keep_close, data)

    return types.void, emit


@operation
def pause() -> Emitted:
    """Tell the core that this is a spin loop."""

    def emit(b: Any) -> None:
        if IS_X86:
            call_llvm(b, "llvm.x86.sse2.pause", ir.VoidType())
        elif binding.get_process_triple().startswith(("aarch64", "arm64")):
            call_llvm(b, "llvm.aarch64.isb", ir.VoidType(), I32(15))  # `yield` does not wait at all

    return types.void, emit


@operation
def cycle_counter() -> Emitted:
    """The time-stamp counter. Only x86 lets every process read it."""
    return types.int64, lambda b: call_llvm(b, "llvm.readcyclecounter", I64)


@operation
def atomic_load(address: Any) -> Emitted:
    """Load a counter. Whoever sees a value also sees all that its writer wrote before it."""
    return types.int64, lambda b, at: b.load_atomic(b.inttoptr(at, I64.as_pointer()), "acquire", 8)


@operation
def atomic_add(address: Any, value: Any) -> Emitted:
    return types.int64, lambda b, at, v: b.atomic_rmw(
        "add", b.inttoptr(at, I64.as_pointer()), v, "acq_rel"
    )


@operation
def compare_and_swap(address: Any, expected: Any, value: Any) -> Emitted:
    """Store `value` if `expected` is still there, and say whether it was."""

    def emit(b: Any, at: Any, old: Any, new: Any) -> Any:
        outcome = b.cmpxchg(b.inttoptr(at, I64.as_pointer()), old, new, "acq_rel", "acquire")
        return b.extract_value(outcome, 1)

    return types.boolean, emit
