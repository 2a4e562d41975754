"""Training for the cache: pruning with gates, and the penalty on firing entropy."""

import numpy as np
import pytest
import torch

import cflow
from cflow.training.objectives.activations import importance
from cflow.training.objectives.firing import (
    firing_trace,
    mean_entropy,
    mispredictions,
    tune_firing,
)
from cflow.training.objectives.gates import settled
from cflow.training.pruning import choose_gates, feed_forward_bytes, without_closed_channels
from cflow.training.weights import module_of


def pythia_like():
    """Biases, layer norms, no gate, and a width that is not a whole number of blocks."""
    shipped = cflow.load("parallel_block")
    spec = shipped.spec.replace(
        experts=0, layers=2, dense_width=150, activation="gelu", norm="layer", dense_bias=True
    )
    return cflow.Model(
        spec, cflow.random_model(spec, quant="f32").weights, shipped.tokenizer, shipped.card
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gates", "activations"])
@pytest.mark.parametrize("name", ["standard", "arch5", "pythia-like"])
def test_the_pruned_model_fits_and_matches_the_gated_one(name, method, story_file, tmp_path):
    model = pythia_like() if name == "pythia-like" else cflow.load(name, quant="f32")
    budget, ids = feed_forward_bytes(model.spec.graph, "f32") * 6 // 10, list(range(40))
    gates = choose_gates(model, story_file, budget, method, 6, None)
    cflow.save(without_closed_channels(model, gates), tmp_path / "pruned.cflow")
    pruned = cflow.load(tmp_path / "pruned.cflow")

    layout = pruned.weights.source.layout
    real = sum(
        entry.size_bytes * (pruned.spec.top_k if entry.fused.experts else 1)
        for name, entry in layout.entries.items()
        if name.startswith(("dense.", "experts."))
    )
    assert 0.8 * budget < real <= budget
    gated = module_of(model).requires_grad_(False)
    gated.observer = lambda node, *_: torch.tensor(gates[node.weights], dtype=torch.float32)
    np.testing.assert_allclose(
        cflow.Engine(pruned).logits(ids), gated(torch.tensor([ids]))[0][0], atol=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gates", "activations"])
def test_pruning_with_a_text_does_less_harm_than_without(method, story):
    model, (*seen, unseen, _) = cflow.load("arch3", quant="q8_0"), story.split("<|endoftext|>")
    pruned = [
        cflow.prune(model, seen, budget_bytes=350_000, method=m, steps=30)
        for m in (method, "magnitude")
    ]
    with_text, by_magnitude = (cflow.perplexity(one, [unseen]).perplexity for one in pruned)
    assert with_text < by_magnitude
    assert len({node.hidden for node in pruned[0].spec.graph.nodes if node.kind == "dense"}) > 1


def test_importance_sees_what_a_channel_adds_and_not_how_it_is_scaled():
    module = module_of(cflow.load("arch3")).requires_grad_(False)
    text = [torch.arange(60)[None]]
    expected = importance(module, text)["dense.0"]
    weights = module.named_weights()
    weights["dense.0.up"][0] *= 8  # channel 0 adds what it did before
    weights["dense.0.down"][:, 0] /= 8
    weights["dense.0.up"][1] *= 2  # channel 1 adds six times as much
    weights["dense.0.down"][:, 1] *= 3
    expected[1] *= 6
    np.testing.assert_allclose(
        importance(module, text)["dense.0"], expected / expected.mean(), rtol=1e-4
    )


def test_a_gate_closes_only_far_below_zero():
    assert (settled(np.array([-2.41, -2.39, 0, 2.41])) > 0).tolist() == [False, True, True, True]


def test_an_impossible_budget(shipped, story_file):
    with pytest.raises(cflow.CflowError, match="too small"):
        cflow.prune(shipped, story_file, budget_bytes=1000)


def test_the_branch_predictor_on_known_patterns():
    always, alternating = np.ones((100, 1), bool), np.arange(100)[:, None] % 2 == 0
    assert (mispredictions(always).mean(), mispredictions(alternating).mean()) == (0.01, 1.0)
    assert (mean_entropy(always), mean_entropy(alternating)) == pytest.approx((0, 1), abs=1e-4)


def test_the_penalty_lowers_entropy_and_mispredictions(story_file):
    models = [tune_firing(cflow.load("arch3"), story_file, weight, 8) for weight in (0, 10)]
    plain, penalised = (firing_trace(model, story_file, 2) for model in models)
    assert mean_entropy(penalised) < mean_entropy(plain)
    assert mispredictions(penalised).mean() < mispredictions(plain).mean()


def test_pruning_keeps_a_head_in_its_own_format(story_file):
    model = cflow.load("standard", quant="q4_0", head_quant="q8_0")
    budget = feed_forward_bytes(model.spec.graph, "q4_0") * 6 // 10
    pruned = without_closed_channels(
        model, choose_gates(model, story_file, budget, "magnitude", 1, None)
    )
    entries = pruned.layout().entries
    assert (entries["embedding"].quant, entries["dense.0.down"].quant) == ("q8_0", "q4_0")
    assert feed_forward_bytes(pruned.spec.graph, "q4_0") <= budget


def test_a_pruned_model_is_not_saved_over_its_original(tmp_path):
    path = tmp_path / "model.cflow"
    cflow.save(cflow.load("arch3", quant="q8_0"), path)
    pruned = cflow.prune(cflow.load(path), [], budget_bytes=350_000, method="magnitude")
    with pytest.raises(cflow.CflowError, match="holds the weights that this model is made from"):
        cflow.save(pruned, path)
