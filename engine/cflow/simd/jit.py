"""Compiling with Numba: on first use only, and through a cache that notices every edit."""

import functools
import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

from cflow.host.files import cache_folder

Function = TypeVar("Function", bound=Callable[..., Any])
_lock = threading.RLock()


@functools.cache
def target_features() -> frozenset[str]:
    """What Numba compiles for, which NUMBA_CPU_NAME can make less than the CPU has."""
    from numba.core.registry import cpu_target

    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    found = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if triple.startswith(("aarch64", "arm64")):
        found.add("neon")
        if "apple" in triple and not os.environ.get("NUMBA_CPU_NAME"):
            found.add("dotprod")  # LLVM may list no features on macOS; every Apple chip has it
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


@functools.cache
def callback(function: Callable[..., int]) -> Any:
    """`function` as C code from 64-bit integers to one. It has `.address` and `.ctypes`."""
    from numba import cfunc, int64

    signature = int64(*[int64] * function.__code__.co_argcount)
    with _cache() as usable:
        return cfunc(signature, cache=usable, error_model="numpy", _nrt=False)(function)


def kernels_in_progress() -> int:
    """While a kernel is being compiled or read from the cache, its number, from 1. Otherwise 0."""
    if not _lock.acquire(blocking=False):
        return callback.cache_info().currsize + 1
    _lock.release()
    return 0


def jitted(function: Function) -> Function:
    """Like numba.njit, for loops over arrays, but Numba is imported only at the first call."""

    @functools.cache
    def dispatcher() -> Any:
        from numba import njit

        with _cache() as usable:
            return njit(cache=usable, nogil=True, error_model="numpy")(function)

    return cast(Function, functools.wraps(function)(lambda *args: dispatcher()(*args)))


@contextmanager
def _cache() -> Iterator[bool]:
    """Point Numba at our cache folder, and leave the user's own Numba code as it was."""
    import numba

    config: Any = numba.config
    with _lock:
        previous = config.CACHE_DIR
        folder = _cache_folder()
        config.CACHE_DIR = str(folder or previous)
        try:
            yield folder is not None
        finally:
            config.CACHE_DIR = previous


def _compiled_sources() -> Iterator[Path]:
    for pattern in ("simd/*.py", "kernels/*.py", "quants/*.py", "runtime/interpreter.py"):
        yield from Path(__file__).parents[1].glob(pattern)


@functools.cache
def _cache_folder() -> Path | None:
    """Numba watches only a function's own file, so the folder's name covers all the kernels."""
    import numba

    digest = hashlib.sha256(repr((numba.__version__, sorted(target_features()))).encode())
    for source in [Path(__file__), *sorted(_compiled_sources())]:
        digest.update(source.read_bytes())
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder() / "kernels")
    folder = root / digest.hexdigest()[:16]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None
