"""The vector layer, for files that must be importable without Numba, which is slow to import.

    from cflow.simd import lazy as v

    @v.helper
    def low_nibbles(address): return v.load(v.I32x8, address) & 0x0F0F0F0F

`v.load` is `vector.load`, but it is looked up only when a kernel is compiled.
"""

import importlib
from collections.abc import Callable
from typing import Any

Vec = Any
_unregistered: list[Callable[..., Any]] = []


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    _unregistered.append(function)
    return function


def register_helpers(register: Callable[[Any], object]) -> None:
    """Hand the helpers that are new to the compiler, which calls this under its lock."""
    while _unregistered:
        register(_unregistered[0])
        del _unregistered[0]  # only now, so that Ctrl-C cannot lose one


def __getattr__(name: str) -> Any:
    if name.startswith("_"):  # Python asks every module for names such as __path__
        raise AttributeError(name)
    return getattr(importlib.import_module("cflow.simd.vector"), name)
