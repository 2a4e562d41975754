"""What is compiled, and when."""

import pytest
from numba.core import event

import cflow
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


def test_knobs_never_compile(shipped):
    with cflow.Engine(shipped) as engine:
        engine.logits([1])
    loaded = callback.cache_info().currsize
    with event.install_recorder("numba:run_pass") as passes:
        for number, tile in enumerate([(8, 32), (256, 1024), "row_major"], 1):
            model = shipped.replace(dense_delay=number, expert_delay=2 * number, top_k=2 * number)
            with cflow.Engine(model, tile=tile, threads=number, schedule="barrier") as engine:
                list(engine.generate("Once upon a time there was", max_tokens=3))
    assert not passes.buffer
    assert callback.cache_info().currsize == loaded
