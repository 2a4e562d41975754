"""A copy of a user's Numba function whose source and compiled code are sure to agree.

Numba builds the values of globals into the code that it compiles, and a notebook may have changed
one since. A trace of the source would then check, and count, another loop than the one that is run.
"""

import operator
from types import CellType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import numba
from numba.extending import is_jitted

from cflow.simd.fingerprint import names_in

# A function -> the values that its latest copy was made with, and that copy
_copies: WeakKeyDictionary[Any, tuple[list[Any], Any]] = WeakKeyDictionary()


def fresh_copy(function: Any, callers: tuple[Any, ...] = ()) -> Any:
    """The function, and those that it calls, with the values that their globals have now."""
    source = function.py_func

    def fresh(value: Any) -> Any:
        is_callee = is_jitted(value) and value not in (function, *callers)
        return fresh_copy(value, (function, *callers)) if is_callee else value

    known = source.__globals__
    used = {name: fresh(known[name]) for name in names_in(source.__code__) if name in known}
    enclosed = [fresh(cell.cell_contents) for cell in source.__closure__ or ()]
    values = [*used.values(), *enclosed]
    earlier, copy = _copies.get(function, ([], None))
    if copy is None or len(values) != len(earlier) or not all(map(operator.is_, values, earlier)):
        cells = tuple(map(CellType, enclosed))
        python = FunctionType(source.__code__, known | used, None, source.__defaults__, cells)
        declared = None if function._can_compile else function.nopython_signatures  # noqa: SLF001
        copy = numba.jit(declared, locals=function.locals, **function.targetoptions)(python)
        _copies[function] = values, copy
    return copy
