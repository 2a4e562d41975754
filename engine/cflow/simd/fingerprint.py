"""A hash of everything that a function's machine code can come from.

Numba compiles in the helpers that a function calls and the values of the constants that they
name, wherever those are defined. But its cache watches only the function's own file. So this
module follows the names as the compiler does, and nobody has to keep a list of files. It hashes
bytecode and not text, so a comment, a reworded docstring or an edit to another function compiles
nothing again.
"""

import dis
import hashlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

# The walk stops at these. The cache's key has the versions of Python, Numba and NumPy.
_LIBRARIES = sys.stdlib_module_names | {"numba", "llvmlite", "numpy"}
_FIRST_CONSTANT_LOADS = {int.from_bytes((kind, 0), sys.byteorder) for kind in dis.hasconst}
_PLAIN_TYPES = int, float, str, bytes, np.generic


def fingerprint(function: Any) -> str:
    """A hash that is the same in every process, until something that `function` depends on
    changes."""
    return _digest([_VECTOR_LAYER, *_Walk(function).facts])


def _digest(facts: list[object]) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()


class _Walk:
    """One walk through the objects that a value refers to. Its `facts` describe them all, in a
    fixed order and without addresses."""

    def __init__(self, value: Any) -> None:
        self._numbers: dict[object, int] = {}  # of what was visited, since references form cycles
        self.facts: list[object] = []
        self._visit(value)

    def _visit(self, value: Any, names: tuple[str, ...] = ()) -> None:
        """`names` are those that the code at hand uses. They say which parts of a module matter."""
        note = self.facts.append
        if value is None or isinstance(value, _PLAIN_TYPES):
            note(repr(value))
        elif isinstance(value, tuple | list):
            note((len(value), getattr(value, "_fields", None)))
            for member in value:
                self._visit(member, names)
        elif isinstance(value, np.ndarray):
            note((value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()))
        elif isinstance(value, set | frozenset):
            note(sorted(repr(_Walk(member).facts) for member in value))
        elif isinstance(value, Mapping):
            self._visit(list(value.items()), names)
        elif isinstance(value, CodeType):
            note((value.co_code, value.co_names, value.co_varnames, value.co_argcount))
            self._visit(_without_docstring(value))
        else:
            identity = id(value), names if isinstance(value, ModuleType) else ()
            if identity in self._numbers:
                note(self._numbers[identity])
            else:
                self._numbers[identity] = len(self._numbers)
                self._visit(*_parts(value, names))


def _parts(value: Any, names: tuple[str, ...]) -> tuple[object, tuple[str, ...]]:
    """What an object is made of, and the names that are in use there."""
    if isinstance(value, ModuleType):
        return (value.__name__ if _in_library(value.__name__) else _pick(vars(value), names)), names
    if isinstance(value, FunctionType) and not _in_library(value.__globals__.get("__name__", "")):
        names = tuple(names_in(value.__code__))
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        defaults = value.__defaults__, value.__kwdefaults__
        return (value.__code__, closure, defaults, _pick(value.__globals__, names)), names
    if isinstance(value, type):
        if _in_library(value.__module__):
            return value.__qualname__, ()
        members = {name: v for name, v in vars(value).items() if not name.startswith("__")}
        hints = getattr(value, "__annotations__", {})  # `read` lays out memory by them
        records = [hint for hint in hints.values() if hasattr(hint, "_fields")]
        return (value.__qualname__, value.__bases__, repr(hints), records, members), ()
    # Intrinsics, cached functions, methods, properties and partial functions each wrap a function.
    wrapping = ("__wrapped__", "__func__", "__self__", "fget", "func", "args", "keywords")
    if wrapped := [getattr(value, name) for name in wrapping if hasattr(value, name)]:
        return (getattr(value, "__name__", None), wrapped), names
    if is_dataclass(value):
        return (type(value), [getattr(value, field.name) for field in fields(value)]), names
    if " at 0x" not in (text := str(value)):  # such as a type of Numba's or LLVM's
        return (type(value), text), names
    if _in_library(type(value).__module__):
        return getattr(value, "__qualname__", type(value)), ()
    return (type(value), getattr(value, "__dict__", None)), names


def _without_docstring(code: CodeType) -> tuple[object, ...]:
    """The code's constants but for its docstring, which is the first of them, and which no
    instruction loads."""
    instructions = memoryview(code.co_code).cast("H")  # each is its kind, and then an index
    loads_first = not _FIRST_CONSTANT_LOADS.isdisjoint(instructions)
    return code.co_consts if loads_first else code.co_consts[1:]


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that it names, also in the functions inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def _pick(namespace: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: namespace[name] for name in names if name in namespace}


def _in_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _module_facts(name: str) -> list[object]:
    """The facts of a module's bytecode, without importing it."""
    spec: Any = importlib.util.find_spec(name)
    return _Walk(spec.loader.get_code(name)).facts


# Operators on vectors are registered with Numba, so no name leads to them, nor to the compiler.
# Their files are read now, since they may be edited before the first kernel is compiled.
_VECTOR_LAYER = _digest([_module_facts(f"cflow.simd.{name}") for name in ("vector", "compiler")])
