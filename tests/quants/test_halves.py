"""BF16 and F16. The gguf package judges their values, and a model's copy in f32 its logits."""

import json

import gguf
import numpy as np
import pytest

import cflow
from cflow.quants.formats import QUANTS, quantise
from kernel_checks import HALF_FORMATS, check_half_formats

both_formats = pytest.mark.parametrize("quant", HALF_FORMATS)
# No width is a whole number of quant blocks.
SPEC = cflow.ModelSpec(
    width=72, layers=2, vocab_size=75, heads=4, kv_heads=2, dense_width=0, activation="swiglu",
    experts=4, expert_width=44, top_k=2,
)  # fmt: skip
IDS = [(7 * i) % 75 for i in range(23)]


def logits_of(model, **options):
    with cflow.Engine(model, context=32, **options) as engine:
        return engine.logits(IDS)


@both_formats
def test_it_is_rounded_as_gguf_rounds_it(quant):
    """Any bits at all, and then numbers that lie just between two neighbours."""
    bits = np.random.default_rng(0).integers(0, 1 << 32, 1 << 15, np.uint32)
    dropped = 16 if quant == "bf16" else 13
    values = np.concatenate([bits, bits >> dropped << dropped | 1 << dropped - 1]).view(np.float32)
    if quant == "f16":
        values[np.abs(values) > 65504] = np.inf
    values = values.reshape(-1, 64)
    with np.errstate(all="ignore"):
        expected = gguf.quantize(values, gguf.GGMLQuantizationType[quant.upper()])
    np.testing.assert_array_equal(quantise(values, quant).to_bytes(), expected.view(np.uint8))


def test_a_weight_that_f16_cannot_hold_is_refused():
    with pytest.raises(cflow.CflowError, match="too large for f16"):
        quantise(np.full((1, 32), 7e4, np.float32), "f16")


@pytest.mark.slow
def test_the_kernels_widen_every_number_as_gguf_does():
    check_half_formats()


@pytest.mark.slow
@both_formats
def test_it_gives_the_bits_of_its_copy_in_f32_however_it_is_run(quant):
    model = cflow.random_model(SPEC, quant=quant)
    wide = model.replace(quant="f32")
    expected = logits_of(wide)
    np.testing.assert_allclose(expected, cflow.reference_logits(model, IDS), atol=1e-4)
    for options in ({}, {"tile": (8, 32), "threads": 2}, {"storage": "disk", "stream": "all"}):
        np.testing.assert_array_equal(logits_of(model, **options), expected, err_msg=str(options))
    with cflow.Engine(model, context=32, tile=(8, 64), read_streams=2) as engine:
        sequence, end = engine.sequence(), 0
        for count in (1, 3, 7, 1):
            end += count
            np.testing.assert_array_equal(
                sequence.append(IDS[end - count : end]), expected[end - 1]
            )
    by_rows = logits_of(model, tile="row_major")
    np.testing.assert_array_equal(by_rows, logits_of(wide, tile="row_major"))


def test_the_kv_cache_is_float32_unless_f16_is_asked_for():
    sizes = [
        cflow.fit(SPEC, quant=quant, kv_cache=kv_cache, machine="xeon-e5-2650").kv_bytes
        for quant, kv_cache in (("f32", None), ("bf16", None), ("bf16", "f16"), ("q8_0", None))
    ]
    assert sizes[0] == sizes[1] > sizes[2] == sizes[3]


@both_formats
@pytest.mark.parametrize("name", ["m.cflow", "m.safetensors", "m.gguf"])
def test_it_is_saved_and_loaded_in_16_bits(tmp_path, monkeypatch, quant, name):
    model = cflow.random_model(SPEC, quant=quant)
    graph, tile = model.spec.graph, (16, 64)
    expected = model.weights.packed(graph, tile).data
    cflow.save(model, tmp_path / name)
    monkeypatch.setitem(vars(QUANTS[quant]), "decode", None)  # nothing may widen a weight
    monkeypatch.setitem(vars(QUANTS[quant]), "encode", None)
    loaded = cflow.load(tmp_path / name)
    assert loaded.quant == quant
    np.testing.assert_array_equal(loaded.weights.packed(graph, tile).data, expected)


@pytest.mark.parametrize(
    ("declared", "quant"),
    [({"dtype": "bfloat16"}, "bf16"), ({"torch_dtype": "float16"}, "f16"), ({}, "f32")],
)
def test_fit_takes_the_type_that_a_lone_config_declares(tmp_path, declared, quant):
    config = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 320}
    (path := tmp_path / "config.json").write_text(json.dumps(config | declared))
    answer = cflow.fit(path, machine="xeon-e5-2650")
    weight_bytes = cflow.load_spec(path).parameters * (4 if quant == "f32" else 2)
    assert (answer.quant, answer.weight_bytes) == (quant, pytest.approx(weight_bytes, rel=0.02))
