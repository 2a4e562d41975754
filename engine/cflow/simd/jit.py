"""Compiling with Numba: on first use only, and through a cache that notices edits and damage."""

import functools
import hashlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_int64
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from cflow.host.cpu import cpu_features
from cflow.host.memory import collector_paused
from cflow.simd import cache
from cflow.simd.fingerprint import fingerprint

Function = TypeVar("Function", bound=Callable[..., Any])
Kernel = Callable[..., int]  # a function from 64-bit integers to one, which `callback` compiles
_lock = threading.RLock()  # held while compiling
_loaded: set[Callable[..., int]] = set()
_PATIENCE_SECONDS = 10.0  # with another process that compiles the same kernel: it may be suspended

# A fork waits for the compiler. A child would otherwise inherit its locks and its half-done work.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@contextmanager
def _compiling() -> Iterator[None]:
    """Hold the compiler's lock, with the garbage collector off: Numba makes millions of objects."""
    with _lock, collector_paused():
        cache.WarmUp.dismiss()
        yield


@functools.cache
def target_features() -> frozenset[str]:
    """What kernels are compiled for, which NUMBA_CPU_NAME can make less than the CPU has."""
    import numba
    from numba.core.registry import cpu_target

    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    found = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if triple.startswith(("aarch64", "arm64")):
        found.add("neon")
        # LLVM lists only some of an Arm CPU's features, so the system is asked about this one.
        config: Any = numba.config
        if config.CPU_NAME is None and config.CPU_FEATURES is None:
            found |= cpu_features() & {"dotprod"}
    return frozenset(found)


def instruction_set() -> str:
    """The vector path in use: avx512_vnni, avx_vnni, avx2, neon_dot or portable."""
    needs = {
        "avx512_vnni": {"avx512vnni", "avx512bw"},
        "avx_vnni": {"avxvnni", "avx2"},
        "avx2": {"avx2"},
        "neon_dot": {"neon", "dotprod"},
    }
    return next((name for name, need in needs.items() if need <= target_features()), "portable")


def named(function: Any, *variant: str) -> Kernel:
    """Give a variant of a kernel, which a factory has made, a name of its own for its symbol."""
    function.__name__ = function.__qualname__ = "_".join((function.__name__, *variant))
    return function


class Callback(NamedTuple):
    """A compiled kernel."""

    address: int
    ctypes: Callable[..., int]  # calls it from Python


@functools.cache
def callback(function: Callable[..., int]) -> Callback:
    """`function` as C code from 64-bit integers to one."""
    with _compiling():
        from cflow.simd import compiler

        symbol = symbol_of(function)
        code = _cached(symbol, lambda: compiler.machine_code(function, symbol, target_features()))
        address = compiler.load(code, symbol)
        _loaded.add(function)
    prototype = CFUNCTYPE(c_int64, *[c_int64] * function.__code__.co_argcount)
    return Callback(address, prototype(address))


def _cached(symbol: str, compile_code: Callable[[], bytes]) -> bytes:
    """Compiled code from the cache, where it is first put if it is missing or damaged."""
    code = cache.read(symbol)
    if code is None:
        with cache.claim(symbol, _PATIENCE_SECONDS):
            code = cache.read(symbol)  # the process that we waited for may have left it
            if code is None:
                code = compile_code()
                cache.write(symbol, code)
    return code


def needs_compiling(function: Callable[..., int]) -> bool:
    return function not in _loaded and cache.read(symbol_of(function)) is None


def compile_unless_claimed(function: Callable[..., int]) -> None:
    """Compile a kernel, unless another process is at it already."""
    with _lock:  # so that no fork inherits the claim
        with cache.claim(symbol_of(function), 0) as is_free:
            pass
        if is_free:
            callback(function)


@functools.cache
def symbol_of(function: Callable[..., int]) -> str:
    """The name of a kernel's machine code, and of its file in the cache."""
    with _lock:
        return f"{function.__name__}_{_key(function)}"


def _key(function: Any, *more: object) -> str:
    """A hash of all that decides a function's machine code. The CPU's name counts beside its
    features: on ARM, it implies more than LLVM lists."""
    import numba
    from numba.core.registry import cpu_target

    versions = sys.version, numba.__version__, np.__version__
    triple, cpu_name, _ = cpu_target.target_context.codegen().magic_tuple()
    facts = versions, triple, cpu_name, sorted(target_features()), fingerprint(function), more
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def kernels_in_progress() -> int:
    """While a kernel is being compiled or read from the cache, its number, from 1. Otherwise 0."""
    if not _lock.acquire(blocking=False):
        return callback.cache_info().currsize + 1
    _lock.release()
    return 0


def jitted(function: Function) -> Function:
    """Compile a loop over arrays, as numba.njit does, but import Numba only at the first call."""
    compiled: dict[object, Any] = {}  # for each combination of argument types

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        kinds = tuple(map(_kind, args))
        if kinds not in compiled:
            compiled[kinds] = _for_arrays(function, args, kinds)
        return compiled[kinds](*args)

    return cast(Function, call)


def _kind(value: object) -> object:
    """What decides a value's type in Numba. `numba.typeof` is too slow to ask at every call."""
    if isinstance(value, np.ndarray):
        flags = value.flags
        return value.dtype, value.ndim, flags.c_contiguous, flags.f_contiguous, flags.writeable
    return type(value)


def _for_arrays(function: Any, arguments: tuple[Any, ...], kinds: object) -> Any:
    """`function`, compiled for arguments of these kinds."""
    with _compiling():
        from cflow.simd import compiler

        symbol = f"{function.__name__}_{_key(function, function.__module__, kinds)}"
        code = _cached(symbol, lambda: compiler.array_code(function, arguments))
        return compiler.load_array_code(code, function)
