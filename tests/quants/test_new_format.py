"""A format that is one file and a line in the table works everywhere."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

import cflow
import kernel_checks
import toy_q3
from cflow.formats.gguf.export import export_gguf
from cflow.host.machine import check_machine
from cflow.kernels import reference
from cflow.model.isolated import one_matrix
from cflow.quants import q4_0
from cflow.quants.formats import QUANTS, quantise

MACHINE = "xeon-e5-2650"


@pytest.fixture(autouse=True)
def _line_in_the_table(monkeypatch):
    monkeypatch.setitem(QUANTS, "q3", toy_q3.QUANT)


def test_weights_on_its_grid_survive_encoding():
    integers = np.random.default_rng(0).integers(-4, 4, (8, 96))
    integers[:, ::32] = -4
    weights = (0.25 * integers).astype(np.float32)
    np.testing.assert_array_equal(quantise(weights, "q3").floats(96), weights)


def test_its_kernels_match_numpy():
    kernel_checks.check_quantised_matvecs(quants=["q3"])


@pytest.mark.parametrize("activations", ["int8", "f32"])
def test_its_embedding_and_head_match_numpy(activations):
    spec = one_matrix(rows=72, columns=100)
    model, ids = cflow.random_model(spec, quant="q3"), [3, 70, 9, 0, 44]
    tensors, source = spec.graph.tensors, model.weights.source
    table = source.blocks(tensors["embedding"], None)
    x = table.floats(100)[ids]
    x = x / np.sqrt((x * x).mean(1, keepdims=True) + spec.norm_eps)
    x = x * source.floats(tensors["head.norm"])
    expected = [reference.matvec(table, token, activations) for token in x]
    with cflow.Engine(model, activations=activations, tile=(16, 64)) as engine:
        np.testing.assert_allclose(engine.logits(ids), expected, atol=1e-4)


@pytest.mark.parametrize("activations", ["int8", "f32"])
def test_a_whole_model_gives_the_bits_of_the_same_integers_in_q8_0(activations, tmp_path):
    toy = cflow.random_model(cflow.preset("arch2_4_combined", size="tiny", layers=3), quant="q3")
    cflow.save(toy, tmp_path / "toy.cflow")
    results = []
    for model in (cflow.load(tmp_path / "toy.cflow"), toy.replace(quant="q8_0")):
        with cflow.Engine(model, activations=activations, tile=(16, 64), read_streams=2) as engine:
            decoded = [t.id for t in engine.generate([5], max_tokens=6, stop_at_eos=False)]
            results.append((engine.logits(list(range(9))).tolist(), decoded))
    assert results[0] == results[1]


def test_traffic_counts_it():
    spec = one_matrix(rows=1024, columns=512)
    matrix_and_one_row, norm = (1024 + 1) * 16 * 14, 4 * 512
    assert cflow.traffic(spec, bits=3).streamed_bytes == matrix_and_one_row + norm
    standard = cflow.preset("standard")
    assert cflow.traffic(standard, bits=3).layer_bytes == cflow.traffic(standard).layer_bytes * 0.75


def test_the_cache_simulator_counts_it():
    found = cflow.matvec_misses(1024, 512, quant="q3", machine=MACHINE)
    assert found.by_cause["weights"][-1] == 1024 * 16 * 14 // 64


@pytest.mark.parametrize("activations", ["int8", "f32"])
def test_the_cost_model_counts_it(activations):
    spec, options = one_matrix(rows=65536, columns=4096), {"activations": activations, "threads": 1}
    slow_memory = check_machine(MACHINE).replace(core_gb_per_second=0.01)
    toy, usual = (
        cflow.predict(spec, quant=quant, machine=slow_memory, **options).seconds
        for quant in ("q3", "q4_0")
    )
    assert toy / usual == pytest.approx(14 / 18, rel=0.02)


def test_a_format_is_not_mistaken_for_another_of_the_same_size(monkeypatch):
    """Q4_0's bytes with another zero point, declared wide so that they take the byte kernels."""
    other = dataclasses.replace(q4_0.QUANT, name="other", bits=7, zero_point=5)
    monkeypatch.setitem(QUANTS, "other", other)
    kernel_checks.check_quantised_matvecs(["int8"], ["other"])
    spec = one_matrix(rows=4096, columns=4096)
    before, after = (cflow.predict(spec, quant=q, machine=MACHINE) for q in ("q4_0", "other"))
    assert before.seconds == after.seconds  # it has no speed of its own yet
    machine = check_machine(MACHINE)
    rates = machine.speeds.kernel_gb_per_second | {"other × int8": 0.05}
    speeds = dataclasses.replace(machine.speeds, kernel_gb_per_second=rates)
    machine = dataclasses.replace(machine, speeds=speeds)
    assert cflow.predict(spec, quant="q4_0", machine=machine).seconds == before.seconds
    assert cflow.predict(spec, quant="other", machine=machine).seconds > 10 * before.seconds


def test_what_it_does_not_supply_is_refused(tmp_path):
    llama = cflow.ModelSpec(
        width=64, layers=1, vocab_size=64, heads=2, dense_width=64, activation="swiglu"
    )
    model = cflow.random_model(llama, quant="q3")
    with pytest.raises(cflow.CflowError, match="q3 weights have no row-major kernel"):
        cflow.Engine(model, tile="row_major")
    with pytest.raises(cflow.CflowError, match="GGUF has no type for q3"):
        export_gguf(model, tmp_path / "toy.gguf")


@pytest.mark.slow
def test_a_format_outside_the_package_is_cached_until_it_is_edited(
    run_python, tmp_path, monkeypatch
):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    program = """
        import kernel_checks, my_format
        from cflow.kernels.arithmetic import arithmetic_of
        from cflow.kernels.panels import tile_kernel
        from cflow.quants.formats import QUANTS
        from cflow.simd.jit import needs_compiling

        QUANTS["q3"] = my_format.QUANT
        print(int(not needs_compiling(tile_kernel(arithmetic_of("q3", "int8")))))
        kernel_checks.check_quantised_matvecs(["int8"], ["q3"])
    """
    source = Path(toy_q3.__file__).read_text(encoding="utf-8")
    (tmp_path / "my_format.py").write_text(source, encoding="utf-8")
    assert [int(run_python(program)) for _ in range(2)] == [0, 1]
    # The high bit is now stored inverted, so stale kernels would give wrong sums.
    edited = source.replace("packed[..., 8:] >>", "~packed[..., 8:] >>")
    edited = edited.replace("(high >> k & 0x", "((high ^ -1) >> k & 0x")
    (tmp_path / "my_format.py").write_text(edited, encoding="utf-8")
    assert int(run_python(program)) == 0


def test_the_table_of_formats_needs_no_numba(run_python):
    program = "import sys, cflow; cflow.load('standard'); print('numba' in sys.modules)"
    assert run_python(program).strip() == "False"
