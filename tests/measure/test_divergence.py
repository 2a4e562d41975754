"""`divergence` and `sensitivity`, against torch's KL on whole windows of logits."""

import math
from dataclasses import astuple

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

import cflow
from cflow.measure import divergence as module
from cflow.measure.estimate import mean_with_interval
from cflow.measure.windows import scored_windows
from cflow.text.corpus import read_documents
from cflow.weights import packing
from cflow.weights.model import Model

TEXT = read_documents("stories")[:2]


@pytest.fixture(scope="module")
def standard():
    return cflow.load("standard")


def by_torch(model, reference, context, max_tokens=None):
    windows = scored_windows(reference, TEXT, context, max_tokens)

    def log_probabilities(subject):
        with cflow.Engine(subject) as engine:
            logits = np.concatenate([engine.logits(ids[:-1]) for ids in windows])
        return torch.from_numpy(logits).double().log_softmax(-1)

    q, p = log_probabilities(model), log_probabilities(reference)
    targets = torch.tensor([token for ids in windows for token in ids[1:]])
    return {
        "kl": torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True).item(),
        "same_argmax": (q.argmax(-1) == p.argmax(-1)).double().mean().item(),
        "perplexity": torch.nn.functional.nll_loss(q, targets).exp().item(),
        "reference_perplexity": torch.nn.functional.nll_loss(p, targets).exp().item(),
        "tokens": len(targets),
    }


@pytest.mark.parametrize("changes", [{"dense_delay": 2}, {"top_k": 3}, {"skip_layers": [2]}])
def test_divergence_is_torchs(standard, changes):
    model, seen = standard.replace(**changes), []
    result = cflow.divergence(
        model, standard, TEXT, context=100, progress=lambda *p: seen.append(p)
    )
    expected = by_torch(model, standard, 100)
    assert {key: getattr(result, key) for key in expected} == pytest.approx(expected, rel=1e-4)
    assert 0 < result.low < result.kl < result.high < 3 * result.kl
    assert seen == sorted(seen)
    assert seen[-1] == (result.tokens, result.tokens)


def test_a_model_is_no_distance_from_itself(standard):
    result = cflow.divergence(cflow.load("standard"), standard, TEXT, max_tokens=20, threads=1)
    assert (result.kl, result.low, result.high, result.same_argmax) == (0, 0, 0, 1)
    assert result.tokens == 20


def test_one_token_says_nothing_of_the_next(standard):
    result = cflow.divergence(standard.replace(top_k=1), standard, TEXT, max_tokens=1)
    assert (result.low, result.high) == (0, math.inf)


@pytest.mark.parametrize("tokens", [30, 150, 2000])
def test_the_interval_covers_the_mean_of_a_skewed_and_correlated_series(tokens):
    """exp(z), for a standard normal z that follows an AR(1) process, has the mean exp(1/2)."""
    rng, rho, trials = np.random.default_rng(0), 0.7, 1000
    z = rng.standard_normal((tokens, trials))
    for position in range(1, tokens):
        z[position] = rho * z[position - 1] + math.sqrt(1 - rho**2) * z[position]
    series, truth = np.exp(z).T, math.exp(0.5)
    _, low, high = np.transpose([astuple(mean_with_interval(values)) for values in series])
    assert 0.92 < np.mean((low < truth) & (truth < high)) < 0.98
    textbook = 1.96 * series.std(axis=1, ddof=1) / math.sqrt(tokens)
    assert np.mean(abs(series.mean(axis=1) - truth) < textbook) < 0.75


def test_the_interval_of_one_short_passage_mostly_covers_the_whole_texts_kl(standard, monkeypatch):
    series = []
    monkeypatch.setattr(
        module, "mean_with_interval", lambda kl: series.extend(kl) or mean_with_interval(kl)
    )
    whole = cflow.divergence(standard.replace(dense_delay=1), standard, "stories", threads=1)
    starts = range(0, whole.tokens - 150, 13)
    _, low, high = np.transpose(
        [astuple(mean_with_interval(series[at : at + 150])) for at in starts]
    )
    assert 0.85 < np.mean((low < whole.kl) & (whole.kl < high)) < 0.99


def test_models_must_mean_the_same_by_an_id(standard):
    larger = cflow.random_model(standard.spec.replace(vocab_size=4096))
    with pytest.raises(cflow.CflowError, match="different vocabularies, of 4,096 and 2,048"):
        cflow.divergence(larger, standard, TEXT)
    stored = standard.tokenizer.to_str()
    swapped = stored.replace('"a":', '"@@":').replace('"b":', '"a":').replace('"@@":', '"b":')
    other = Model(standard.spec, standard.weights, Tokenizer.from_str(swapped), standard.card)
    with pytest.raises(cflow.CflowError, match="different tokenizers: 2 ids"):
        cflow.divergence(other, standard, TEXT)
    with pytest.raises(cflow.CflowError, match="Expected a Model, not str"):
        cflow.divergence(standard, "standard", TEXT)


@pytest.mark.parametrize(
    ("asked", "in_layer_3"),
    [
        ({"dense_delay": 1}, {"dense_delay": [0, 0, 0, 1, 0, 0]}),
        ({"top_k": 1}, {"top_k": [2, 2, 2, 1, 2, 2]}),
        ({"skip_layers": True}, {"skip_layers": [3]}),
        (
            {"expert_delay": 1, "on_time_experts": 1},
            {"expert_delay": [0, 0, 0, 1, 0, 0], "on_time_experts": 1},
        ),
    ],
)
def test_sensitivity_changes_one_layer_at_a_time(standard, monkeypatch, asked, in_layer_3):
    monkeypatch.setattr(module, "_KEPT_BYTES", 4 * 2048 * 40)  # so there are two groups of windows
    table = cflow.sensitivity(standard, TEXT, **asked, layers=[3, 1], context=20, max_tokens=70)
    expected = by_torch(standard.replace(**in_layer_3), standard, 20, 70)
    assert list(table.layer) == [1, 3]
    assert dict(table.loc[1, list(expected)]) == pytest.approx(expected, rel=1e-4)
    assert table.kl[0] != table.kl[1]


def test_sensitivity_tiles_the_weights_once_and_runs_the_reference_once(monkeypatch):
    model, tilings, runs = cflow.load("standard"), [], []
    pack_all, steps = packing.pack_all, module.read_windows
    monkeypatch.setattr(packing, "pack_all", lambda *a: tilings.append(1) or pack_all(*a))
    monkeypatch.setattr(module, "read_windows", lambda e, *a: runs.append(e.model) or steps(e, *a))
    table = cflow.sensitivity(model, TEXT, skip_layers=True, max_tokens=8)
    assert list(table.layer) == list(range(6))
    assert (len(tilings), len(runs), runs.count(model)) == (1, 7, 1)


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({}, "Say what to change"),
        ({"top_k": 1, "skip_layers": True}, "Say what to change"),
        ({"skip_layers": [1]}, "each layer out in turn"),
        ({"dense_delay": [0, 1]}, "dense_delay must be a whole number"),
        ({"on_time_experts": 1}, "changes none"),
        ({"top_k": 1, "layers": 3}, "layers must be a list"),
        ({"top_k": 1, "layers": [6]}, "from 0 to 5"),
        ({"top_k": 1, "thread": 1}, "Did you mean 'threads'"),
    ],
)
def test_a_wrong_question_names_its_cause(standard, asked, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.sensitivity(standard, TEXT, **asked)
