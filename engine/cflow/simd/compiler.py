"""From Python to machine code: Numba translates each function, and LLVM optimises a whole kernel.

A kernel is written as many small helpers, which are all inlined into it. Numba would optimise each
helper and make machine code of it, and then do so again inside every function that calls it. That
was most of the wait for a first token. Here a helper stops at unoptimised LLVM IR.
"""

import copy
import functools
import inspect
import pickle
from collections.abc import Callable
from typing import Any

from numba import njit, typeof, types
from numba.core import compiler, serialize, typed_passes, typing, untyped_passes
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from cflow.simd import lazy


class _Whole(JITCodeLibrary):
    """LLVM IR that is optimised only as a whole, once the helpers have been inlined."""

    def _optimize_functions(self, module: Any) -> None:
        pass


class _Helper(_Whole):
    """LLVM IR that is only ever linked into other code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Operator(types.Function):
    """An operator that remembers its result types. Numba types `a + b` by trying some twenty rules,
    with those for NumPy's arrays first, and it does so several times for each `+` in the source."""

    def __init__(self, templates: Any) -> None:
        super().__init__([rule for rule in templates if not rule.__module__.endswith("npydecl")])
        self._answers: dict[tuple[Any, ...], Any] = {}

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        key = tuple(arguments)
        if key not in self._answers:
            self._answers[key] = super().get_call_type(context, arguments, keywords)
        return self._answers[key]


class _Typing(typing.Context):
    """A typing context whose operators are `_Operator`s."""

    def _lookup_global(self, value: Any) -> Any:
        kind = super()._lookup_global(value)
        is_operator = getattr(value, "__module__", None) == "_operator"
        return _operator(kind) if is_operator and type(kind) is types.Function else kind


@functools.cache
def _operator(kind: Any) -> _Operator:
    return _Operator(kind.templates)


@functools.cache
def _contexts() -> tuple[Any, Any]:
    """Views of Numba's own two contexts, so that the user's Numba code is compiled as ever."""
    cpu_target.target_context.refresh()
    typing_context = copy.copy(cpu_target.typing_context)
    typing_context.__class__ = _Typing
    return typing_context, cpu_target.target_context.subtarget(typing_context=typing_context)


class _Pipeline(compiler.CompilerBase):
    """Numba's passes, without those for arrays, closures and `with`, which kernels never use.
    Nor is there one that frees variables, since a kernel holds only numbers."""

    def define_pipelines(self) -> list[PassManager]:
        manager = PassManager("kernel")
        manager._ENFORCING = False  # noqa: SLF001 - it would analyse the code anew after each pass
        for numba_pass in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.GenericRewrites,  # makes `codes[0]` an index that is a constant
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            manager.add_pass(numba_pass)
        manager.finalize()
        return [manager]


def _translate(function: Any, arguments: tuple[Any, ...], library: Any, *, for_c: bool) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.forceinline = True
    flags.no_cfunc_wrapper = not for_c
    flags.error_model = "numpy"  # a division by zero raises nothing, so it needs no check
    result = types.int64 if for_c else None
    return compiler.compile_extra(
        *_contexts(), function, arguments, result, flags, {}, library, _Pipeline
    )


def helper(function: Any) -> Any:
    """Make a function callable from kernels. It stays an ordinary function for Python."""
    parameters = inspect.signature(function)

    @functools.cache
    def translated(arguments: tuple[Any, ...]) -> Any:
        library = _Helper(cpu_target.target_context.codegen(), function.__qualname__)
        return _translate(function, arguments, library, for_c=False)

    class Typing(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            in_order = parameters.bind(*arguments, **keywords).args
            return translated(in_order).signature.replace(pysig=parameters)

    infer_global(function, types.Function(Typing))

    @lower_builtin(function, types.VarArg(types.Any))
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        code = translated(signature.args)
        context.add_linking_libs([code.library])
        return context.call_internal(builder, code.fndesc, signature, values)

    return function


@functools.cache
def _code_generator(features: frozenset[str]) -> Any:
    """Numba's code generator, or one like it that also has those of `features` which Numba's does
    not list.

    LLVM aborts the process on an instruction that its target lacks. The CPU's name may imply the
    feature, but an Arm CPU that is newer than LLVM is only called "generic".
    """
    usual = cpu_target.target_context.codegen()
    listed = [feature for feature in usual.magic_tuple()[2].split(",") if feature]
    unlisted = sorted({f"+{feature}" for feature in features} - set(listed))

    class Extended(JITCPUCodegen):
        def _customize_tm_features(self) -> str:
            return ",".join(listed + unlisted)

    return Extended("cflow") if unlisted else usual


@global_compiler_lock
def machine_code(function: Callable[..., int], symbol: str, features: frozenset[str]) -> bytes:
    """`function` as C code from 64-bit integers to one, in a form that `load` takes."""
    lazy.register_helpers(helper)
    library = _Whole(_code_generator(features), function.__qualname__)
    library.enable_object_caching()
    arguments = (types.int64,) * function.__code__.co_argcount
    names = _translate(function, arguments, library, for_c=True).fndesc
    library.get_function(names.mangled_name).linkage = "internal"  # only its C wrapper is kept
    library.get_function(names.llvm_cfunc_wrapper_name).name = symbol
    return pickle.dumps(library.serialize_using_object_code())


@global_compiler_lock
def load(code: bytes, symbol: str) -> int:
    """The function's address. It stays valid until the process ends."""
    library = cpu_target.target_context.codegen().unserialize_library(pickle.loads(code))
    return int(library.get_pointer_to_function(symbol))


def _dispatcher(function: Any) -> Any:
    return njit(nogil=True, error_model="numpy")(function)


@global_compiler_lock
def array_code(function: Any, arguments: tuple[Any, ...]) -> bytes:
    """`function` as Numba's own pipeline compiles it, in a form that `load_array_code` takes.

    Numba's own cache would run a damaged file, and would miss an edit to a constant elsewhere.
    """
    dispatcher, signature = _dispatcher(function), tuple(map(typeof, arguments))
    dispatcher.compile(signature)
    result = dispatcher.overloads[signature]
    assert not result.library.has_dynamic_globals, "an address of this process cannot be cached"
    return bytes(serialize.dumps(result._reduce()))  # noqa: SLF001


@global_compiler_lock
def load_array_code(code: bytes, function: Any) -> Any:
    """A Numba function that has that code, and that Python can call."""
    dispatcher, context = _dispatcher(function), cpu_target.target_context
    context.refresh()
    result = compiler.CompileResult._rebuild(context, *pickle.loads(code))  # noqa: SLF001
    dispatcher.add_overload(result)
    return dispatcher
