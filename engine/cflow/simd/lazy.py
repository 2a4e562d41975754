"""The vector layer, for files that must be importable without Numba, which is slow to import.

    from cflow.simd import lazy as v

    @v.helper
    def low_nibbles(address): return v.load(v.I32x8, address) & 0x0F0F0F0F

`v.load` is `vector.load`, but it is looked up only when a kernel is compiled. Whoever makes a
kernel from such helpers calls `register_helpers` first.
"""

import importlib
from collections.abc import Callable
from typing import Any

from cflow.host.threads import fork_safe_lock

Vec = Any
_unregistered: list[Callable[..., Any]] = []
_lock = fork_safe_lock()


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    _unregistered.append(function)
    return function


def register_helpers() -> None:
    from cflow.simd import vector

    with _lock:
        while _unregistered:
            vector.helper(_unregistered[0])
            del _unregistered[0]  # only now, so that Ctrl-C cannot lose one


def __getattr__(name: str) -> Any:
    if name.startswith("_"):  # Python asks every module for names such as __path__
        raise AttributeError(name)
    return getattr(importlib.import_module("cflow.simd.vector"), name)
