"""Which instructions the kernels are compiled for. scripts/check_arm.sh runs the Arm ones."""

import platform

import numba
import pytest
from numba.core.codegen import CPUCodegen

from cflow.host import cpu
from cflow.simd import jit


@pytest.mark.parametrize(
    ("linux_lists", "cpu_name", "has_dot_product"),
    [("fp asimd asimddp", None, True), ("fp asimd", None, False), ("asimddp", "generic", False)],
)
def test_linux_is_asked_for_arms_dot_product(monkeypatch, linux_lists, cpu_name, has_dot_product):
    target = "aarch64-unknown-linux-gnu", "generic", "+crc,+neon"
    monkeypatch.setattr(CPUCodegen, "magic_tuple", lambda _: target)
    monkeypatch.setattr(cpu, "read_setting", lambda _: f"Features\t: {linux_lists}")
    monkeypatch.setattr(numba.config, "CPU_NAME", cpu_name)
    monkeypatch.setattr(numba.config, "CPU_FEATURES", None)
    assert ("dotprod" in jit.target_features.__wrapped__()) == has_dot_product


@pytest.mark.slow
@pytest.mark.skipif(
    platform.machine() != "x86_64" or "avx2" not in cpu.cpu_features(), reason="it runs AVX2"
)
def test_a_feature_that_numba_does_not_list_reaches_llvm(run_python, tmp_path):
    """AVX2 stands in for Arm's dot product. LLVM would abort if its target lacked it."""
    program = """
        from cflow.simd import jit
        jit.target_features = lambda: frozenset({"avx2"})
        import kernel_checks
        kernel_checks.check_quantised_matvecs(["int8"], ["q4_0"])
        print(jit.instruction_set())
    """
    assert run_python(program, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path)) == "avx2\n"
