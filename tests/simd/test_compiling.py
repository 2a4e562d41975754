"""What is compiled, and when."""

import io
import pickle
import textwrap

import pytest
from numba.core import event

import cflow
from cflow.plan.planner import make_plan
from cflow.runtime import precompile
from cflow.runtime.options import options_for
from cflow.simd.jit import callback

EVERY_KERNEL = """
import warnings
from numba.core import event
import cflow

warnings.simplefilter("ignore")
variants = [("f32", {}), ("ternary", {"ternary_kernel": "lookup"})] + [
    (quant, {"activations": activations})
    for quant in ("q4_0", "q8_0", "ternary")
    for activations in ("int8", "f32")
]
with event.install_recorder("numba:run_pass") as passes:
    for name in ("arch2_4_combined", "ssm_ternary_moe"):
        spec = cflow.preset(name, size="tiny")
        cflow.misses(spec)
        for quant, options in variants:
            model = cflow.random_model(spec, quant=quant)
            with cflow.Engine(model, read_streams=2, **options) as engine:
                list(engine.generate([1, 2, 3, 4, 5], max_tokens=2))
print(sorted({step.data["qualname"] for _, step in passes.buffer}))
"""


@pytest.mark.slow
def test_a_second_process_compiles_nothing(run_python):
    run_python(EVERY_KERNEL)
    assert run_python(EVERY_KERNEL).strip() == "[]"


def test_only_a_change_to_row_major_compiles(shipped):
    """The workbench compiles that beforehand: see tests/workbench/test_warm_up.py."""

    def use(model, **options):
        with cflow.Engine(model, **options) as engine:
            list(engine.generate("Once upon a time there was", max_tokens=3))

    use(shipped)
    loaded = callback.cache_info().currsize
    with event.install_recorder("numba:run_pass") as passes:
        for number, tile in enumerate([(8, 32), (256, 1024), (64, 64)], 1):
            model = shipped.replace(dense_delay=number, expert_delay=2 * number, top_k=2 * number)
            use(model, tile=tile, threads=number, schedule="barrier")
    assert not passes.buffer
    assert callback.cache_info().currsize == loaded


# The start of a program whose cache lacks a few small kernels, on a computer with two cores.
ALMOST_WARM = """
import os
import psutil
import cflow
from cflow.runtime import precompile
from cflow.runtime.options import options_for
from cflow.plan.planner import make_plan
from cflow.simd import cache, compiler, jit

model = cflow.load("arch2_4_combined")
plan = make_plan(model.spec.graph, model.layout(), options_for(model))
kernels = precompile.kernels_of(plan)
codes = {jit.symbol_of(kernel): cache.read(jit.symbol_of(kernel)) for kernel in kernels}
os.environ["NUMBA_CACHE_DIR"] = "cache"
for symbol, code in codes.items():
    if not symbol.startswith(("serve_", "add_to_", "mix_")):
        cache.write(symbol, code)
precompile.usable_cores, precompile._KERNELS_EACH = lambda: 2, 1
"""


@pytest.fixture
def run_almost_warm(run_python, shipped):
    cflow.Engine(shipped).close()
    return lambda program: run_python(ALMOST_WARM + textwrap.dedent(program)).splitlines()


def test_a_child_compiles_what_is_missing(run_almost_warm, shipped):
    children, logits, left = run_almost_warm("""
        compiler.machine_code = None  # this process cannot
        with precompile.compiling(model.spec.graph, plan):
            print(len(psutil.Process().children()))
            for child in psutil.Process().children():
                child.wait()
        print(cflow.Engine(model).logits([7]).tolist())
        print(psutil.Process().children())
    """)
    with cflow.Engine(shipped) as engine:
        assert (children, logits, left) == ("1", str(engine.logits([7]).tolist()), "[]")


def test_ctrl_c_leaves_no_child_and_a_dead_child_loses_nothing(run_almost_warm):
    assert run_almost_warm("""
        try:
            with precompile.compiling(model.spec.graph, plan):
                print(len(psutil.Process().children()))
                raise KeyboardInterrupt
        except KeyboardInterrupt:
            print(len(psutil.Process().children()))
        with precompile.compiling(model.spec.graph, plan):
            psutil.Process().children()[0].kill()
        print(any(map(jit.needs_compiling, kernels)))
    """) == ["1", "0", "False"]


def test_no_child_starts_without_a_core_memory_or_a_cache(shipped, monkeypatch, tmp_path):
    plan = make_plan(shipped.spec.graph, shipped.layout(), options_for(shipped))
    (tmp_path / "file").touch()

    def children(cores=4, room_bytes=10**10, folder="cache", kernels=20):
        monkeypatch.setattr(precompile, "usable_cores", lambda: cores)
        monkeypatch.setattr(precompile, "room_bytes", lambda: room_bytes)
        monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / folder))
        return precompile._children_for(plan, kernels)

    assert (children(), children(room_bytes=4 * 10**8)) == (3, 1)
    assert children(cores=1) == children(folder="file/cache") == children(kernels=2) == 0
    assert children(room_bytes=0) == 0


def test_a_child_imports_nothing_of_the_users():
    with pytest.raises(pickle.UnpicklingError, match="not part of cflow"):
        precompile._OwnClassesOnly(io.BytesIO(pickle.dumps(pytest.approx))).load()
