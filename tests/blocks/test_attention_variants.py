"""What newer families add to attention. Their own tests hold the same to transformers."""

import numpy as np
import pytest

import cflow
from blocks.test_reference_logits import IDS, assert_all_three_agree, with_large_weights
from cflow.analysis.model_bytes import ModelBytes
from cflow.weights.sources import Arrays
from equations import decoded_logits

SHAPE = {"width": 48, "layers": 4, "vocab_size": 50, "heads": 4, "kv_heads": 2, "dense_width": 32}
SHARED = {"window": 9, "global_layers": (1, 3), "shared_kv_layers": 2, "post_norms": True}
VARIANTS = {
    "gate": {"output_gate": True, "head_dim": 24, "rope_dims": 6, "qkv_bias": True},
    "sinks": {"sinks": True, "window": 9, "global_layers": (1,), "head_dim": 32},
    "growth": {"query_growth": 0.5, "query_growth_positions": 16},
    "values normed": {"value_norm": True},
    "two shapes": SHARED
    | {"head_dim": 24, "global_head_dim": 64, "global_kv_heads": 1, "qk_norm": "head"}
    | {"global_keys_as_values": True, "value_norm": True},
    "everything": SHARED
    | {"head_dim": 32, "qk_norm": "all", "value_norm": True, "output_gate": True, "sinks": True},
}


def model_of(variant):
    return with_large_weights(cflow.ModelSpec(**SHAPE | VARIANTS[variant]))


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_engine_the_reference_and_torch_agree(variant):
    assert_all_three_agree(model_of(variant))


@pytest.mark.parametrize("variant", ["gate", "everything"])
def test_the_8_bit_cache_and_many_workers_serve_them_too(variant):
    model = model_of(variant)
    with cflow.Engine(model, kv_cache="int8", context=len(IDS), threads=1) as engine:
        expected = engine.logits(IDS)
    assert np.abs(expected - cflow.reference_logits(model, IDS)).max() < 0.15
    with cflow.Engine(model, kv_cache="int8", context=len(IDS), threads=4) as engine:
        np.testing.assert_array_equal(decoded_logits(engine, IDS), expected)


def test_a_skipped_layer_still_lends_its_cache_and_adds_nothing():
    model = model_of("two shapes")
    values = {name: model.weights.source.floats(t) for name, t in model.spec.graph.tensors.items()}
    silent = {name: 0 * values[name] for name in ("attention.1.out", "dense.1.down")}
    expected = cflow.reference_logits(cflow.Model(model.spec, Arrays(values | silent)), IDS)
    with cflow.Engine(model.replace(skip_layers=[1]), context=len(IDS)) as engine:
        np.testing.assert_allclose(engine.logits(IDS), expected, atol=1e-3)
    without_its_reader = model.replace(skip_layers=[1, 3]).spec.graph
    assert "attention.1.key" not in without_its_reader.tensors


def test_a_shared_cache_is_stored_once_and_read_by_every_layer():
    shared = cflow.random_model(cflow.ModelSpec(**SHAPE, head_dim=32, shared_kv_layers=3))
    layer_bytes = 256 * 2 * 2 * 32 * 2  # a key and a value for each of two heads, in float16
    assert cflow.fit(shared, machine="xeon-e5-2650", context=256).kv_bytes == layer_bytes
    assert ModelBytes.of(shared, shared.layout(), 255).kv_cache_bytes == 4 * layer_bytes


@pytest.mark.parametrize(
    "options", [{"kv_from": "nothing"}, {"kv_from": "first", "kv_heads": 4}, {"kv_from": "beside"}]
)
def test_a_cache_of_another_shape_or_that_may_not_be_written_yet_is_refused(options):
    def wiring(net):
        x = net.embedding()
        x = x + net.attention(x, name="first")
        return net.head(x + net.attention(x, name="beside") + net.attention(x, **options))

    with pytest.raises(cflow.CflowError, match="cannot read the state of"):
        cflow.ModelSpec(wiring=wiring, **SHAPE)
