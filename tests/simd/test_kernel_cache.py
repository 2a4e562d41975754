"""The kernel cache never serves code that is damaged or out of date."""

import importlib.util
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from numba.core import event
from numba.core.registry import cpu_target

from cflow.simd import cache, compiler, jit
from cflow.simd.fingerprint import fingerprint
from cflow.simd.jit import callback, jitted

SOURCES = {
    "toy_constants": "DIRECT = 1\nDOTTED = 20\nUNUSED = 0\n",
    "toy_helpers": """
from cflow.simd.vector import helper

@helper
def shift(x):
    'Adds a constant.'
    return x + 300
""",
    "toy_kernel": """
import toy_constants
from toy_constants import DIRECT
from toy_helpers import shift

def kernel(x):
    return shift(x) + DIRECT + toy_constants.DOTTED
""",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a kernel from outside the package afresh, as a new process would."""
    for name, source in SOURCES.items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))

    def forget():
        for name in SOURCES:
            sys.modules.pop(name, None)

    def load():
        forget()
        return importlib.import_module("toy_kernel").kernel

    yield load
    forget()


def result_and_whether_compiled(wrap, kernel):
    with event.install_recorder("numba:run_pass") as passes:
        return wrap(kernel)(0), bool(passes.buffer)


def as_callback(kernel):
    return callback(kernel).ctypes


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 4]) + data[middle + 1 :]


@pytest.mark.parametrize("wrap", [as_callback, jitted])
def test_a_damaged_file_is_compiled_again_once(tmp_path, load, wrap):
    assert result_and_whether_compiled(wrap, load()) == (321, True)
    for damage in (lambda data: b"", lambda data: data[: len(data) // 2], flip_a_bit):
        for path in (tmp_path / "cache").rglob("*.kernel"):
            path.write_bytes(damage(path.read_bytes()))
        assert result_and_whether_compiled(wrap, load()) == (321, True)
        assert result_and_whether_compiled(wrap, load()) == (321, False)


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("toy_constants", "DIRECT = 1", "DIRECT = 2", (322, True)),
        ("toy_constants", "DOTTED = 20", "DOTTED = 30", (331, True)),
        ("toy_helpers", "300", "400", (421, True)),
        ("toy_constants", "UNUSED = 0", "UNUSED = 1", (321, False)),
        ("toy_helpers", "    return", "    # A comment.\n    return", (321, False)),
        ("toy_helpers", "Adds a constant", "Is documented anew", (321, False)),
        ("toy_kernel", "def kernel", "# A comment.\ndef kernel", (321, False)),
    ],
)
def test_an_edit_elsewhere_compiles_again_if_it_matters(tmp_path, load, file, old, new, expected):
    assert result_and_whether_compiled(as_callback, load()) == (321, True)
    (tmp_path / f"{file}.py").write_text(SOURCES[file].replace(old, new))
    assert result_and_whether_compiled(as_callback, load()) == expected


def test_the_key_sees_through_closures_tables_and_operations():
    from cflow.simd.vector import operation

    def variant(table, width):
        @operation
        def emit():
            return width

        return lambda: (table, emit)

    variants = [([1], 8), ([1], 16), ([2], 8), (np.arange(2000), 8), (np.arange(2000) % 1999, 8)]
    keys = [fingerprint(variant(*arguments)) for arguments in variants]
    assert len(set(keys)) == len(variants)
    assert fingerprint(variant([1], 8)) == keys[0]


def test_the_key_sees_the_order_of_fields_in_a_record_within_a_record():
    def record(*names):
        inner = NamedTuple("Inner", [(name, int) for name in names])
        return NamedTuple("Outer", [("inner", inner)])

    assert fingerprint(record("a", "b")) == fingerprint(record("a", "b"))
    assert fingerprint(record("a", "b")) != fingerprint(record("b", "a"))


def test_a_first_constant_that_is_no_docstring_counts():
    assert fingerprint(lambda: ["a" for _ in "x"]) != fingerprint(lambda: ["b" for _ in "x"])


def test_comments_in_a_real_kernel_file_change_no_key(tmp_path):
    from cflow.blocks.embedding import kernel as embedding

    def keys(source):
        (tmp_path / "copy.py").write_text(source, encoding="utf-8")
        spec = importlib.util.spec_from_file_location("copy_of_embedding", tmp_path / "copy.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return [jit.symbol_of(module.embed_kernel(quant)) for quant in ("f32", "q4_0")]

    def edited(old, new):
        assert old in source
        return keys(source.replace(old, new))

    source = Path(embedding.__file__).read_text(encoding="utf-8")
    floats, quantised = keys(source)
    assert edited("\n    lane = ", "\n    # A comment.\n    lane = ") == [floats, quantised]
    assert edited('"""Where the panel', '"""Says where the panel') == [floats, quantised]
    changed = edited("range(code_bytes // 4)", "range(code_bytes // 2)")
    assert changed[0] == floats and changed[1] != quantised


def test_a_kernel_that_is_claimed_is_awaited_and_not_compiled_twice(load):
    kernel = load()
    symbol = jit.symbol_of(kernel)
    code, results = compiler.machine_code(kernel, symbol, jit.target_features()), []
    waiter = threading.Thread(
        target=lambda: results.append(result_and_whether_compiled(as_callback, kernel))
    )
    with cache.claim(symbol, 0):  # a second lock on the file is like that of another process
        jit.compile_unless_claimed(kernel)
        assert jit.needs_compiling(kernel)
        waiter.start()
        while waiter.is_alive() and not jit.kernels_in_progress():
            time.sleep(0.01)
        cache.write(symbol, code)
    waiter.join()
    assert results == [(321, False)]


def test_a_claim_that_is_never_given_up_only_delays(load, monkeypatch):
    monkeypatch.setattr(jit, "_PATIENCE_SECONDS", 0.05)
    kernel = load()
    with cache.claim(jit.symbol_of(kernel), 0):
        assert result_and_whether_compiled(as_callback, kernel) == (321, True)


def test_two_cpus_that_list_the_same_features_share_no_code(load, monkeypatch):
    """As when an old and a new ARM computer have one home folder."""
    codegen = cpu_target.target_context.codegen()
    triple, _, features = codegen.magic_tuple()

    def symbol_on(name):
        monkeypatch.setattr(type(codegen), "magic_tuple", lambda _: (triple, name, features))
        return jit.symbol_of(load())

    assert symbol_on("neoverse-n1") == symbol_on("neoverse-n1") != symbol_on("neoverse-v1")
