"""A loop over tuples that is unrolled while compiling, so that every member stays in a register."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core.cgutils import unpack_tuple
from numba.extending import intrinsic


def _each(typing: Any, function: Any, tuples: Any, shared: Any) -> Any:
    """each(f, (xs, ys), (a, b)) is (f(xs[0], ys[0], a, b), f(xs[1], ys[1], a, b), ...)."""
    kinds = [*(members[0] for members in tuples), *shared]
    signature = typing.resolve_function_type(function, tuple(kinds), {})
    result = types.UniTuple(signature.return_type, len(tuples[0]))

    def generate(context: Any, b: Any, _: Any, values: Any) -> Any:
        columns = [unpack_tuple(b, members) for members in unpack_tuple(b, values[1])]
        call, results = context.get_function(function, signature), []
        for row in zip(*columns, strict=True):
            given = zip([*row, *unpack_tuple(b, values[2])], kinds, signature.args, strict=True)
            results.append(call(b, [context.cast(b, *argument) for argument in given]))
        return context.make_tuple(b, result, results)

    return result(function, tuples, shared), generate


each: Callable[..., Any] = intrinsic(_each)
