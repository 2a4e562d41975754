"""The formats that come from GGUF, with the gguf package as the judge."""

import ctypes

import gguf
import numpy as np
import pytest

import cflow
from cflow.model.isolated import one_matrix
from cflow.quants.formats import QUANTS, Blocks, quantise
from cflow.runtime import options
from cflow.weights.sources import Quantised
from cflow.weights.tiles import pack, unpack
from gguf_converter import llama_cpp
from kernel_checks import (
    GGUF_FORMATS,
    check_gguf_formats,
    check_mxfp4_exponents,
    check_small_pairs,
    random_gguf_rows,
)

every_format = pytest.mark.parametrize("quant", GGUF_FORMATS)
SPEC = cflow.ModelSpec(
    width=256, layers=2, vocab_size=72, heads=8, kv_heads=2, dense_width=256, qkv_bias=True,
    experts=4, expert_width=256, top_k=2, activation="swiglu",
)  # fmt: skip
IDS = [3, 70, 9, 0, 44, 5, 71]


def mixed_model():
    """Q4_K_M's mix in one layer, and three formats within the other's QKV."""
    own = {"attention.0.value": "q6_k", "dense.0.down": "q6_k", "embedding": "q6_k"}
    own |= {"attention.1.query": "q6_k", "attention.1.key": "q4_0"}
    floats = cflow.random_model(SPEC, quant="f32")
    return floats.with_weights(Quantised(floats.weights.source, "q4_k", own))


def run(model, **given):
    with cflow.Engine(model, context=32, **given) as engine:
        sequence = engine.sequence()
        sequence.append(IDS[:-1])
        return sequence.append(IDS[-1:]).copy()


@every_format
def test_it_is_repacked_without_loss_into_few_more_bytes(quant):
    data, expected = random_gguf_rows(quant, rows=40, columns=768)
    matrix = Blocks.from_bytes(quant, data)
    np.testing.assert_array_equal(matrix.floats(768), expected)
    tiled = np.empty(40 * QUANTS[quant].row_bytes(24), np.uint8)
    assert data.size <= tiled.size <= 1.05 * data.size
    for tile in [(8, 32), (16, 288), (128, 256), (24, 4096)]:
        pack(matrix, tile, tiled)
        np.testing.assert_array_equal(unpack(tiled, quant, 40, 24, tile).to_bytes(), data)


@every_format
def test_our_rounding_is_read_by_gguf(quant):
    weights = np.random.default_rng(0).normal(size=(16, 512)).astype(np.float32)
    weights[0], weights[1, :256], weights[2], weights[3] = 0, 0, 1.5, -1.5
    matrix = quantise(weights, quant)
    values = gguf.dequantize(matrix.to_bytes(), gguf.GGMLQuantizationType[quant.upper()])
    np.testing.assert_array_equal(values, matrix.floats(512))
    np.testing.assert_allclose(values[[0, 2, 3]], weights[[0, 2, 3]], rtol=0.07)
    step = 4.5 / 2 ** QUANTS[quant].bits  # 32 normal values span about 4.5 deviations
    coarseness = 1.5 if quant == "mxfp4" else 1.1  # its scales are only powers of two
    assert (values - weights).std() < coarseness * step / np.sqrt(12)


@pytest.mark.parametrize("quant", ["iq4_nl", "iq4_xs", "q3_k", "q2_k"])
def test_a_search_for_scales_loses_as_little_as_llama_cpps(quant):
    weights = (0.02 * np.random.default_rng(0).standard_t(4, size=(64, 512))).astype(np.float32)
    matrix, kind = quantise(weights, quant), gguf.GGMLQuantizationType[quant.upper()]
    theirs = np.empty(matrix.to_bytes().shape, np.uint8)
    arrays = (ctypes.c_void_p(array.ctypes.data) for array in (weights, theirs))
    sizes = map(ctypes.c_int64, (0, *weights.shape))
    llama_cpp().llama_cpp._lib.ggml_quantize_chunk(int(kind), *arrays, *sizes, None)
    their_error = (gguf.dequantize(theirs, kind) - weights).std()
    assert (matrix.floats(512) - weights).std() == pytest.approx(their_error, rel=0.05)


def test_mxfp4_is_rounded_as_gguf_rounds_it():
    """Multiples of a quarter often lie half way between two levels."""
    weights = np.random.default_rng(0).normal(size=(16, 96)).astype(np.float32)
    weights[:8] = np.rint(4 * weights[:8]) / 4
    expected = gguf.quantize(weights, gguf.GGMLQuantizationType.MXFP4)
    np.testing.assert_array_equal(quantise(weights, "mxfp4").to_bytes(), expected)


@pytest.mark.slow
def test_no_activations_overflow_the_sums_of_iq4():
    check_small_pairs()


@pytest.mark.slow
def test_every_exponent_of_mxfp4_is_unpacked_exactly():
    check_mxfp4_exponents()


@pytest.mark.parametrize("quant", ["q5_0", "q5_1"])
def test_five_bits_are_rounded_as_gguf_rounds_them(quant):
    weights = np.random.default_rng(0).normal(size=(16, 96)).astype(np.float32)
    expected = gguf.quantize(weights, gguf.GGMLQuantizationType[quant.upper()])
    np.testing.assert_array_equal(quantise(weights, quant).to_bytes(), expected)


@pytest.mark.slow
@every_format
def test_its_kernels_unpack_exactly_what_gguf_does(quant):
    check_gguf_formats(quants=[quant])


@pytest.mark.slow
@every_format
def test_its_embedding_is_exactly_its_row(quant):
    model = cflow.random_model(one_matrix(rows=72, columns=512), quant=quant)
    table = model.weights.source.floats(model.spec.graph.tensors["embedding"])
    np.testing.assert_array_equal(cflow.trace(model, IDS).hidden("embedding"), table[IDS])


@pytest.mark.slow
def test_a_mixed_model_gives_the_logits_of_its_weights_as_floats(monkeypatch):
    monkeypatch.setattr(options, "kv_value_bytes", lambda *_: 4)  # as float weights have
    model = mixed_model()
    expected = run(model.replace(quant="f32"))
    np.testing.assert_allclose(run(model, activations="f32"), expected, atol=1e-4)


def test_a_mixed_model_gives_the_same_bits_however_it_is_run(tmp_path):
    model = mixed_model()
    assert model.layout().entries["attention.0.qkv"].part_quants == ("q4_k", "q4_k", "q6_k")
    expected = run(model, threads=1)
    floats = run(model.replace(quant="f32"))
    np.testing.assert_allclose(expected, floats, atol=0.05 * floats.std())
    for given in (
        {"threads": 2, "tile": (8, 32)},
        {"threads": 3, "tile": (24, 512), "schedule": "barrier"},
        {"threads": 1, "tile": (16, 256), "read_streams": 2},
        {"threads": 2, "storage": "disk", "stream": "all"},
    ):
        np.testing.assert_array_equal(run(model, **given), expected, err_msg=str(given))
    for name in ("m.cflow", "m.vflow", "m.safetensors"):
        cflow.save(model, tmp_path / name)
        again = cflow.load(tmp_path / name)
        assert again.quant == "q4_0+q4_k+q6_k"
        np.testing.assert_array_equal(run(again), expected)
        np.testing.assert_array_equal(run(again, tile=(8, 256)), expected)


def test_rows_that_are_not_whole_super_blocks_take_another_format():
    model = cflow.random_model(SPEC.replace(dense_width=96), quant="q4_k")
    assert model.layout().entries["dense.0.down"].quant == "q5_0"
    assert model.quant == "q4_k+q5_0"


def test_row_major_widens_them_and_says_so():
    model = mixed_model()
    with pytest.warns(UserWarning, match="q4_k and q6_k weights are rounded to q8_0"):
        found = run(model, tile="row_major")
    np.testing.assert_array_equal(found, run(model.replace(quant="q8_0"), tile="row_major"))


@pytest.mark.parametrize(
    ("quant", "bytes_for_256"),
    [
        ("q4_k", 148),
        ("q6_k", 210),
        ("q5_0", 176),
        ("q5_1", 192),
        ("q3_k", 114),
        ("q2_k", 84),
        ("iq4_xs", 138),
        ("mxfp4", 136),
    ],
)
def test_the_cache_simulator_counts_their_bytes(quant, bytes_for_256):
    found = cflow.matvec_misses(1024, 512, quant=quant, machine="xeon-e5-2650")
    assert found.by_cause["weights"][-1] == 1024 * 2 * bytes_for_256 // 64
