"""The engine against the equations, on every vector path that this CPU can run."""

from itertools import product

import numpy as np
import pytest

from cflow.simd.jit import target_features
from equations import assert_engine_matches, random_case
from kernel_checks import check_fp16_conversions, check_quantised_matvecs


@pytest.mark.parametrize("seed", range(30))
def test_random_specs_match_the_equations(seed):
    assert_engine_matches(
        random_case(seed), schedule=["dataflow", "barrier", "decoupled"][seed // 3 % 3]
    )


@pytest.mark.parametrize("routing", ["post_dense", "pre_dense"])
def test_every_pair_of_delays_matches_the_equations(routing):
    for dense, expert in product(range(4), repeat=2):
        assert_engine_matches(
            random_case(3, layers=3, dense_delay=dense, expert_delay=expert, routing=routing)
        )


def test_quantised_kernels_match_numpy():
    check_quantised_matvecs()


def test_fp16_conversions_match_numpy():
    check_fp16_conversions()


def test_exp_and_activations_are_accurate():
    import math

    from cflow.simd import maths
    from cflow.simd.jit import callback
    from cflow.simd.vector import F32x32, load, store

    def apply(address, count, function):
        for at in range(address, address + 4 * count, 128):
            store(at, maths.activate(function, load(F32x32, at)))
        return 0

    x = np.linspace(-100, 100, 32 * 500)
    exact = {
        "relu": np.maximum(x, 0),
        "silu": x / (1 + np.exp(-x)),
        "gelu": x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
        "gelu_tanh": x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    }
    for name, expected in exact.items():
        values = x.astype(np.float32)
        callback(apply).ctypes(values.ctypes.data, len(values), maths.FUNCTIONS.index(name))
        np.testing.assert_allclose(values, expected, atol=2e-6, rtol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "cpu", "features"),
    [
        ("portable", "generic", ""),
        ("avx2", "haswell", "+avx2,+fma,+f16c"),
        ("avx_vnni", "haswell", "+avx2,+fma,+f16c,+avxvnni"),
    ],
)
def test_other_vector_paths(run_python, path, cpu, features):
    if not {feature[1:] for feature in features.split(",") if feature} <= target_features():
        pytest.skip(f"this CPU cannot run {path}")
    program = f"import kernel_checks; kernel_checks.check_path(whole={path == 'portable'})"
    assert run_python(program, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features).strip() == path


@pytest.mark.slow
def test_the_portable_path_with_a_byte_shuffle(run_python):
    if "ssse3" not in target_features():
        pytest.skip("this CPU has no SSSE3")
    program = "import kernel_checks as k; k.check_gguf_formats(['int8'], ['iq4_nl']); print('ok')"
    assert run_python(program, NUMBA_CPU_NAME="core2", NUMBA_CPU_FEATURES="+ssse3").strip() == "ok"


@pytest.mark.slow
def test_the_vnni_path_with_its_instruction_emulated(run_python, tmp_path):
    program = "import emulated_vnni; emulated_vnni.check()"
    assert run_python(program, NUMBA_CACHE_DIR=str(tmp_path)).strip() == "128"
