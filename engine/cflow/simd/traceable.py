"""Which of Numba's typed statements `tracing.py` can follow. Any other is refused by name."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import ir

TypeOf = Callable[[str], Any]  # a variable's name -> its Numba type

# The functions that make an array, and whether they fill it.
_FILLING = (np.zeros, np.zeros_like, np.ones, np.ones_like, np.full, np.full_like)
ALLOCATORS: dict[Any, bool] = {f: f in _FILLING for f in (np.empty, np.empty_like, *_FILLING)}
# These take an array, and read none of its elements.
_FUNCTIONS = (len, enumerate, zip, *ALLOCATORS)
_ATTRIBUTES = ("shape", "ndim", "size", "dtype", "strides", "itemsize", "nbytes", "T")
_METHODS = ("reshape", "transpose")
_OPERATIONS = ("cast", "build_tuple", "getiter", "iternext", "pair_first", "pair_second")
# The libraries whose functions of plain numbers read no array.
_LIBRARIES = ("builtins", "math", "cmath", "random", "_operator", "numpy", "numba")
_PLAIN = (types.Number, types.Boolean, types.Dummy, types.ExceptionInstance)
_RANGES = (types.RangeType, types.RangeIteratorType, types.SliceType, types.NumpyNdIndexType)


def refusal(where: str, what: str) -> str:
    return (
        f"{where}: {what} cannot be traced, so the misses would be too low. Use loops that index "
        "arrays, and pass each array as an argument or make it with np.empty or np.zeros."
    )


def holds_memory(kind: Any) -> bool:
    """Whether a value of this type leads to more memory than a few registers hold."""
    if isinstance(kind, types.BaseTuple):
        return any(map(holds_memory, kind))
    if isinstance(kind, types.Pair):
        return holds_memory(kind.first_type)
    if isinstance(kind, types.Optional):
        return holds_memory(kind.type)
    if isinstance(kind, types.BoundFunction):
        return holds_memory(kind.this)
    if isinstance(kind, types.ZipType):
        return any(map(holds_memory, kind.source_types))
    if isinstance(kind, types.EnumerateType):
        return holds_memory(kind.source_type)
    if isinstance(kind, types.UniTupleIter):
        return holds_memory(kind.yield_type)
    return not isinstance(kind, (*_PLAIN, *_RANGES, types.Callable))


def index_of(indexing: Any) -> Any:
    """The variable that holds an index. Numba keeps it apart if the index is a constant."""
    return indexing.index if isinstance(indexing.index, ir.Var) else indexing.index_var


def why_not_traceable(statement: Any, type_of: TypeOf) -> str | None:
    """What the statement does that cannot be followed, or None."""
    value = getattr(statement, "value", None)
    if isinstance(value, ir.Expr) and value.op == "call":
        return _call(value, statement.target, type_of)
    if not any(holds_memory(type_of(each.name)) for each in statement.list_vars()):
        return None
    if isinstance(statement, ir.SetItem | ir.StaticSetItem):
        return _indexing(statement.target, index_of(statement), type_of)
    if isinstance(value, ir.Global | ir.FreeVar):
        return f"the global {value.name}"
    if isinstance(value, ir.Expr):
        return _expression(value, type_of)
    is_only_passed_on = isinstance(statement, ir.Assign | ir.Return)
    return None if is_only_passed_on and isinstance(value, ir.Var | ir.Arg) else "this statement"


def _expression(value: Any, type_of: TypeOf) -> str | None:
    if value.op in ("getitem", "static_getitem"):
        return _indexing(value.value, index_of(value), type_of)
    if value.op == "getattr":
        is_harmless = isinstance(type_of(value.value.name), types.Array | types.BaseTuple)
        return None if is_harmless and value.attr in _ATTRIBUTES + _METHODS else f".{value.attr}"
    if value.op == "exhaust_iter":
        is_known = isinstance(type_of(value.value.name), types.Array | types.BaseTuple)
        return None if is_known else "unpacking this value"
    if value.op == "binop" and value.fn in (operator.is_, operator.is_not):
        return None
    if value.op.startswith("build_") and value.op != "build_tuple":
        return f"a {value.op.removeprefix('build_')}"
    return None if value.op in _OPERATIONS else "an operation on a whole array"


def _indexing(variable: Any, index: Any, type_of: TypeOf) -> str | None:
    kind = type_of(variable.name)
    if isinstance(kind, types.BaseTuple):
        return None
    if not isinstance(kind, types.Array):
        return f"indexing a {kind}"
    key = type_of(index.name)
    parts = key if isinstance(key, types.BaseTuple) else [key]
    is_basic = all(isinstance(part, types.Integer | types.SliceType) for part in parts)
    return None if is_basic else "an index that is neither a whole number nor a slice"


def _call(call: Any, result: Any, type_of: TypeOf) -> str | None:
    callee = type_of(call.func.name)
    if isinstance(callee, types.ObjModeDispatcher | types.ContextManager):
        return "a with block, such as objmode,"
    # A method was judged when it was looked up, and a Numba function is when it is copied.
    if isinstance(callee, types.Dispatcher | types.BoundFunction | types.ExceptionClass):
        return None
    function = callee.instance_type if isinstance(callee, types.NumberClass) else callee
    function = getattr(function, "typing_key", function)
    name = getattr(function, "__name__", str(function))
    if isinstance(function, np.ufunc | types.Number | types.Boolean):
        library = "numpy"
    else:
        library = (getattr(function, "__module__", None) or "numpy").partition(".")[0]
    if not isinstance(callee, types.Function | types.NumberClass) or library not in _LIBRARIES:
        return f"the call of {name}, which is not an @njit function,"
    if any(function is each for each in _FUNCTIONS):
        return None
    takes_memory = any(holds_memory(type_of(each.name)) for each in (*call.list_vars(), result))
    return f"the call of {name}" if takes_memory else None
