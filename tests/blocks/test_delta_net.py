"""Gated DeltaNet: its three forward passes, and its state. The families compare it with others'."""

import numpy as np
import pytest
import torch

import cflow
from cflow.training.module import GraphModule
from cflow.weights.model import Model
from cflow.weights.sources import Arrays

IDS = np.random.default_rng(0).integers(50, size=100).tolist()
# Key heads, value heads, key_dim, value_dim, taps, and whether the heads alternate.
SHAPES = {"whole vectors": (2, 6, 64, 64, 4, True), "odd": (2, 4, 37, 21, 2, False)}
FIELDS = ("delta_key_heads", "delta_value_heads", "delta_key_dim", "delta_value_dim", "conv_taps")


@pytest.fixture(scope="module", params=SHAPES)
def model(request):
    sizes = dict(zip((*FIELDS, "delta_heads_alternate"), SHAPES[request.param], strict=True))
    sizes |= {"width": 40, "layers": 2, "vocab_size": 50, "heads": 2, "dense_width": 0}
    spec, rng = cflow.ModelSpec(layer_kinds=["delta_net"] * 2, **sizes), np.random.default_rng(1)
    weights = {}
    for name, tensor in spec.graph.tensors.items():
        values = rng.normal(float(tensor.kind == "gain"), 0.3, tensor.shape)
        if tensor.kind == "rates":  # from a head that forgets nothing to one that forgets at once
            values = np.geomspace(0.001, 30, len(values))
        weights[name] = values.astype(np.float32)
    return Model(spec, Arrays(weights))


def test_the_engine_and_torch_agree_with_the_plain_recurrence(model):
    expected = cflow.reference_logits(model, IDS)
    with cflow.Engine(model, context=100, threads=2) as engine:
        np.testing.assert_allclose(engine.logits(IDS), expected, atol=0.002)
    module = GraphModule(model.spec.graph)
    module.load_weights(model.weights.source.values)
    logits = module(torch.tensor([IDS]))[0][0]
    np.testing.assert_allclose(logits.detach(), expected, atol=0.002)
    logits.square().sum().backward()
    assert all(w.grad.isfinite().all() and w.grad.any() for w in module.parameters())


@pytest.mark.parametrize("quant", ["f32", "q8_0"])
def test_a_prompt_single_tokens_and_a_batch_give_the_same_bits(model, quant):
    model = model.replace(quant=quant)
    with cflow.Engine(model, context=100, threads=1) as engine:
        expected = engine.logits(IDS)
    assert np.corrcoef(expected.ravel(), cflow.reference_logits(model, IDS).ravel())[0, 1] > 0.99
    with cflow.Engine(model, context=100, threads=2, sequences=2) as engine:
        sequence = engine.sequence()
        np.testing.assert_array_equal([sequence.append([token]) for token in IDS], expected)
        np.testing.assert_array_equal(engine.batch_logits([IDS[:40:-1], IDS])[1], expected)


def test_any_16_positions_are_taken_back_exactly_and_at_no_cost(model):
    with cflow.Engine(model, context=100, threads=1) as engine:
        expected = engine.logits(IDS)
        sequence = engine.sequence()
        for kept in range(1, 50):
            sequence.append([IDS[kept - 1], *IDS[::-1][kept : kept + 16]])
            sequence.truncate(kept)
        np.testing.assert_array_equal(sequence.append(IDS[49:], all_logits=True), expected[49:])
        assert sequence.computed_tokens == 49 * 17 + 51
        sequence.truncate(79)  # which is further than the state can go
        np.testing.assert_array_equal(sequence.append(IDS[79:80]), expected[79])


def test_the_instruments_count_the_matrices(model):
    node = model.spec.graph["delta_net.0"]
    lines = 2 * node.value_heads * node.key_dim * node.value_dim * 4 // 64
    misses = cflow.misses(model.spec, machine="r6i.8xlarge", warm=False, position=16)
    assert lines <= misses.by_operator["delta_net recur"][0] < 3 * lines


def test_value_heads_must_share_the_key_heads_evenly(model):
    with pytest.raises(cflow.CflowError, match="5 value heads, which 2 key heads"):
        model.spec.replace(delta_value_heads=5)
